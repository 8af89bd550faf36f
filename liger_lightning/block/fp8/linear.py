"""These dense layers run their three products in FP8. Biases and adapters keep the dtype of the work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...ops._fp8 import product, product_by_row
from ..context import BlockContext
from ..linear import Dense, Linear, Siblings
from ..lora import Bundle, Lora, base_of, bundled
from ..record import Operand, plain
from .operands import Renormed, ScaledRows, casts, transposed
from .weights import Weights

# `input_grad` carries the cast of the output's gradient, if a weight needs it, and the adapters' inner ones.
_Carried = tuple[ScaledRows | None, list[Tensor]]


class Fp8(Linear):
    """This stands for a `Dense`. All of its siblings are in FP8 too, and share `weights`."""

    joins_others = True

    def __init__(self, dense: Dense, weights: Weights) -> None:
        self.dense, self.weights = dense, weights

    def takes(self, dtype: torch.dtype) -> bool:
        return self.dense.takes(dtype)

    def trained(self) -> list[Tensor]:
        return self.dense.trained()

    def frozen(self) -> list[Tensor]:
        return self.dense.frozen()

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        bases = [base for base in map(base_of, parts) if isinstance(base, Fp8)]
        assert len(bases) == len(parts)
        return Fp8Siblings(bases, bundled(parts, context, stream), may_stack)


class Fp8Lora(Lora):
    """This is an adapter on an `Fp8`. Its term is added after the wide product, and not before."""

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        return Fp8.together(parts, context, may_stack, stream)


def as_fp8(linear: Linear, weights: Weights) -> Linear:
    """Returns the FP8 form of a `Dense`, or of a `Lora` on one."""
    dense = base_of(linear)
    assert isinstance(dense, Dense)
    base = Fp8(dense, weights)
    return (
        Fp8Lora(base, linear.a, linear.b, linear.scale, linear.dropout) if isinstance(linear, Lora) else base
    )


class Fp8Siblings(Siblings):
    """One product serves all of them, since an FP8 product cannot add to an earlier one's result.

    `forward` saves each bundle's inner values, and then the scales of the input's rows.
    """

    def __init__(self, parts: Sequence[Fp8], bundles: list[Bundle], may_stack: bool) -> None:
        self.bases, self.bundles, self.weights = [part.dense for part in parts], bundles, parts[0].weights
        self.sizes = tuple(len(base.weight) for base in self.bases)
        self.stacks = may_stack or len(parts) == 1
        self.trains_weights = any(base.reads_input for base in self.bases)

    @property
    def reads_input(self) -> bool:
        return self.trains_weights or any(bundle.wants[0] is not None for bundle in self.bundles)

    def holds_copies(self) -> bool:
        return False

    def release(self) -> None:
        self.weights.release()

    def _each(self, wide: Sequence[Operand]) -> Sequence[Tensor]:
        """Returns each sibling's columns."""
        tensors = list(map(plain, wide))
        return tensors if len(tensors) == len(self.sizes) else tensors[0].split_with_sizes(self.sizes, 1)

    def _bias(self, context: BlockContext, bases: list[Dense]) -> Tensor | None:
        if all(base.bias is None for base in bases):
            return None
        biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in bases]
        return torch.cat(biases).to(context.dtype)

    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], list[Tensor]]:
        if isinstance(x, ScaledRows):
            rows = x
        else:
            rows = ScaledRows(*casts(context).by_row(plain(x), True), plain(x))
        matrix, scales = self.weights.straight(context)
        groups = [(matrix, scales, self.bases)]
        if not self.stacks:
            matrices, each_scales = (whole.split_with_sizes(self.sizes) for whole in (matrix, scales))
            groups = list(zip(matrices, each_scales, ([base] for base in self.bases), strict=True))
        ys = [
            product_by_row(
                rows.values, rows.scales, matrix, scales, self._bias(context, bases), context.dtype
            )
            for matrix, scales, bases in groups
        ]
        inners = self.saved_for(context, rows)
        for bundle, inner in zip(self.bundles, inners, strict=True):
            each = self._each(ys)
            for index, own, b in bundle.each(inner):
                each[index].addmm_(own, b.t())
        if rows.exact is not None:  # The backward pass reads that, so there is no need to save both.
            rows.values = rows.values.new_empty(0)
        return ys, [*inners, rows.scales]

    def add_output(self, context: BlockContext, x: Tensor, onto: Tensor) -> Tensor:
        return onto.add_(self.forward(context, x)[0][0])

    def saved_for(self, context: BlockContext, x: Operand | None) -> list[Tensor]:
        return [bundle.inner(context, plain(x)) for bundle in self.bundles]

    def input_grad(
        self, context: BlockContext, dys: Sequence[Operand], onto: Tensor | None = None
    ) -> tuple[Tensor, _Carried]:
        dy = dys[0] if len(dys) == 1 else torch.cat(list(map(plain, dys)), 1)
        dy = dy if isinstance(dy, ScaledRows) else ScaledRows(*casts(context).by_row(plain(dy), False))
        matrix, scale = self.weights.transposed(context)
        dx = product_by_row(dy.values, dy.scales, matrix, scale, None, context.dtype)
        dinners = [bundle.input_grad(context, self._each(dys), dx)[1] for bundle in self.bundles]
        return dx if onto is None else onto.add_(dx), (dy if self.trains_weights else None, dinners)

    def parameter_grads(
        self,
        context: BlockContext,
        x: Operand | None,
        dys: list[Operand],
        saved: list[Tensor] | None,
        carried: _Carried,
    ) -> list[Tensor]:
        (dy, dinners), grads, saved = carried, [list[Tensor]() for _ in self.bases], saved or []
        for index, base in enumerate(self.bases):
            if base.wants[1] is not None:
                grads[index].append(self._each(dys)[index].sum(0, dtype=base.wants[1]))
        for bundle, inner, dinner in zip(self.bundles, saved[: len(dinners)], dinners, strict=True):
            bundle.parameter_grads(context, x, self._each(dys), inner, dinner, grads)
        dys.clear()
        if dy is not None:
            x = x.exact if isinstance(x, ScaledRows) and x.exact is not None else x
            assert isinstance(x, Tensor | ScaledRows | Renormed)
            scales = saved[-1] if len(saved) > len(dinners) else None
            for own, grad in zip(grads, self._weight_grads(context, x, scales, dy), strict=True):
                own[:0] = [] if grad is None else [grad]
        return [grad for own in grads for grad in own]

    def _weight_grads(
        self, context: BlockContext, x: Tensor | ScaledRows | Renormed, scales: Tensor | None, dy: ScaledRows
    ) -> Sequence[Tensor | None]:
        first, second, scale = transposed(context, dy, x, scales)
        dtypes = [base.wants[0] for base in self.bases]
        if len(set(dtypes)) == 1 and dtypes[0] is not None:
            return product(first, second, scale, dtypes[0]).split_with_sizes(self.sizes)
        each = zip(first.split_with_sizes(self.sizes), dtypes, strict=True)
        return [None if dtype is None else product(own, second, scale, dtype) for own, dtype in each]
