"""This module says whether the card has room for the graphs' pool, by the block's memory model."""

import torch
from torch import Tensor, nn

from ....block import memory
from ....block.recompute import Recompute
from ....block.weight_memory import WAITING_SHARE, WeightMemory
from ....ops._precision import matmul_dtype
from .. import recompute
from ..backbone_call import BackboneCall
from ..layer import user_checkpoints
from .capture import LayerGroup
from .inputs import Layer


class MemoryBudget:
    """It estimates what a capture or an eager pass of some layers needs."""

    def __init__(self, call: BackboneCall, layers: list[Layer], groups: list[LayerGroup], x: Tensor) -> None:
        self.planner, self.device = recompute.RecomputePlanner(call.backbone, list(call.layers)), x.device
        self.layers, self.itemsizes = layers, (x.element_size(), matmul_dtype(x).itemsize)
        self.casts = [recompute.cast_bytes(layer.module, self.itemsizes[1]) for layer in layers]
        self.grads = max(sum(x.nbytes for x in group.weights) for group in groups)
        self.free = float("inf")  # Activations, in the pool or not, had this much at the latest capture.

    def _bytes(self, tokens: int, levels: tuple[Recompute, ...]) -> float:
        kept = working = 0.0
        for layer, widths, casts, level in zip(
            self.layers, self.planner.widths, self.casts, levels, strict=True
        ):
            is_fused = layer.is_block or layer.plan.kind(len(layer.plan.halves)) == "block"
            size = memory.layer_bytes(widths, tokens, *self.itemsizes, is_fused, casts)
            level = Recompute.FULL if user_checkpoints(layer.module) else level
            kept, working = kept + size.kept[level], max(working, size.working_at(level) - size.kept[level])
        return kept + working + self.grads

    def claim(
        self, model: nn.Module, tokens: int, levels: tuple[Recompute, ...], held: int, insists: bool
    ) -> float | None:
        """Returns the bytes that a capture needs, if there is room for them. The pool has `held` already."""
        size = self._bytes(tokens, levels)
        if self.device.type != "cuda":
            return size
        lasting, freed = WeightMemory().coming_gradients(model.parameters())
        # Under `in_backward`, only the copies of one group's gradients are alive, with a few that wait.
        grads = lasting + min(freed, self.grads + WAITING_SHARE * freed)
        self.free = self.planner.room(model, self.device) - recompute.head_bytes(model) - grads
        if insists:
            return size if size <= self.free else None
        # An eager pass must still fit, and so must all else that torch has cached memory for.
        is_spare = 2 * size <= self.free and size - held <= torch.cuda.mem_get_info(self.device)[0]
        return size if is_spare else None

    def fits_beside(self, pool: int, tokens: int, levels: tuple[Recompute, ...]) -> bool:
        """Returns whether an eager pass has room while the pool is held."""
        return pool + self._bytes(tokens, levels) <= self.free
