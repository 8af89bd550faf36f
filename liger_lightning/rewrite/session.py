"""What the trainers' `Liger` classes do, apart from when."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from .._wrappers import unwrapped
from ..ops._backend import resolve
from .apply import rewrite
from .model import FusedModel
from .options import Options, parse, takes_options
from .patch import Rewrite, patch_of
from .report import Report
from .verify import verify


def _rewrites(model: nn.Module) -> list[tuple[nn.Module, Rewrite | None]]:
    # Wrappers are left out: a trainer may add them after the rewrite.
    modules = (module for module in model.modules() if unwrapped(module) is module)
    return [(module, getattr(patch_of(module), "rewrite", None)) for module in modules]


class Session:
    """One model, rewritten for one trainer."""

    def __init__(self, model: nn.Module, options: Options, device: torch.device) -> None:
        backend = resolve(options.backend, device)
        self.report: Report = rewrite(model, options)
        self.report.backend = backend
        self.printed: list[str] | None = None
        self.checked = False
        self.rewrites = _rewrites(model)
        self.models = {module: fused for module, fused in self.rewrites if isinstance(fused, FusedModel)}
        for fused in self.models.values() if options.verify else ():
            fused.before_next_batch = partial(verify, fused)

    def holds(self, model: nn.Module) -> bool:
        """Whether `model` is still the one that was rewritten, with nothing swapped, added or reverted."""
        return _rewrites(model) == self.rewrites

    @property
    def isolates_examples(self) -> bool:
        return any(fused.stack is not None for fused in self.models.values())

    def trains_in_eval_mode(self) -> bool:
        return any(
            not model.training and any(p.requires_grad for p in model.parameters()) for model in self.models
        )

    def announce(self) -> None:
        """Print the report once, and afterwards any note that is new."""
        if self.printed is None:
            print(self.report, flush=True)
        else:
            for note in self.report.notes:
                if note not in self.printed:
                    print(f"liger_lightning: {note}", flush=True)
        self.printed = list(self.report.notes)

    def before_training(self) -> None:
        """An evaluation that ran the fused loss says nothing of the training step."""
        for fused in self.models.values():
            fused.fused_losses = 0

    def after_step(self, is_rank_zero: bool) -> None:
        if self.checked:
            return
        self.checked = True
        if not is_rank_zero:
            return
        self.announce()
        if "loss" in self.report.fused and not any(fused.fused_losses for fused in self.models.values()):
            warnings.warn(
                "liger_lightning: the first step ended and the fused loss never ran. Pass labels to the "
                "model and use the loss that it returns, as in model(**batch).loss. If you call "
                "liger_lightning.ops.linear_cross_entropy yourself, Liger(loss=False) silences this.",
                stacklevel=2,
            )


class SessionOwner:
    """The base of each trainer's `Liger`."""

    @takes_options
    def __init__(self, **options: Any) -> None:
        self._options = parse(options)
        self._session: Session | None = None

    @property
    def report(self) -> Report | None:
        return None if self._session is None else self._session.report

    def _session_for(self, model: nn.Module, device: torch.device, is_rank_zero: bool) -> Session:
        """Rewrites `model` and prints the report, unless it is as it was left."""
        if self._session is None or not self._session.holds(model):
            self._session = Session(model, self._options, device)
            if is_rank_zero:
                self._session.announce()
        return self._session
