"""These linear layers have explicit forward and backward steps. A new kind is a subclass of `Linear`.

The products are cuBLAS's. On an H100, a Triton product with the activation inside is slower than cuBLAS and
our activation kernel, and side streams, cuBLASLt and stacking bf16 weights into wider products gain nothing.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._precision import product
from .context import BlockContext
from .record import Operand, Record, plain

# These are the dtypes of a weight's and a bias's gradients, or of an adapter's two. None wants no gradient.
GradDtypes = tuple[torch.dtype | None, torch.dtype | None]
_reads_input, _is_a_copy = attrgetter("reads_input"), attrgetter("is_a_copy")


def grad_dtype(tensor: Tensor | None) -> torch.dtype | None:
    """Returns the dtype of a tensor's gradient, or None where none is wanted."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def _asked_dtype(weight: Tensor) -> torch.dtype:
    """Returns its gradient's dtype. A weight that FSDP has gathered in half precision may ask for fp32."""
    is_wide = weight.is_leaf and getattr(weight, "grad_dtype", None) is torch.float32
    return torch.float32 if is_wide else weight.dtype


class Linear(Record):
    """This is the base of linear layers. They take and return one row for each token."""

    # Whether `parameter_grads` reads x.
    reads_input = False
    # Whether `cast` has made it from copies of the weights.
    is_a_copy = False
    # Whether its `together` also serves siblings of other kinds, saves something, and draws random masks.
    joins_others = saves = draws = False

    def takes(self, dtype: torch.dtype) -> bool:
        """Returns whether the module that this stands for takes such an input without autocast."""
        return True

    def trained(self) -> list[Tensor]:
        """Returns the tensors that need a gradient, in the order of `parameter_grads`."""
        return []

    def frozen(self) -> list[Tensor]:
        """Returns the matrices that need no gradient, and that the backward pass reads."""
        return []

    def cast(self, context: BlockContext) -> "Linear":
        """Returns the form that multiplies in `context.dtype`, or itself if nothing has to be copied."""
        return self

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Returns the output, added into `onto` if that is given."""
        raise NotImplementedError

    def input_grad(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        """Returns the input's gradient, added into `onto` if that is given."""
        raise NotImplementedError

    def parameter_grads(self, context: BlockContext, x: Tensor | None, dy: Tensor) -> list[Tensor]:
        return []

    @classmethod
    def together(
        cls, parts: Sequence["Linear"], context: BlockContext, may_stack: bool, stream: int
    ) -> "Siblings":
        """Returns the cast form of layers that share an input.

        Their masks may use the streams from `stream` on.
        """
        return Siblings([part.cast(context) for part in parts])


class Siblings(Record):
    """These are cast linear layers that share an input.

    A subclass may save tensors from `forward`, and carry anything from `input_grad`, for `parameter_grads`.
    """

    def __init__(self, parts: list[Linear]) -> None:
        self.parts = parts

    @property
    def reads_input(self) -> bool:
        return any(map(_reads_input, self.parts))

    def holds_copies(self) -> bool:
        """Returns whether casting has copied weights."""
        return any(map(_is_a_copy, self.parts))

    def release(self) -> None:
        """Frees what was made for one pass, and has served all of that pass's tiles."""

    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], list[Tensor] | None]:
        assert isinstance(x, Tensor)
        return [part.forward(x) for part in self.parts], None

    def add_output(self, context: BlockContext, x: Tensor, onto: Tensor) -> Tensor:
        """Adds the output of a lone, frozen layer into `onto`."""
        return self.parts[0].forward(x, onto)

    def saved_for(self, context: BlockContext, x: Operand | None) -> list[Tensor] | None:
        """Returns what `forward` saves, without making the outputs."""
        return None

    def input_grad(
        self, context: BlockContext, dys: Sequence[Operand], onto: Tensor | None = None
    ) -> tuple[Tensor, object]:
        """Returns the input's gradient, added into `onto` if that is given, and what is carried."""
        for part, dy in zip(self.parts, dys, strict=True):
            assert isinstance(dy, Tensor)
            onto = part.input_grad(dy, onto)
        assert onto is not None
        return onto, None

    def parameter_grads(
        self,
        context: BlockContext,
        x: Operand | None,
        dys: list[Operand],
        saved: list[Tensor] | None,
        carried: Any,
    ) -> list[Tensor]:
        """Empties `dys`, so that each is freed once it has been used."""
        assert x is None or isinstance(x, Tensor)
        return [grad for part in self.parts for grad in part.parameter_grads(context, x, plain(dys.pop(0)))]


class Dense(Linear):
    """Computes `x @ weight.T + bias`. `owners` are the ids of the weights that it was made from."""

    def __init__(self, weight: Tensor, bias: Tensor | None, wants: GradDtypes | None = None) -> None:
        self.weight, self.bias = weight, bias
        self.wants = wants or (_asked_dtype(weight) if weight.requires_grad else None, grad_dtype(bias))
        self.reads_input, self.is_a_copy = self.wants[0] is not None, wants is not None
        self.owners: tuple[int, ...] = (id(weight),)

    def takes(self, dtype: torch.dtype) -> bool:
        return self.weight.dtype == dtype

    def trained(self) -> list[Tensor]:
        weight = [self.weight] if self.reads_input else []
        return weight if self.bias is None or self.wants[1] is None else [*weight, self.bias]

    def frozen(self) -> list[Tensor]:
        return [] if self.reads_input else [self.weight]

    def cast(self, context: BlockContext) -> "Dense":
        dtype, bias = context.dtype, self.bias
        if self.weight.dtype == dtype and (bias is None or bias.dtype == dtype):
            return self
        weight = _kept([self.weight], context)
        weight = self.weight.to(dtype) if weight is None else weight
        cast = Dense(weight, None if bias is None else bias.to(dtype), self.wants)
        cast.owners = self.owners
        return cast

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return F.linear(x, self.weight, self.bias)
        return (onto if self.bias is None else onto.add_(self.bias)).addmm_(x, self.weight.t())

    def input_grad(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        return torch.mm(dy, self.weight) if onto is None else onto.addmm_(dy, self.weight)

    def parameter_grads(self, context: BlockContext, x: Tensor | None, dy: Tensor) -> list[Tensor]:
        grads: list[Tensor] = []
        weight, bias = self.wants
        if weight is not None:
            assert x is not None
            taken = context.products and context.products.take(self.owners, dy, x, weight)
            grads = taken or self._each(product(dy.t(), x, weight))
        if bias is None:
            return grads
        biases = self._each(dy.sum(0, dtype=bias))
        return [grad for own in zip(grads, biases, strict=True) for grad in own] if grads else biases

    def _each(self, grad: Tensor) -> list[Tensor]:
        """Returns each owner's part."""
        return [grad]

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        # One wide product beats several narrow ones, but only by about the cost of copying the weights.
        # So weights are stacked where they have to be cast anyway.
        first = parts[0]
        if may_stack and len(parts) > 1 and isinstance(first, Dense) and first.weight.dtype != context.dtype:
            alike = [
                part
                for part in parts
                if type(part) is Dense
                and part.wants == first.wants
                and (part.bias is None) == (first.bias is None)
            ]
            if len(alike) == len(parts):
                return Siblings([_Stacked(alike, context)])
        return Siblings([part.cast(context) for part in parts])


class _Stacked(Dense):
    """This is one matrix with the outputs of several side by side."""

    def __init__(self, parts: list[Dense], context: BlockContext) -> None:
        first, dtype, weights = parts[0], context.dtype, [part.weight for part in parts]
        self.sizes = tuple(map(len, weights))
        if (weight := _kept(weights, context)) is None:
            weight = first.weight.new_empty((sum(self.sizes), first.weight.shape[1]), dtype=dtype)
            for rows, own in zip(weight.split_with_sizes(self.sizes), weights, strict=True):
                rows.copy_(own)
        biases = [part.bias for part in parts if part.bias is not None]
        super().__init__(weight, torch.cat(biases).to(dtype) if biases else None, first.wants)
        self.owners = tuple(map(id, weights))

    def _each(self, grad: Tensor) -> list[Tensor]:
        return list(grad.split_with_sizes(self.sizes))


def _kept(weights: list[Tensor], context: BlockContext) -> Tensor | None:
    """Returns the weights' cast if it outlasts the call. A level that saves memory keeps none."""
    if context.casts is None or context.recompute.saves_memory or not context.ops.uses_triton:
        return None
    return context.casts.of(weights, context.dtype) if context.dtype.itemsize == 2 else None
