"""`recompute="auto"`: measure the card and a batch, for the memory model to choose from."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.wrappers import local_part
from ...block import memory
from ...block.context import keeps_attention
from ...block.recompute import LEVELS, Recompute
from ...ops._chunked_head import KERNEL_CHUNK_BYTES
from ...ops._precision import matmul_dtype
from ..core.optimizer_steps import optimizer_steps
from ..discovery.widths import widths_of
from ..probing import stand_in
from . import offload

# Batches are planned as if this much longer, so that the choice does not flicker at the edge.
_LONGER = 1.05


def _local_bytes(tensor: Tensor) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def cast_bytes(layer: nn.Module, work: int) -> int:
    """Of the copies of its weights in the products' dtype, whose values take `work` bytes."""
    return sum(x.numel() * work for x in layer.parameters() if x.is_floating_point() and x.itemsize != work)


class RecomputePlanner:
    """For one backbone."""

    def __init__(self, backbone: Any, layers: nn.ModuleList) -> None:
        hidden: Any = stand_in.base_of(backbone.get_input_embeddings()).embedding_dim
        self.widths = [widths_of(layer, hidden, getattr(backbone, "config", None)) for layer in layers]
        self.weights = {id(parameter) for parameter in layers.parameters()}
        self.stepped = False

    def on_step(self, updated: set[int]) -> None:
        self.stepped = self.stepped or not self.weights.isdisjoint(updated)

    def levels(
        self, model: Any, layers: Any, fused: list[bool], lengths: tuple[int, ...], device: torch.device
    ) -> tuple[Recompute, ...]:
        """`model` is the outermost one that is known: the one with the head, or else the backbone."""
        if device.type != "cuda" or not torch.is_grad_enabled():
            return (Recompute.CHEAP,) * len(layers)
        stream = next(model.get_input_embeddings().parameters())
        tokens, is_long = sum(lengths), keeps_attention(lengths)
        work, sizes = matmul_dtype(stream).itemsize, []
        for layer, widths, is_block in zip(layers, self.widths, fused, strict=True):
            casts = cast_bytes(layer, work)
            grads = sum(_local_bytes(x) for x in layer.parameters() if x.requires_grad and x.grad is None)
            sizes.append(
                memory.layer_bytes(
                    widths, tokens * _LONGER, stream.element_size(), work, is_block, casts, grads, is_long
                )
            )
        fits_the_host = (
            self.host_bytes(model, (Recompute.OFFLOAD,) * len(layers), lengths) < offload.host_room()
        )
        return memory.choose(sizes, self.room(model, device), head_bytes(model), fits_the_host)

    def room(self, model: nn.Module, device: torch.device) -> float:
        optimizer_steps().listeners.add(self)
        return _room_on(device, model, self.stepped)

    def host_bytes(self, model: Any, levels: tuple[Recompute, ...], lengths: tuple[int, ...]) -> int:
        stream, tokens = next(model.get_input_embeddings().parameters()), sum(lengths)
        attention = tokens * matmul_dtype(stream).itemsize * keeps_attention(lengths)
        return sum(
            offload.pinned_bytes(tokens * x.hidden * stream.itemsize)
            + offload.pinned_bytes(attention * x.mixed)
            for x, level in zip(self.widths, levels, strict=True)
            if level.offloads
        )


def _room_on(device: torch.device, model: nn.Module, stepped: bool) -> float:
    """Bytes left for a step. Until an optimizer has stepped, AdamW's two moments are counted as taken."""
    free, total = torch.cuda.mem_get_info(device)
    limit = min(
        free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    )
    state = 0 if stepped else 2 * sum(_local_bytes(p) for p in model.parameters() if p.requires_grad)
    return limit * (1 - memory.SPARE_SHARE) - torch.cuda.memory_allocated(device) - state


def head_bytes(model: Any) -> float:
    """A chunk of logits, and the head's gradient twice: for its sum in fp32, or a tied embedding's."""
    head = model.get_output_embeddings() or model.get_input_embeddings()
    return KERNEL_CHUNK_BYTES + 2 * sum(p.numel() * max(p.element_size(), 3) for p in head.parameters())


def describe(levels: tuple[Recompute, ...]) -> str:
    counts = ", ".join(f"{level!r} for {levels.count(level)}" for level in LEVELS if level in levels)
    return f"recompute='auto' chose {counts} of {len(levels)} layers"
