"""These LoRA adapters wrap linear layers of any kind. Adapters that share an input share their A product."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..ops._precision import product, product_buffer
from .context import BlockContext
from .dropout import CHANCES, Masked, masked
from .linear import GradDtypes, Linear, Siblings, grad_dtype
from .record import Operand, Record, plain


class Lora(Linear):
    """Computes `base(x) + scale * dropout(x) @ a.T @ b.T`. It runs only as part of `Adapted`."""

    saves = joins_others = True

    def __init__(self, base: Linear, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        self.base, self.a, self.b, self.scale, self.dropout = base, a, b, scale, dropout
        self.dropped, self.wants = round(dropout * CHANCES), (grad_dtype(a), grad_dtype(b))
        self.draws = self.dropped > 0

    def takes(self, dtype: torch.dtype) -> bool:
        return self.base.takes(dtype)

    def trained(self) -> list[Tensor]:
        tensors = self.base.trained()
        if self.wants[0] is not None:
            tensors = [*tensors, self.a]
        return tensors if self.wants[1] is None else [*tensors, self.b]

    def frozen(self) -> list[Tensor]:
        return self.base.frozen() if all(self.wants) else [*self.base.frozen(), self.a, self.b]

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        bundles = bundled(parts, context, stream)
        return Adapted([base_of(part).cast(context) for part in parts], bundles)


def base_of(linear: Linear) -> Linear:
    """Returns the layer without its adapter."""
    return linear.base if isinstance(linear, Lora) else linear


def bundled(parts: Sequence[Linear], context: BlockContext, stream: int) -> list["Bundle"]:
    """Returns the adapters of those siblings that have one, with those that are alike in one bundle."""
    alike: dict[tuple[int, float, int, GradDtypes], dict[int, Lora]] = {}
    for index, part in enumerate(parts):
        if isinstance(part, Lora):
            alike.setdefault((part.a.shape[0], part.scale, part.dropped, part.wants), {})[index] = part
    bundles = []
    for members in alike.values():
        bundles.append(Bundle(list(members.values()), list(members), context.dtype, stream))
        stream += len(members)
    return bundles


class Bundle(Record):
    """Holds cast adapters of one rank, scale and dropout. `members` are their places among the siblings."""

    def __init__(self, adapters: list[Lora], members: list[int], dtype: torch.dtype, stream: int) -> None:
        first = adapters[0]
        self.members, self.stream = tuple(members), stream
        self.dropped, self.wants = first.dropped, first.wants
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

    def _masked(self, context: BlockContext) -> Masked:
        return masked(context, self.a, len(self.members), self.dropped, self.stream)

    def each(self, inner: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Gives each adapter's place, its columns of `inner`, and its B."""
        columns = (inner,) if len(self.bs) == 1 else inner.chunk(len(self.bs), 1)
        return zip(self.members, columns, self.bs, strict=True)

    def inner(self, context: BlockContext, x: Tensor) -> Tensor:
        if self.dropped:
            return self._masked(context).product(x, self.scale)
        inner = product_buffer(x, (x.shape[0], self.a.shape[0]))
        return inner.addmm_(x, self.a.t(), beta=0, alpha=self.scale)

    def inner_grad(self, dys: Sequence[Tensor]) -> Tensor:
        """Returns the gradient of the unscaled inner values."""
        dinner = product_buffer(self.a, (dys[0].shape[0], self.a.shape[0]))
        for index, own, b in self.each(dinner):
            own.addmm_(dys[index], b, beta=0, alpha=self.scale)
        return dinner

    def input_grad(
        self, context: BlockContext, dys: Sequence[Tensor], onto: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient of x, added into `onto` if that is given, and `inner_grad`."""
        dinner = self.inner_grad(dys)
        if self.dropped:
            dx = self._masked(context).input_grad(dinner)
            return dx if onto is None else onto.add_(dx), dinner
        return torch.mm(dinner, self.a) if onto is None else onto.addmm_(dinner, self.a), dinner

    def parameter_grads(
        self,
        context: BlockContext,
        x: Operand | None,
        dys: Sequence[Tensor],
        inner: Tensor,
        dinner: Tensor,
        grads: list[list[Tensor]],
    ) -> None:
        """Appends A's and B's gradients to each member's list in `grads`."""
        a_dtype, b_dtype = self.wants
        if a_dtype is not None:
            if self.dropped:
                da = self._masked(context).weight_grad(plain(x), dinner, a_dtype)
            else:
                da = product(dinner.t(), plain(x), a_dtype)
            each = (da,) if len(self.bs) == 1 else da.chunk(len(self.bs))
            for index, own in zip(self.members, each, strict=True):
                grads[index].append(own)
        if b_dtype is not None:
            for index, own, _ in self.each(inner):
                grads[index].append(product(dys[index].t(), own, b_dtype))


class Adapted(Siblings):
    """Thin products go first: a wide one can read their result back while it is busy multiplying."""

    def __init__(self, parts: list[Linear], bundles: list[Bundle]) -> None:
        self.parts, self.bundles = parts, bundles

    @property
    def reads_input(self) -> bool:
        return any(bundle.wants[0] is not None for bundle in self.bundles) or super().reads_input

    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], list[Tensor]]:
        assert isinstance(x, Tensor)
        inners, thin = self.saved_for(context, x), dict[int, tuple[Tensor, Tensor]]()
        for bundle, inner in zip(self.bundles, inners, strict=True):
            thin |= {index: (own, b) for index, own, b in bundle.each(inner)}
        return [
            part.forward(x, torch.mm(thin[index][0], thin[index][1].t()) if index in thin else None)
            for index, part in enumerate(self.parts)
        ], inners

    def saved_for(self, context: BlockContext, x: Operand | None) -> list[Tensor]:
        assert isinstance(x, Tensor)
        return [bundle.inner(context, x) for bundle in self.bundles]

    def input_grad(
        self, context: BlockContext, dys: Sequence[Operand], onto: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        tensors, carried = list(map(plain, dys)), []
        for bundle in self.bundles:
            own, dinner = bundle.input_grad(context, tensors)
            onto = own if onto is None else onto.add_(own)
            carried.append(dinner)
        return super().input_grad(context, tensors, onto)[0], carried

    def parameter_grads(
        self,
        context: BlockContext,
        x: Operand | None,
        dys: list[Operand],
        saved: list[Tensor] | None,
        carried: list[Tensor],
    ) -> list[Tensor]:
        assert saved is not None and (x is None or isinstance(x, Tensor))
        tensors = list(map(plain, dys))
        dys.clear()
        grads = [part.parameter_grads(context, x, dy) for part, dy in zip(self.parts, tensors, strict=True)]
        for bundle, inner, dinner in zip(self.bundles, saved, carried, strict=True):
            bundle.parameter_grads(context, x, tensors, inner, dinner, grads)
        return [grad for own in grads for grad in own]
