"""Defines what the three monitors have in common: the fit that they follow, and the steps that they read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from .exchange import ValuesByRank

STATE_VERSION = 1


@dataclass(frozen=True)
class FitInfo:
    """This is a trainer's fit, as its adapter describes it."""

    model: nn.Module
    device: torch.device
    optimizers: Callable[[], Sequence[Optimizer]]
    steps_done: int
    scaler: torch.amp.GradScaler | None
    """It is set where fp16 losses are scaled."""
    ranks_per_batch: int
    """It is more than 1 under tensor or sequence parallelism, where several ranks see the same batch."""
    syncs_every_step: bool
    """It says whether the trainer itself waits for the GPU at the end of a step."""
    hides_other_ranks: bool
    """It says whether the launcher shows only the output of rank 0."""
    smaller_batch: str
    """It tells this trainer's user how to make the microbatch smaller."""
    shard: str
    """It tells this trainer's user how to turn FSDP on."""
    logged: Callable[[], Mapping[str, torch.Tensor]] = dict
    """It returns what the model last logged, where that is how its loss terms get their names."""
    spared_work: Callable[[], Sequence[int]] = lambda: (0, 0, 0)
    """It returns the tokens, pairs and pairs in a window that shared prefixes have spared so far."""


@dataclass(frozen=True)
class StepRecord:
    """This is an optimizer step that has ended."""

    number: int
    planned: float | None
    seconds: float
    evaluation_seconds: float
    table: ValuesByRank


class Instrument:
    """This is the base of each monitor's logic. `totals` is all that a checkpoint keeps of it."""

    def __init__(self, **totals: float) -> None:
        self.totals = totals
        self.progress_bar: dict[str, float] = {}
        self._restored = False

    def start(self, fit: FitInfo) -> None:
        self.fit = fit
        # A recipe resumes by restoring us and starting a trainer that counts from 0.
        if fit.steps_done == 0 and not self._restored:
            self.totals = dict.fromkeys(self.totals, 0)
        self._restored = False

    def read(self, step: StepRecord) -> dict[str, float]:
        """Returns the metrics to log."""
        raise NotImplementedError

    def stop(self) -> None:
        """Lets go of the model, so that a callback does not keep it alive."""
        vars(self).pop("fit", None)

    def state_dict(self) -> dict[str, float]:
        return {"format_version": STATE_VERSION, **self.totals}

    def load_state_dict(self, state: dict[str, float]) -> None:
        # Composer's own MemoryMonitor stores an empty state under the same name.
        if state.get("format_version", STATE_VERSION) > STATE_VERSION:
            raise ValueError(
                "A newer liger-lightning wrote this checkpoint's monitor state. Upgrade to resume it."
            )
        self.totals = {name: state.get(name, 0) for name in self.totals}
        self._restored = True
