"""Describes a model's step and the card to the planner."""

from functools import cache
from typing import Any

import torch
from torch import nn

from ..block import memory as block
from ..block.loss_memory import loss_bytes
from ..block.recompute import Recompute
from ..rewrite.discovery.widths import layer_widths
from .footprint import LayerActivations, ModelUnits, Precision, StepMemory, footprint
from .four_bit import packed_sizes
from .layers import largest_list
from .plan import ShardingPlan, Workload
from .unused_weights import may_leave_out

# The rest is for NCCL's buffers, and for the blocks that FSDP's streams cache apart.
USABLE_SHARE = 0.85
ASSUMED_CARD = 80 * 10**9  # Where there is no GPU to measure.


def usable_memory(device: torch.device, model: nn.Module | None = None) -> float:
    """Returns the bytes that a plan may fill. With `model`, all else that is on the card counts as taken."""
    if device.type != "cuda":
        return USABLE_SHARE * ASSUMED_CARD
    card = torch.cuda.get_device_properties(device).total_memory
    usable = USABLE_SHARE * card * torch.cuda.get_per_process_memory_fraction(device)
    if model is None:
        return usable
    own = sum(x.nbytes for x in model.parameters() if x.device == device)
    return usable - (torch.cuda.memory_allocated(device) - own)


def workload_of(
    root: nn.Module,
    precision: Precision,
    tokens: int,
    recompute: Recompute,
    accumulates: bool,
) -> Workload:
    """Returns the workload of a rewritten model that AdamW trains on microbatches of `tokens`."""
    units = ModelUnits(root, precision)
    level = recompute.where_it_fits

    @cache
    def step(is_sharded: bool) -> StepMemory:
        is_rounded = is_sharded and not units.packed
        layers, loss = (
            _activations(root, tokens, level, precision.gathered, is_rounded) if tokens else ({}, 0)
        )
        return StepMemory(layers, loss, accumulates=accumulates)

    def peak(plan: ShardingPlan) -> int:
        return footprint(units, step(plan.shards > 1), plan).peak

    return Workload(
        peak,
        len(units.layers),
        units.has_adapters,
        units.has_frozen,
        may_defer=accumulates and not units.has_adapters and not may_leave_out(root),
        may_split_head=units.head_module is not None,
    )


def _activations(
    root: nn.Module, tokens: int, level: Recompute, dtype: torch.dtype | None, is_rounded: bool
) -> tuple[dict[nn.Module, LayerActivations], int]:
    """Returns the bytes of the main layers' activations, and of the loss.

    `is_rounded` says that FSDP gathers the weights in `dtype`.
    """
    layers = largest_list(root)
    model: Any = next(
        x for x in root.modules() if hasattr(type(x), "get_input_embeddings") and layers[0] in x.modules()
    )
    embedding = model.get_input_embeddings().weight
    work = (dtype or embedding.dtype).itemsize
    stream, sizes = work if is_rounded else embedding.itemsize, {}
    for layer, widths in zip(layers, layer_widths(model), strict=True):
        packed = packed_sizes(layer)
        dense = [x for x in layer.parameters() if x not in packed]
        casts = 0 if is_rounded else sum(x.numel() * work for x in dense if x.itemsize != work)
        unpacked = (
            2 * work * max((x.values for x in packed.values()), default=0)
        )  # For one product at a time.
        size = block.layer_bytes(widths, tokens, stream, work, True, casts)
        sizes[layer] = LayerActivations(size.kept[level], size.working_at(level) + unpacked)
    head = model.get_output_embeddings()
    return sizes, 0 if head is None else loss_bytes(head.weight, tokens, stream, work)
