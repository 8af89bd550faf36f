"""This module turns the `recompute` option into a level for each layer and batch.

"auto" is "cheap" unless the memory model and a fresh reading of the card say that this does not fit. Most
forwards only compare the allocator's counter with an earlier estimate.
"""

import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import nn

from ..._compat.graphs import saved_tensors_are_hooked
from ..._compat.modules import parameters_of
from ...block import memory
from ...block.recompute import LEVELS, Recompute
from ..core.stats import Stats
from ..discovery.watched import WatchedBackbone
from . import card, offload
from .model_memory import BatchShape, ModelMemory, host_bytes, read_memory, value_sizes, widths_in
from .open_forwards import OpenForwards

# Readings last so long. Another process may take memory meanwhile.
READING_SECONDS = 60.0
_CHOSE = "recompute='auto' chose"


class Forward(NamedTuple):
    """This is one forward of a backbone. At "cheap", it adds `need` bytes to the card at the most."""

    owner: int
    model: ModelMemory
    batch: BatchShape
    need: float

    def with_batch(self, batch: BatchShape) -> "Forward":
        """Returns the same for other tokens. Memory grows no faster than they do."""
        return Forward(self.owner, self.model, batch, self.need * max(batch.tokens / self.batch.tokens, 1))


class Choice(NamedTuple):
    """It has each layer's level, or no levels where all take the option's. "auto" then stands for "cheap"."""

    levels: tuple[Recompute, ...] = ()
    forward: Forward | None = None


class _Weights:
    """It knows where a module's weights are, so that one that is replaced can be freed."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        places = [
            (table, name)
            for table in map(parameters_of, modules)
            if isinstance(table, dict)  # That of a scripted module is not.
            for name, weight in table.items()
            if weight is not None and weight.is_floating_point()
        ]
        self._tables, self._names = [table for table, _ in places], [name for _, name in places]

    def trained(self) -> bytes:
        """Returns whether each weight trains. It runs at every forward, so it has no loop in Python."""
        weights = map(dict.get, self._tables, self._names)
        return bytes(map(getattr, weights, repeat("requires_grad"), repeat(False)))


# All rewritten models on a card share one of these.
_open: defaultdict[torch.device, OpenForwards[Forward]] = defaultdict(OpenForwards)


class RecomputeLevels:
    """It chooses for one backbone. No rank asks another, so no level may change what ranks exchange."""

    def __init__(self, recompute: Recompute, watched: WatchedBackbone, stats: Stats) -> None:
        self.recompute, self.watched, self.stats = recompute, watched, stats
        self._widths: dict[int, list[memory.LayerWidths]] = {}  # By the backbone's revision.
        self._readings: dict[Hashable, Forward | None] = {}  # None says that the model stays at "cheap".
        self._expiry = self._limit = 0.0
        self._most_tokens = 0
        self._trained: tuple[nn.Module, str] | None = None  # One weight shows whether gradients exist.
        self._weights = _Weights()
        self._is_first = True  # No backward pass has run.

    def choose(
        self, backbone: nn.Module, model: nn.Module | None, batch: BatchShape, device: torch.device
    ) -> Choice:
        """`model` is the outermost rewritten one, if the call came through any."""
        if not torch.is_grad_enabled():
            return Choice()
        if self.recompute.offloads and device.type == "cuda":
            offload.require_room(host_bytes(self._widths_in(backbone), batch, *value_sizes(backbone)))
        is_wanted = self.recompute.is_automatic and not self.stats.trainer_can_split
        if not (is_wanted and batch.tokens and (own := card.card_of(device))):
            return Choice()
        expected = _open[device].expected()
        later = [] if self._is_first else expected
        if (now := time.monotonic()) > self._expiry:
            self._readings, self._expiry = {}, now + READING_SECONDS
        known = self._readings.get(key := self._key(backbone, batch, device))
        if known is None and key in self._readings:
            return Choice()
        if known is not None:
            if batch.tokens > self._most_tokens:  # The allocator will have to ask for more.
                self._most_tokens, self._limit = batch.tokens, own.limit()
            forward = known.with_batch(batch)
            if forward.need + sum(x.need for x in later) <= self._room(own):
                return Choice((), forward)
        try:
            found = self._read(backbone, model, batch, device) if known is None else known.model
            need = memory.peak(found.layer_bytes(batch), found.loss_bytes(batch)[0], found.waiting)
            fresh = Forward(id(self), found, batch, need + self._kept_free(found, batch))
            self._most_tokens, self._limit = max(self._most_tokens, batch.tokens), own.limit()
            choice = Choice(self._levels(fresh, later, self._room(own)), fresh)
        except Exception:  # Whatever the reading of the model or the card stumbles on, "cheap" may still run.
            choice = Choice()
        self._readings[self._key(backbone, batch, device)] = choice.forward
        return choice

    def follow(self, choice: Choice, output: object, device: torch.device) -> None:
        """Notes what was chosen, and that the forward which gave `output` now waits for its backward pass."""
        if choice.forward is not None:
            _open[device].add(choice.forward, output, self._on_backward)
        if (levels := choice.levels) and self.stats.counting:
            counts = ", ".join(f"{level!r} for {levels.count(level)}" for level in LEVELS if level in levels)
            notes, note = (
                self.stats.report.notes,
                f"{_CHOSE} {counts} of {len(levels)} layers, to fit the card.",
            )
            notes[:] = [*(x for x in notes if not x.startswith(_CHOSE)), note]

    def _on_backward(self) -> None:
        self._is_first = False

    def _room(self, own: card.Card) -> float:
        return self._limit * (1 - memory.SPARE_SHARE) - own.allocated()

    def _key(self, backbone: nn.Module, batch: BatchShape, device: torch.device) -> Hashable:
        """Returns what may change from one step to the next, and calls for another reading."""
        weight = self._trained and parameters_of(self._trained[0]).get(self._trained[1])
        has_gradients = weight is not None and weight.is_leaf and weight.grad is not None
        modes = backbone.training, torch.is_autocast_enabled(device.type), has_gradients, self._is_first
        checkpoints = vars(backbone).get("gradient_checkpointing")
        model = self.watched.revision, len(self.watched.hooks_in_use), checkpoints, self._weights.trained()
        return batch[1:], device, model, modes

    def _widths_in(self, backbone: nn.Module) -> list[memory.LayerWidths]:
        if (revision := self.watched.revision) not in self._widths:
            self._widths = {revision: widths_in(backbone, (x for x, _ in self.watched.layers(backbone)))}
        return self._widths[revision]

    def _read(
        self, backbone: nn.Module, model: nn.Module | None, batch: BatchShape, device: torch.device
    ) -> ModelMemory:
        outermost, widths = backbone if model is None else model, self._widths_in(backbone)
        self._trained = _a_trained_weight(layer for layer, _ in self.watched.layers(backbone))
        self._weights = _Weights(outermost.modules())
        return read_memory(backbone, self.watched, widths, outermost, device, batch.uses_blocks)

    def _kept_free(self, model: ModelMemory, batch: BatchShape) -> float:
        """Returns room for a second forward at "full", while it is unknown whether one will come.

        It is no more than the optimizer's state will take from the next step on.
        """
        if not self._is_first:
            return 0
        second = memory.peak(
            model.layer_bytes(batch), model.loss_bytes(batch)[0], model.waiting, Recompute.FULL
        )
        return min(second, model.idle)

    def _levels(self, forward: Forward, later: Sequence[Forward], room: float) -> tuple[Recompute, ...]:
        model, count = forward.model, len(forward.model.layers)
        forwards = [forward, *(x._replace(model=model) if x.owner == id(self) else x for x in later)]
        layers, waiting = _stacked(forwards), sum({x.owner: x.model.waiting for x in forwards}.values())
        least, most = map(sum, zip(*(x.model.loss_bytes(x.batch) for x in forwards), strict=True))
        fits = memory.peak(layers, least, waiting) + self._kept_free(model, forward.batch) <= room
        # A checkpoint round the backbone must find the same tensors saved when it runs it again.
        if fits or saved_tensors_are_hooked():
            return ()
        leanest = _leanest(forwards)
        levels = memory.choose(layers, room, most, waiting, leanest)[:count]
        if self._is_first:  # Any number of forwards may follow.
            floor = min(leanest, Recompute.FULL, key=LEVELS.index)
            levels = tuple(max(level, floor, key=LEVELS.index) for level in levels)
        if set(levels) == {Recompute.CHEAP}:
            return ()
        return levels if forward.batch.uses_blocks else (Recompute.FULL,) * count


def _a_trained_weight(layers: Iterable[nn.Module]) -> tuple[nn.Module, str] | None:
    """Returns its module and its name there, so that a weight that is replaced can be freed."""
    for module in (module for layer in layers for module in layer.modules()):
        for name, weight in parameters_of(module).items():
            if weight is not None and weight.requires_grad:
                return module, name
    return None


def _stacked(forwards: Sequence[Forward]) -> list[memory.LayerBytes]:
    """Returns the layers of all the forwards. A model's last forward is the one that makes its gradients."""
    last = {x.owner: number for number, x in enumerate(forwards)}
    return [
        size if last[x.owner] == number else size._replace(new_grads=0)
        for number, x in enumerate(forwards)
        for size in x.model.layer_bytes(x.batch)
    ]


def _leanest(forwards: Sequence[Forward]) -> Recompute:
    """Returns the last level that the first of these forwards may take."""
    model, batch = forwards[0].model, forwards[0].batch
    if batch.is_share:  # Attention that runs again needs all of its group to do so.
        are_blocks = all(x.kind == "block" and not x.widths.choices for x in model.layers)
        return Recompute.MLP if are_blocks else Recompute.CHEAP
    if not batch.uses_blocks:
        return Recompute.FULL
    pinned = sum(
        host_bytes((layer.widths for layer in x.model.layers), x.batch, x.model.stream, x.model.work)
        for x in forwards
    )
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Recompute.OFFLOAD if pinned * ranks_here < offload.host_room() else Recompute.FULL
