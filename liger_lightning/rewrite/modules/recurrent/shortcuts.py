"""This module gives a probe quicker ways to the same values, where a mixer's own code is slow on a CPU."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NAMES = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_LARGE_PRODUCT = 2**20


class Shortcuts(TorchFunctionMode):
    """A plain depthwise `conv1d` becomes a sum over its taps, and a large product waits to be summed."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.mul and not kwargs and _is_an_outer_product(*args):
            return _Product.of(*args)
        if (
            func is torch.conv1d
            and (y := _by_taps(dict(zip(_NAMES, args, strict=False)) | kwargs)) is not None
        ):
            return y
        return func(*args, **kwargs)


def _by_taps(given: dict[str, Any]) -> Tensor | None:
    """A probe runs without oneDNN, where PyTorch convolves each of thousands of channels on its own."""
    x, weight, bias, padding = given["input"], given["weight"], given.get("bias"), given.get("padding", 0)
    is_plain = type(padding) is int and given.get("stride", 1) == given.get("dilation", 1) == 1
    if not (is_plain and x.ndim == 3 and x.shape[1] == len(weight) == given.get("groups")):
        return None
    x, taps = F.pad(x, (padding, padding)), weight.shape[2]
    length = x.shape[2] - taps + 1
    y: Any = sum(x[..., tap : tap + length] * weight[..., tap] for tap in range(taps))
    return y if bias is None else y + bias[:, None]


def _is_an_outer_product(a: Tensor, b: object) -> bool:
    if not (type(a) is Tensor and type(b) is Tensor and a.ndim == b.ndim > 4):
        return False
    size = prod(map(max, a.shape, b.shape))
    is_large = size >= _LARGE_PRODUCT and size > max(a.numel(), b.numel())
    return is_large and a.dtype == b.dtype == torch.float32


class _Product(Tensor):
    """It stands for `a * b`. Its sum over one axis is a matrix product, and any other use computes it whole.

    transformers writes Mamba-2's matrix products so, with 50 MiB in between for a probe's few tokens.
    """

    factors: tuple[Tensor, Tensor]
    is_recorded: bool

    @classmethod
    def of(cls, a: Tensor, b: Tensor) -> "_Product":
        product = torch.broadcast_tensors(a.detach(), b.detach())[0].as_subclass(cls)
        # The caller may go on to change its factors in place.
        product.factors, product.is_recorded = (a.clone(), b.clone()), torch.is_grad_enabled()
        return product

    @cached_property
    def whole(self) -> Tensor:
        with torch.set_grad_enabled(self.is_recorded):
            return torch.mul(*self.factors)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.sum and "whole" not in vars(args[0]):
            (a, b), given = args[0].factors, [*args[1:], *kwargs.values()]
            if [*map(type, given)] == [int]:
                axes, kept = list(range(a.ndim)), list(range(a.ndim))
                del kept[given[0]]
                return torch.einsum(a, axes, b, axes, kept)
        return func(*_computed(args), **{name: _computed(x) for name, x in kwargs.items()})


def _computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return value.whole if isinstance(value, _Product) else value
