"""Dense layers whose three products run in FP8. Their biases and adapters keep the dtype of the work."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops._fp8 import product, product_by_row
from ..branch import Branch
from ..context import BlockContext
from ..linear import Dense, Linear, Siblings
from ..lora import Bundle, Lora, bundled
from ..record import Record
from .operands import ScaledRows, casts, transposed
from .weights import Weights


def base_of(linear: Linear) -> Linear:
    return linear.base if type(linear) is Lora else linear


class Fp8(Linear):
    """A `Dense`, or a `Lora` round one. All its siblings are `Fp8` too, and share `weights`."""

    joins_others = True

    def __init__(self, inner: Linear, weights: Weights) -> None:
        self.inner, self.weights = inner, weights
        self.saves, self.draws = inner.saves, inner.draws

    def takes(self, dtype: torch.dtype) -> bool:
        return self.inner.takes(dtype)

    def trained(self) -> list[Tensor]:
        return self.inner.trained()

    @classmethod
    def together(cls, parts: list[Any], context: BlockContext, may_stack: bool, stream: int) -> Siblings:
        return Fp8Siblings(parts, bundled([part.inner for part in parts], context, stream), may_stack)


def release(branches: list[Branch]) -> None:
    for branch in branches:
        for linear in (branch.inputs[0], branch.output):
            if type(linear) is Fp8:
                linear.weights.release()


@dataclass
class Fp8Saved(Record):
    scales: Tensor | None  # Of the input's rows.
    inners: list[Tensor]  # Of the adapters.


class Fp8Siblings(Siblings):
    """One product serves all of them, since an FP8 product cannot add to an earlier one's result."""

    def __init__(self, parts: list[Any], bundles: list[Bundle], may_stack: bool) -> None:
        self.parts, self.bundles, self.weights = parts, bundles, parts[0].weights
        self.bases: list[Dense] = [base_of(part.inner) for part in parts]  # type: ignore[misc]
        self.sizes = tuple(len(base.weight) for base in self.bases)
        self.stacks = may_stack or len(parts) == 1
        self.trains_weights = any(base.reads_input for base in self.bases)

    @property
    def reads_input(self) -> bool:
        return self.trains_weights or any(bundle.wants[0] is not None for bundle in self.bundles)

    def _each(self, wide: list[Tensor]) -> Any:
        """Each sibling's columns."""
        return wide if len(wide) == len(self.sizes) else wide[0].split_with_sizes(self.sizes, 1)

    def _bias(self, context: BlockContext, bases: list[Dense]) -> Tensor | None:
        if all(base.bias is None for base in bases):
            return None
        biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in bases]
        return torch.cat(biases).to(context.dtype)

    def forward(self, context: BlockContext, x: Tensor | ScaledRows) -> tuple[list[Tensor], Any]:
        if isinstance(x, ScaledRows):
            rows = x
        else:
            rows = ScaledRows(*casts(context).by_row(x, True))
            rows.exact = x
        matrix, scales = self.weights.straight(context)
        groups: Any = [(matrix, scales, self.bases)]
        if not self.stacks:
            split = [whole.split_with_sizes(self.sizes) for whole in (matrix, scales)]
            groups = zip(*split, ([base] for base in self.bases), strict=True)
        ys = [
            product_by_row(
                rows.values, rows.scales, matrix, scales, self._bias(context, bases), context.dtype
            )
            for matrix, scales, bases in groups
        ]
        inners = self._inners(context, rows.exact)
        for bundle, inner in zip(self.bundles, inners, strict=True):
            each = self._each(ys)
            for index, own, b in bundle.each(inner):
                each[index].addmm_(own, b.t())
        if rows.exact is not None:  # The backward pass reads that, so there is no need to save both.
            rows.values = rows.values.new_empty(0)
        return ys, Fp8Saved(rows.scales, inners)

    def _inners(self, context: BlockContext, x: Any) -> list[Tensor]:
        return [bundle.inner(context, x) for bundle in self.bundles]

    def saved_for(self, context: BlockContext, x: Tensor) -> Any:
        return Fp8Saved(None, self._inners(context, x))

    def input_grad(self, context: BlockContext, dys: list[Any]) -> tuple[Tensor, Any]:
        dy = dys[0] if len(dys) == 1 else torch.cat(dys, 1)
        dy = dy if isinstance(dy, ScaledRows) else ScaledRows(*casts(context).by_row(dy, False))
        matrix, scale = self.weights.transposed(context)
        dx = product_by_row(dy.values, dy.scales, matrix, scale, None, context.dtype)
        dinners = [bundle.input_grad(context, self._each(dys), dx)[1] for bundle in self.bundles]
        return dx, (dy if self.trains_weights else None, dinners)

    def parameter_grads(
        self, context: BlockContext, x: Any, dys: list[Any], saved: Any, carried: Any
    ) -> list[Tensor]:
        (dy, dinners), grads = carried, [list[Tensor]() for _ in self.bases]
        x = x.exact if isinstance(x, ScaledRows) and x.exact is not None else x
        for index, base in enumerate(self.bases):
            if base.wants[1] is not None:
                grads[index].append(self._each(dys)[index].sum(0, dtype=base.wants[1]))
        for bundle, inner, dinner in zip(self.bundles, saved.inners if saved else (), dinners, strict=True):
            bundle.parameter_grads(context, x, self._each(dys), inner, dinner, grads)
        dys.clear()
        if self.trains_weights:
            for own, grad in zip(grads, self._weight_grads(context, x, saved, dy), strict=True):
                own[:0] = [] if grad is None else [grad]
        return [grad for own in grads for grad in own]

    def _weight_grads(self, context: BlockContext, x: Any, saved: Fp8Saved | None, dy: ScaledRows) -> Any:
        first, second, scale = transposed(context, dy, x, None if saved is None else saved.scales)
        dtypes: list[Any] = [base.wants[0] for base in self.bases]
        if len(set(dtypes)) == 1:
            return product(first, second, scale, dtypes[0]).split_with_sizes(self.sizes)
        each = zip(first.split_with_sizes(self.sizes), dtypes, strict=True)
        return [None if dtype is None else product(own, second, scale, dtype) for own, dtype in each]
