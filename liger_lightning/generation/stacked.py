"""This module runs a branch's projections, and the norms of attention's heads, in fewer launches.

A step has so few rows that starting a product costs as much as reading several megabytes of weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..block.attention import Attention, AttentionSaved
from ..block.branch import Core
from ..block.context import BlockContext
from ..block.linear import Dense, Linear, Siblings
from ..block.lora import Lora, base_of
from ..block.record import Operand, plain
from ..ops._backend import triton_multiplies
from ..ops._precision import product, widens
from ..ops._rope import QAndK, RopeTables

# Larger weights take so long to read that a launch less is not worth their copy.
_MOST_BYTES = 64 * 2**20
_ALIGNMENT = 16  # cuBLAS is slow on rows of odd lengths, so the adapters' columns are padded.


def _sums_widely(x: Tensor) -> bool:
    return x.itemsize > 2 or widens(x, torch.float32)


class Stacked(Siblings):
    """It holds a copy of dense siblings' weights as one matrix, with their adapters' A below.

    One product gives every base output and inner value. With adapters it stays in fp32 until their B, as one
    block-diagonal matrix, have added their terms. So no rounding swallows a small update.
    """

    def __init__(self, bases: list[Dense], adapters: list[Lora | None], context: BlockContext) -> None:
        super().__init__([])
        first, present = bases[0].weight, [x for x in adapters if x is not None]
        rows = [base.weight for base in bases] + [adapter.a for adapter in present]
        self.sizes, rank = [base.weight.shape[0] for base in bases], sum(x.a.shape[0] for x in present)
        if spare := -rank % _ALIGNMENT:
            rows.append(first.new_zeros((spare, first.shape[1])))
        shape = sum(self.sizes) + rank + spare, first.shape[1]
        self.weight = torch.cat(rows, out=first.new_empty(shape, dtype=context.dtype))
        biases = [base.bias for base in bases if base.bias is not None]
        self.bias = torch.cat(biases).to(context.dtype) if biases else None
        self.b: Tensor | None = None
        if present:
            pairs = zip(adapters, self.sizes, strict=True)
            bs = [first.new_empty((size, 0)) if x is None else x.b for x, size in pairs]
            self.b = (torch.block_diag(*bs) if bs[1:] else bs[0]).to(context.dtype).contiguous()
            self.scale = present[0].scale

    @classmethod
    def of(cls, parts: Sequence[Linear], context: BlockContext) -> "Stacked | None":
        """Returns None where the layers cannot be stacked, or would gain too little."""
        bases = [base for base in map(base_of, parts) if type(base) is Dense]
        adapters = [part if isinstance(part, Lora) else None for part in parts]
        scales = {x.scale for x in adapters if x is not None}
        suits = (
            len(bases) == len(parts)
            and len(parts) + len(scales) > 1
            and len(scales) <= 1
            and (not scales or _sums_widely(bases[0].weight.new_empty(0, dtype=context.dtype)))
            and not any(part.draws for part in parts)
            and len({base.bias is None for base in bases}) == 1
            and sum(base.weight.numel() for base in bases) * context.dtype.itemsize <= _MOST_BYTES
        )
        return cls(bases, adapters, context) if suits else None

    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], None]:
        if self.b is None:
            y = F.linear(plain(x), self.weight, self.bias)
        else:
            wide = product(plain(x), self.weight.T, torch.promote_types(context.dtype, torch.float32))
            on_triton = context.ops.uses_triton and triton_multiplies(wide.device)
            y = (kernels.stacked.add_adapters if on_triton else _add_adapters)(
                wide, self.b, self.bias, self.scale
            )
        return list(y.split_with_sizes(self.sizes, 1)) if self.sizes[1:] else [y], None


def _add_adapters(wide: Tensor, b: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Returns `base + bias + scale * inner @ b.T` in b's dtype. A row of `wide` is `base`, then `inner`."""
    width, rank = b.shape
    y = torch.addmm(wide[:, :width], wide[:, width : width + rank], b.T.to(wide.dtype), alpha=scale)
    return (y if bias is None else y + bias).to(b.dtype)


class _NormsInRope(Attention):
    """The kernel that rotates q and k also takes their norms, and reads them where they lie."""

    def __init__(self, usual: Attention, weights: list[Tensor]) -> None:
        super().__init__(usual.heads, [], False, usual.sinks)
        self.usual, self.weights, self.may_stack = usual, weights, usual.may_stack

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Tensor, AttentionSaved]:
        if context.rope is None or not context.ops.uses_triton:
            return self.usual.forward(context, parts, wants_output, kept)
        return super().forward(context, parts, wants_output, kept)

    def _turned(self, turn: Callable[..., QAndK], q: Tensor, k: Tensor, tables: RopeTables) -> QAndK:
        form = self.usual.norms[0].form
        return kernels.stacked.normed_rope(q, k, self.weights, form.eps, form.offset, *tables)


def with_norms_in_rope(core: Core[Any]) -> Core[Any]:
    """Returns a core that gives the same output, and has no backward pass."""
    if type(core) is not Attention or core.wide_norms or len(core.norms) != 2:
        return core
    q, k = core.norms
    weights = [x.weight for x in (q, k) if x.weight is not None and x.bias is None]
    suits = len(weights) == 2 and q.form == k.form and not q.form.centered
    return _NormsInRope(core, weights) if suits else core
