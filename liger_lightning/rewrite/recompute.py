"""Choose for each layer the least recomputation that fits the card."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._wrappers import local_part
from ..ops._chunked_head import KERNEL_CHUNK_BYTES

LEVELS = ("none", "cheap", "mlp", "full")
# For fragmentation, library workspaces and all that the estimate leaves out.
_SPARE_SHARE = 0.06
# Batches are planned as if this much longer, so that the choice does not flicker at the edge.
_LONGER = 1.05


class LayerWidths(NamedTuple):
    hidden: int
    attention: int  # q, k, v, their mix, and the inputs of further norms or clipping.
    inner: int
    gated: bool


class LayerBytes(NamedTuple):
    kept: dict[str, float]  # From the forward pass to the backward pass, at each level.
    working: float  # While its own backward pass runs.
    new_grads: int


def _local_bytes(tensor: Tensor) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def _missing_grads(module: nn.Module) -> int:
    return sum(_local_bytes(p) for p in module.parameters() if p.requires_grad and p.grad is None)


def layer_bytes(
    layer: nn.Module, widths: LayerWidths, tokens: int, stream: int, work: int, fused: bool
) -> LayerBytes:
    """`stream` and `work` are the bytes of a value in the residual stream and in the matrix products."""
    tokens_bytes = tokens * _LONGER
    casts = sum(p.numel() * work for p in layer.parameters() if p.element_size() != work)
    full = tokens_bytes * widths.hidden * stream
    mlp = 2 * full + tokens_bytes * widths.attention * work
    cheap = mlp + tokens_bytes * widths.inner * (1 + widths.gated) * work + casts
    none = cheap + tokens_bytes * (2 * widths.hidden + widths.inner) * work
    kept = {"none": none, "cheap": cheap, "mlp": mlp, "full": full}
    if not fused:  # Autograd keeps more, and only a checkpoint of the whole layer helps.
        kept = {"none": 2 * none, "cheap": 2 * none, "mlp": full, "full": full}
    return LayerBytes(kept, kept["none"] + 2 * tokens_bytes * widths.inner * work, _missing_grads(layer))


def choose(layers: Sequence[LayerBytes], room: float, head: float) -> tuple[str, ...]:
    """Raise the levels a layer at a time until the peak, with `head` for the loss, fits `room`."""

    def peak(levels: list[str]) -> float:
        kept = list(accumulate(layer.kept[level] for layer, level in zip(layers, levels, strict=True)))
        grads = list(accumulate(layer.new_grads for layer in reversed(layers)))[::-1]
        return head + max(k + g + layer.working for k, g, layer in zip(kept, grads, layers, strict=True))

    levels = ["none"] * len(layers)
    for level in LEVELS[1:]:
        # First layers first: their activations are held longest, and beside the most gradients.
        for number in range(len(layers)):
            if peak(levels) <= room:
                return tuple(levels)
            levels[number] = level
    return tuple(levels)


def room_on(device: torch.device, model: nn.Module, stepped: bool) -> float:
    """Bytes left for a step. Until an optimizer has stepped, AdamW's two moments are counted as taken."""
    free, total = torch.cuda.mem_get_info(device)
    limit = min(
        free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    )
    state = 0 if stepped else 2 * sum(_local_bytes(p) for p in model.parameters() if p.requires_grad)
    return limit * (1 - _SPARE_SHARE) - torch.cuda.memory_allocated(device) - state


def head_bytes(head: nn.Module) -> float:
    """A chunk of logits, and the head's gradient twice: for its sum in fp32, or a tied embedding's."""
    return KERNEL_CHUNK_BYTES + 2 * sum(p.numel() * max(p.element_size(), 3) for p in head.parameters())


def describe(levels: tuple[str, ...]) -> str:
    counts = ", ".join(f"{level!r} for {levels.count(level)}" for level in LEVELS if level in levels)
    return f"recompute='auto' chose {counts} of {len(levels)} layers"
