"""For `recompute="auto"`, this module measures the card and a batch for the memory model to choose from."""

from collections.abc import Sequence

import torch
from torch import nn

from ..._compat.modules import is_fsdp_unit
from ...block import memory
from ...block.context import keeps_attention
from ...block.recompute import LEVELS, Recompute
from ...block.weight_memory import WAITING_SHARE, WeightMemory
from ...ops._attention import Segments
from ...ops._chunked_head import KERNEL_CHUNK_BYTES
from ...ops._precision import matmul_dtype
from ..core.calls import embedding_of, head_of
from ..core.layout import Layout
from ..core.optimizer_steps import optimizer_steps
from ..core.share import least
from ..core.stats import Stats
from ..discovery.watched import WatchedBackbone
from ..discovery.widths import widths_of
from ..probing import stand_in
from . import offload

# Batches are planned as if this much longer, so that the choice does not flicker at the edge.
_LONGER = 1.05
_CHOSE = "recompute='auto' chose"


def cast_bytes(layer: nn.Module, work: int) -> int:
    """Returns the size of its weights' copies in the products' dtype, whose values take `work` bytes."""
    return sum(x.numel() * work for x in layer.parameters() if x.is_floating_point() and x.itemsize != work)


class RecomputePlanner:
    """It applies the memory model to one backbone's layers."""

    def __init__(self, backbone: nn.Module, layers: Sequence[nn.Module]) -> None:
        hidden = vars(stand_in.base_of(embedding_of(backbone)))["embedding_dim"]
        self.widths = [widths_of(layer, hidden, getattr(backbone, "config", None)) for layer in layers]
        self.weights = {id(parameter) for layer in layers for parameter in layer.parameters()}
        self.stepped = False

    def on_step(self, updated: set[int]) -> None:
        self.stepped = self.stepped or not self.weights.isdisjoint(updated)

    def levels(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        fused: list[bool],
        segments: Segments,
        device: torch.device,
    ) -> tuple[Recompute, ...]:
        """Returns each layer's level.

        `model` is the outermost one that is known: the one with the head, or else the backbone.
        """
        if device.type != "cuda" or not torch.is_grad_enabled():
            return (Recompute.CHEAP,) * len(layers)
        stream = next(embedding_of(model).parameters())
        tokens, is_long = sum(segments.lengths), keeps_attention(segments.attended)
        work, is_share, sizes = matmul_dtype(stream).itemsize, segments.shares is not None, []
        weights, passing = WeightMemory(), []
        for layer, widths, is_block in zip(layers, self.widths, fused, strict=True):
            casts = cast_bytes(layer, work)
            grads, freed = weights.coming_gradients(layer.parameters())
            passing.append(freed)
            sizes.append(
                memory.layer_bytes(
                    widths, tokens * _LONGER, stream.itemsize, work, is_block, casts, grads, is_long, is_share
                )
            )
        fits_the_host = (
            self.host_bytes(model, (Recompute.OFFLOAD,) * len(layers), segments) < offload.host_room()
        )
        # Where each update frees its gradients, one layer's are alive, with a few that wait for theirs.
        room = self.room(model, device) - max(passing) - WAITING_SHARE * sum(passing)
        return memory.choose(sizes, room, head_bytes(model), fits_the_host)

    def room(self, model: nn.Module, device: torch.device) -> float:
        optimizer_steps().listeners.add(self)
        return _room_on(device, model, self.stepped)

    def host_bytes(self, model: nn.Module, levels: tuple[Recompute, ...], segments: Segments) -> int:
        stream, tokens = next(embedding_of(model).parameters()), sum(segments.lengths)
        attention = tokens * matmul_dtype(stream).itemsize if keeps_attention(segments.attended) else 0
        return sum(
            offload.pinned_bytes(tokens * x.hidden * stream.itemsize)
            + offload.pinned_bytes(attention * x.mixed)
            + (offload.pinned_bytes(tokens * x.third * stream.itemsize) if x.third else 0)
            for x, level in zip(self.widths, levels, strict=True)
            if level.offloads
        )


def _room_on(device: torch.device, model: nn.Module, stepped: bool) -> float:
    """Returns the bytes left for a step. Until an optimizer has stepped, its state counts as taken."""
    free, total = torch.cuda.mem_get_info(device)
    limit = min(
        free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    )
    state = 0 if stepped else WeightMemory().coming_state(model.parameters())
    return limit * (1 - memory.SPARE_SHARE) - torch.cuda.memory_allocated(device) - state


def head_bytes(model: nn.Module) -> float:
    """Counts a chunk of logits, and the head's gradient twice: for an fp32 sum, or a tied embedding."""
    head = head_of(model) or embedding_of(model)
    return KERNEL_CHUNK_BYTES + 2 * sum(p.numel() * max(p.element_size(), 3) for p in head.parameters())


class RecomputeLevels:
    """It turns one backbone's `recompute` option into a level for each layer and batch."""

    def __init__(self, recompute: Recompute, stats: Stats) -> None:
        self.recompute, self.stats = recompute, stats
        self._planner: RecomputePlanner | None = None
        self._revision = 0

    def choose(
        self, backbone: nn.Module, watched: WatchedBackbone, model: nn.Module | None, layout: Layout
    ) -> tuple[Recompute, ...]:
        """Returns nothing where every layer simply takes the option's level."""
        if not self.recompute.plans_memory:
            return ()
        segments, device = layout.segments, layout.segments.cu_seqlens.device
        if layout.examples is not None and watched.plan is not None and not watched.plan.attends_to_trees:
            segments = layout.examples.segments  # The other mixers work on a copy for each example.
        layers, plans = zip(*watched.layers(backbone), strict=True)
        if self._planner is None or self._revision != watched.revision:
            self._planner, self._revision = RecomputePlanner(backbone, layers), watched.revision
        levels = (self.recompute,) * len(layers)
        if self.recompute.is_automatic:
            fused = [
                plan.whole is not None and (is_fsdp_unit(layer) or plan.whole.can_run(layer))
                for layer, plan in zip(layers, plans, strict=True)
            ]
            levels = self._planner.levels(model or backbone, layers, fused, segments, device)
            if segments.shares is not None:  # A layer that runs again needs all of its group to do so.
                agreed = least([-LEVELS.index(level) for level in levels], segments.shares.group, device)
                levels = tuple(LEVELS[-number] for number in agreed)
            self._note(levels)
        if device.type == "cuda" and torch.is_grad_enabled():
            offload.require_room(self._planner.host_bytes(backbone, levels, segments))
        return levels

    def _note(self, levels: tuple[Recompute, ...]) -> None:
        counts = ", ".join(f"{level!r} for {levels.count(level)}" for level in LEVELS if level in levels)
        notes, choice = self.stats.report.notes, f"{_CHOSE} {counts} of {len(levels)} layers"
        if self.stats.counting and choice not in notes:
            notes[:] = [*(note for note in notes if not note.startswith(_CHOSE)), choice]
