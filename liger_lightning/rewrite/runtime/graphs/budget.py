"""This module says whether the card has room for the graphs' pool, by the block's memory model."""

import torch
from torch import Tensor, nn

from ....block import memory
from ....block.recompute import Recompute
from ....block.weight_memory import WAITING_SHARE, WeightMemory
from ....ops._chunked_head import KERNEL_CHUNK_BYTES
from ....ops._precision import matmul_dtype
from ...core.calls import embedding_of, head_of
from ...core.optimizer_steps import optimizer_steps
from ..backbone_call import BackboneCall
from ..card import Card
from ..layer import user_checkpoints
from ..model_memory import widths_in
from . import accumulation
from .capture import LayerGroup
from .inputs import Layer

# torch keeps tensors of up to so many bytes in blocks of their own, and never in the pool's slabs.
_SMALL = 2**20


def _cast_bytes(layer: nn.Module, work: int) -> int:
    """Returns the size of its weights' copies in the products' dtype, whose values take `work` bytes."""
    return sum(x.numel() * work for x in layer.parameters() if x.is_floating_point() and x.itemsize != work)


def _head_bytes(model: nn.Module) -> float:
    """Counts a chunk of logits, and the head's gradient twice: for an fp32 sum, or a tied embedding."""
    head = head_of(model) or embedding_of(model)
    return KERNEL_CHUNK_BYTES + 2 * sum(p.numel() * max(p.element_size(), 3) for p in head.parameters())


class MemoryBudget:
    """It estimates what a capture or an eager pass of some layers needs."""

    def __init__(self, call: BackboneCall, layers: list[Layer], groups: list[LayerGroup], x: Tensor) -> None:
        self.widths, self.device = widths_in(call.backbone, call.layers), x.device
        self.weights, self.stepped = set(map(id, call.layers.parameters())), False
        self.layers, self.itemsizes = layers, (x.element_size(), matmul_dtype(x).itemsize)
        self.casts = [_cast_bytes(layer.module, self.itemsizes[1]) for layer in layers]
        self.grads = max(sum(x.nbytes for x in group.weights) for group in groups)
        self.small_grads = max(sum(x.nbytes for x in group.weights if x.nbytes <= _SMALL) for group in groups)
        self.free = float("inf")  # Activations, in the pool or not, had this much at the latest capture.

    def on_step(self, updated: set[int]) -> None:
        self.stepped = self.stepped or not self.weights.isdisjoint(updated)

    def _room(self, model: nn.Module) -> float:
        """Returns the bytes left for a step. Until an optimizer has stepped, its state counts as taken."""
        optimizer_steps().listeners.add(self)
        card, state = (
            Card(self.device),
            0 if self.stepped else WeightMemory().coming_state(model.parameters()),
        )
        return card.limit() * (1 - memory.SPARE_SHARE) - card.allocated() - state

    def _bytes(self, tokens: int, levels: tuple[Recompute, ...]) -> float:
        kept = working = 0.0
        for layer, widths, casts, level in zip(self.layers, self.widths, self.casts, levels, strict=True):
            is_fused = layer.is_block or layer.plan.kind(len(layer.plan.halves)) == "block"
            size = memory.layer_bytes(widths, tokens, *self.itemsizes, is_fused, casts)
            level = Recompute.FULL if user_checkpoints(layer.module) else level
            kept, working = kept + size.kept[level], max(working, size.working_at(level) - size.kept[level])
        return kept + working + self.grads

    def fixed_cast_bytes(self, levels: tuple[Recompute, ...]) -> int:
        """Returns about how much of a capture's need lies outside the pool, where gradients accumulate."""
        return sum(
            x.numel() * self.itemsizes[1]
            for layer, casts, level in zip(self.layers, self.casts, levels, strict=True)
            if casts and not (level.saves_memory or user_checkpoints(layer.module))
            for x in layer.module.parameters()
            if x.ndim == 2 and x.dtype == torch.float32 and x.nbytes >= accumulation.LEAST_BYTES
        )

    def claim(
        self,
        model: nn.Module,
        tokens: int,
        levels: tuple[Recompute, ...],
        held: int,
        insists: bool,
        beside: int = 0,
    ) -> float | None:
        """Returns the bytes that a capture needs, if there is room for them.

        The graphs have `held` already. Of that, `beside` is outside the pool, and counts as allocated.
        """
        size = self._bytes(tokens, levels)
        if self.device.type != "cuda":
            return size
        lasting, freed = WeightMemory().coming_gradients(model.parameters())
        # Under `in_backward`, only the copies of one group's gradients are alive, with a few that wait.
        grads = lasting + min(freed, self.grads + WAITING_SHARE * freed)
        self.free = self._room(model) + beside - _head_bytes(model) - grads
        if insists:
            return size if size <= self.free else None
        # An eager pass must still fit, and so must all else that torch has cached memory for.
        is_spare = 2 * size <= self.free and size - held <= torch.cuda.mem_get_info(self.device)[0]
        return size if is_spare else None

    def fits_beside(self, pool: int, tokens: int, levels: tuple[Recompute, ...]) -> bool:
        """Returns whether an eager pass has room while the pool is held."""
        return pool + self._bytes(tokens, levels) <= self.free
