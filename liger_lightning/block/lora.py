"""LoRA adapters round linear layers of any kind. Adapters that share an input share their A product."""

from typing import Any

import torch
from torch import Tensor

from ..ops._precision import product
from .context import BlockContext
from .dropout import CHANCES, masked
from .linear import Linear, Siblings, grad_dtype
from .record import Record


class Lora(Linear):
    """`base(x) + scale * dropout(x) @ a.T @ b.T`. It runs only as part of `Adapted`."""

    saves = joins_others = True

    def __init__(self, base: Linear, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        self.base, self.a, self.b, self.scale = base, a, b, scale
        self.dropped, self.wants = round(dropout * CHANCES), (grad_dtype(a), grad_dtype(b))
        self.draws = self.dropped > 0

    def takes(self, dtype: torch.dtype) -> bool:
        return self.base.takes(dtype)

    def trained(self) -> list[Tensor]:
        return (
            self.base.trained()
            + [self.a] * (self.wants[0] is not None)
            + [self.b] * (self.wants[1] is not None)
        )

    @classmethod
    def together(cls, parts: list[Any], context: BlockContext, may_stack: bool, stream: int) -> Siblings:
        bundles = bundled(parts, context, stream)
        return Adapted([(x.base if type(x) is Lora else x).cast(context) for x in parts], bundles)


def bundled(parts: list[Any], context: BlockContext, stream: int) -> list["Bundle"]:
    """The adapters of those siblings that have one."""
    alike: dict[Any, list[int]] = {}
    for index, part in enumerate(parts):
        if type(part) is Lora:
            alike.setdefault((part.a.shape[0], part.scale, part.dropped, part.wants), []).append(index)
    bundles = []
    for members in alike.values():
        bundles.append(Bundle([parts[index] for index in members], members, context.dtype, stream))
        stream += len(members)
    return bundles


class Bundle(Record):
    """Adapters of one rank, scale and dropout, cast. `members` are their places among the siblings."""

    def __init__(self, adapters: list[Lora], members: list[int], dtype: torch.dtype, stream: int) -> None:
        first = adapters[0]
        self.members, self.stream, self.dropped, self.wants = (
            tuple(members),
            stream,
            first.dropped,
            first.wants,
        )
        self.scale = first.scale * CHANCES / max(CHANCES - first.dropped, 1)
        if len(adapters) == 1:
            self.a, self.bs = first.a.to(dtype), [first.b.to(dtype)]
            return
        # All in one copy: a launch costs more than these few bytes.
        flat = torch.cat([x.a.flatten() for x in adapters] + [x.b.flatten() for x in adapters]).to(dtype)
        rank, width = first.a.shape
        self.a, self.bs = flat.as_strided((len(adapters) * rank, width), (width, 1)), []
        start = len(adapters) * rank * width
        for adapter in adapters:
            self.bs.append(flat.as_strided(adapter.b.shape, (rank, 1), start))
            start += adapter.b.numel()

    def _masked(self, context: BlockContext) -> Any:
        return masked(context, self.a, len(self.members), self.dropped, self.stream)

    def each(self, inner: Tensor) -> Any:
        """Each adapter's place, its columns of `inner`, and its B."""
        columns = (inner,) if len(self.bs) == 1 else inner.chunk(len(self.bs), 1)
        return zip(self.members, columns, self.bs, strict=True)

    def inner(self, context: BlockContext, x: Tensor) -> Tensor:
        if self.dropped:
            return self._masked(context).product(x, self.scale)
        return x.new_empty((x.shape[0], self.a.shape[0])).addmm_(x, self.a.t(), beta=0, alpha=self.scale)

    def inner_grad(self, dys: list[Tensor]) -> Tensor:
        """The gradient of the unscaled inner values."""
        dinner = self.a.new_empty((dys[0].shape[0], self.a.shape[0]))
        for index, own, b in self.each(dinner):
            own.addmm_(dys[index], b, beta=0, alpha=self.scale)
        return dinner

    def input_grad(
        self, context: BlockContext, dys: list[Tensor], onto: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The gradient of x, added into `onto` if that is given, and `inner_grad`."""
        dinner = self.inner_grad(dys)
        if self.dropped:
            dx = self._masked(context).input_grad(dinner)
            return dx if onto is None else onto.add_(dx), dinner
        return torch.mm(dinner, self.a) if onto is None else onto.addmm_(dinner, self.a), dinner

    def parameter_grads(
        self,
        context: BlockContext,
        x: Any,
        dys: list[Tensor],
        inner: Tensor,
        dinner: Tensor,
        grads: list[list[Tensor]],
    ) -> None:
        a_dtype, b_dtype = self.wants
        if a_dtype is not None:
            da = (
                self._masked(context).weight_grad(x, dinner, a_dtype)
                if self.dropped
                else product(dinner.t(), x, a_dtype)
            )
            for index, own in zip(
                self.members, (da,) if len(self.bs) == 1 else da.chunk(len(self.bs)), strict=True
            ):
                grads[index].append(own)
        for index, own, _ in self.each(inner) if b_dtype is not None else ():
            grads[index].append(product(dys[index].t(), own, b_dtype))  # type: ignore[arg-type]


class Adapted(Siblings):
    """Thin products go first: a wide one can read their result back while it is busy multiplying."""

    def __init__(self, parts: list[Linear], bundles: list[Bundle]) -> None:
        self.parts, self.bundles = parts, bundles

    @property
    def reads_input(self) -> bool:
        return any(bundle.wants[0] is not None for bundle in self.bundles) or super().reads_input

    def forward(self, context: BlockContext, x: Tensor) -> tuple[list[Tensor], Any]:
        inners, thin = self.saved_for(context, x), dict[int, Any]()
        for bundle, inner in zip(self.bundles, inners, strict=True):
            thin |= {index: (own, b) for index, own, b in bundle.each(inner)}
        return [
            part.forward(x, torch.mm(thin[index][0], thin[index][1].t()) if index in thin else None)
            for index, part in enumerate(self.parts)
        ], inners

    def saved_for(self, context: BlockContext, x: Tensor) -> Any:
        return [bundle.inner(context, x) for bundle in self.bundles]

    def input_grad(self, context: BlockContext, dys: list[Tensor]) -> tuple[Tensor, Any]:
        dx: Any = None
        carried = []
        for bundle in self.bundles:
            own, dinner = bundle.input_grad(context, dys)
            dx = own if dx is None else dx.add_(own)
            carried.append(dinner)
        for part, dy in zip(self.parts, dys, strict=True):
            dx = part.input_grad(dy, dx)
        return dx, carried

    def parameter_grads(
        self, context: BlockContext, x: Any, dys: list[Any], saved: Any, carried: Any
    ) -> list[Tensor]:
        grads = [part.parameter_grads(x, dy) for part, dy in zip(self.parts, dys, strict=True)]
        for bundle, inner, dinner in zip(self.bundles, saved, carried, strict=True):
            bundle.parameter_grads(context, x, dys, inner, dinner, grads)
        dys.clear()
        return [grad for own in grads for grad in own]
