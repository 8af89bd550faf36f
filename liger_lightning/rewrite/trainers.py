"""This module has what the trainers' `Liger` classes do, apart from when."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from .._compat.wrappers import unwrapped
from ..ops._backend import resolve
from .apply import rewrite
from .core.options import Options, parse, takes_options
from .core.patch import rewrite_of
from .core.report import Report
from .core.stats import Stats
from .runtime.backbone import FusedBackbone
from .runtime.model import FusedModel
from .verify import verify


def _rewritten(model: nn.Module) -> list[tuple[nn.Module, Stats | None]]:
    """Returns each module, and the `Stats` of its rewrite if that has any."""
    # Wrappers are left out: a trainer may add them after the rewrite.
    modules = (module for module in model.modules() if unwrapped(module) is module)
    return [(module, getattr(rewrite_of(module), "stats", None)) for module in modules]


def spared_work(model: nn.Module) -> Callable[[], list[int]]:
    """Returns a function that gives the sum of `Stats.spared` for the model, as it is at the first call."""

    @cache
    def every() -> set[Stats]:
        return {stats for _, stats in _rewritten(model) if stats is not None}

    return lambda: [sum(counts) for counts in zip([0, 0, 0], *(x.spared for x in every()), strict=True)]


class TrainerRewrite:
    """It holds one model, rewritten for one trainer."""

    def __init__(
        self, model: nn.Module, options: Options, device: torch.device, reword: Callable[[str], str] = str
    ) -> None:
        backend = resolve(options.backend, device)
        self.options, self.stats = options, rewrite(model, options)
        self.report: Report = self.stats.report
        self.report.backend = backend
        self.printed: list[str] | None = None
        self.checked, self._reword = False, reword
        self.rewritten = _rewritten(model)
        self.models = {x: fused for x, _ in self.rewritten if isinstance(fused := rewrite_of(x), FusedModel)}
        for fused in self.models.values() if options.verify else ():
            fused.before_next_batch = verify

    def holds(self, model: nn.Module) -> bool:
        """Returns whether `model` is still as it was rewritten, with nothing swapped, added or reverted."""
        return _rewritten(model) == self.rewritten

    @property
    def isolates_examples(self) -> bool:
        return any(isinstance(rewrite_of(module), FusedBackbone) for module, _ in self.rewritten)

    def trains_in_eval_mode(self) -> bool:
        return any(
            not model.training and any(p.requires_grad for p in model.parameters()) for model in self.models
        )

    def announce(self) -> None:
        """Prints the report once, and afterwards any note that is new."""
        if self.printed is None:
            print(self._reword(str(self.report)), flush=True)
        else:
            for note in self.report.notes:
                if note not in self.printed:
                    print(f"liger_lightning: {self._reword(note)}", flush=True)
        self.printed = list(dict.fromkeys([*(self.printed or ()), *self.report.notes]))

    def after_step(self, is_rank_zero: bool) -> None:
        if self.checked:
            if is_rank_zero and self.stats.graphs not in (self.printed or ()):  # "auto" decides later.
                self.announce()
            return
        self.checked, line = True, self.stats.line(self.options)
        self.report._first_step = line
        lacks_loss = "loss" in self.report.fused and not (
            "loss" in self.report.ran or self.stats.loss_is_the_trainers or self.stats.is_blank
        )
        if self.options.strict and (any(self.stats.causes.values()) or lacks_loss):
            raise RuntimeError(f"strict=True, and not all that was fused has run. {line}")
        if is_rank_zero:
            if self.printed is not None:
                self.printed.append(self.stats.graphs)  # The line has it.
            self.announce()
            print(f"liger_lightning: {self._reword(line)}", flush=True)
        if is_rank_zero and lacks_loss:
            warnings.warn(
                "liger_lightning: the first step ended and the fused loss never ran. Pass labels to the "
                "model and use the loss that it returns, as in model(**batch).loss. If you call "
                "liger_lightning.ops.linear_cross_entropy yourself, Liger(loss=False) silences this.",
                stacklevel=2,
            )


class LigerBase:
    """It is the base of each trainer's `Liger`."""

    _reword: Callable[[str], str] = str  # A recipe sets it, to have its own keys in what is printed.

    @takes_options
    def __init__(self, **options: Any) -> None:
        self._options = parse(options)
        self._applied: TrainerRewrite | None = None

    @property
    def report(self) -> Report | None:
        return None if self._applied is None else self._applied.report

    def _rewrite_for(self, model: nn.Module, device: torch.device, is_rank_zero: bool) -> TrainerRewrite:
        """Rewrites `model` and prints the report, unless it is as it was left."""
        if self._applied is None or not self._applied.holds(model):
            self._applied = TrainerRewrite(model, self._options, device, self._reword)
            if is_rank_zero:
                self._applied.announce()
        return self._applied
