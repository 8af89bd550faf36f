"""A linear layer, with or without a LoRA adapter, as explicit forward and backward steps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._precision import product


class Projection(NamedTuple):
    """`x @ weight.T + bias + scaling * x @ lora_a.T @ lora_b.T`."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scaling: float = 1.0

    def cast(self, dtype: torch.dtype) -> "Projection":
        weight, bias, lora_a, lora_b, scaling = self
        if bias is None and lora_a is None:
            return self if weight.dtype == dtype else Projection(weight.to(dtype))
        bias, lora_a, lora_b = (None if x is None else x.to(dtype) for x in (bias, lora_a, lora_b))
        return Projection(weight.to(dtype), bias, lora_a, lora_b, scaling)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the adapter's scaled inner activations."""
        if self.lora_b is None:
            return F.linear(x, self.weight, self.bias), None
        # The thin product goes first: the wide one can read it back while it is busy multiplying.
        inner = self.lora_inner(x)
        return F.linear(inner, self.lora_b, self.bias).addmm_(x, self.weight.T), inner

    def lora_inner(self, x: Tensor) -> Tensor:
        assert self.lora_a is not None
        return F.linear(x, self.lora_a).mul_(self.scaling)

    def input_grad(self, dy: Tensor, total: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The input's gradient, added into `total` if given, and that of the adapter's activations."""
        dinner = None
        if self.lora_a is not None and self.lora_b is not None:
            dinner = torch.mm(dy, self.lora_b).mul_(self.scaling)
            total = torch.mm(dinner, self.lora_a) if total is None else total.addmm_(dinner, self.lora_a)
        return torch.mm(dy, self.weight) if total is None else total.addmm_(dy, self.weight), dinner


def stacked(parts: list[Projection], dtype: torch.dtype) -> Projection:
    """One projection in `dtype` with the outputs of all `parts`, which have no adapters, side by side."""
    sizes, first = [part.weight.shape[0] for part in parts], parts[0]
    weight = first.weight.new_empty((sum(sizes), first.weight.shape[1]), dtype=dtype)
    for rows, part in zip(weight.split_with_sizes(sizes), parts, strict=True):
        rows.copy_(part.weight)
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(weight, torch.cat(biases).to(dtype) if biases else None)


def parameter_grads(
    dtypes: list[torch.dtype | None], x: Tensor, inner: Tensor | None, dy: Tensor, dinner: Tensor | None
) -> list[Tensor | None]:
    """The gradients of a projection's four tensors, each in the dtype given, or None where none is."""
    weight, bias, lora_a, lora_b = dtypes
    return [
        None if weight is None else product(dy.T, x, weight),
        None if bias is None else dy.sum(0, dtype=bias),
        None if lora_a is None or dinner is None else product(dinner.T, x, lora_a),
        None if lora_b is None or inner is None else product(dy.T, inner, lora_b),
    ]
