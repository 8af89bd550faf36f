"""This module records what a rewritten model's latest training forward ran, and why any of it was slow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .options import Options
from .prefixes import Prefixes
from .report import Report

_BLOCKS_ARE_OFF = "blocks are off. Turn block, norm, rope and mlp on."
_NO_BLOCKS = "the layers were not called through their model. Call the model, with labels or unpad='always'."


class CapturedStats(NamedTuple):
    """It records what ran while a CUDA graph was captured. Each replay counts it again."""

    ran: dict[str, int]
    causes: dict[str, bool]


class Stats:
    """All parts of one rewrite write to one of these. With `strict`, a slow path is an error."""

    def __init__(self, report: Report, strict: bool = False) -> None:
        self.report, self.strict = report, strict
        self.layers = 0  # The models' backbones have this many.
        self.tokens = 0  # The layers ran on this many.
        self.repeats = 0  # This many more were shared with those.
        # In all forwards so far, sharing has spared so many tokens, pairs of them, and pairs in a window.
        self.spared = [0, 0, 0]
        self.not_shared = ""  # It says why none was.
        self.slots = 0  # The padded batch has room for this many.
        # Each names a slow path and its fix. It has False if the user has asked for it.
        self.causes: dict[str, bool] = {}
        self.loss_is_the_trainers = False  # TRL's loss builds no full logits either.
        self.trainer_can_split = False  # It answers a lack of memory with a smaller microbatch.
        self.graphs = ""  # This sentence says whether the layers are replayed, and why.
        self._counts: dict[tuple[str, int], int] = {}
        self._warned: set[str] = set()
        self._training: bool | None = None  # It is None outside a model's forward.

    @property
    def counting(self) -> bool:
        # Reentrant checkpointing turns gradients off inside a training forward.
        return torch.is_grad_enabled() if self._training is None else self._training

    @property
    def is_idle(self) -> bool:
        """Returns whether no forward, and no check of one, is under way."""
        return self._training is None

    @property
    def is_blank(self) -> bool:
        """Returns whether nothing was recorded, as for a frozen model under a head that is trained."""
        return not (self.report.ran or self.causes)

    @contextmanager
    def forward(self, counted: bool = True) -> Iterator[None]:
        """Surrounds a model's forward. The outermost one that has gradients starts a new record."""
        outer = self._training
        if outer is None or not counted:
            self._training = counted and torch.is_grad_enabled()
            if self._training:
                self.tokens = self.repeats = self.slots = 0
                self.not_shared = ""
                self.causes, self._counts, self.report.ran = {}, {}, {}
        try:
            yield
        finally:
            self._training = outer

    @contextmanager
    def capturing(self) -> Iterator[CapturedStats]:
        """Keeps what is recorded meanwhile apart from the forward's own record."""
        outer, captured = (self.report.ran, self.causes, self._counts), CapturedStats({}, {})
        self.report.ran, self.causes, self._counts = *captured, {}
        try:
            yield captured
        finally:
            self.report.ran, self.causes, self._counts = outer

    def add_replay(self, captured: CapturedStats, owner: object) -> None:
        self.causes |= captured.causes
        for kind, count in captured.ran.items():
            self.note(kind, owner, count)

    def tell_of_graphs(self, sentence: str, passing: bool = False) -> None:
        """Records what the graphs do.

        The report's notes keep each sentence but `passing` ones, latest last.
        """
        if sentence != self.graphs:
            self.graphs, notes = sentence, self.report.notes
            if not passing:
                notes[:] = [*(note for note in notes if note != sentence), sentence]

    def note(self, kind: str, owner: object, count: int = 1) -> None:
        """Records that `owner` has run `count` rewrites of this kind. Recomputation is not counted twice."""
        key = kind, id(owner)
        if self._counts.get(key, 0) != count and self.counting:
            ran = self.report.ran
            ran[kind] = ran.get(kind, 0) + count - self._counts.get(key, 0)
            self._counts[key] = count
            if not ran[kind]:
                del ran[kind]

    def share(self, prefixes: Prefixes, window: int | None) -> None:
        if self.counting:
            work = prefixes.repeats, prefixes.repeated_pairs(None), prefixes.repeated_pairs(window)
            self.repeats += work[0]
            self.spared = [before + more for before, more in zip(self.spared, work, strict=True)]

    def not_sharing(self, reason: str) -> None:
        if self.counting:
            self.not_shared = reason

    def slow(self, cause: str, aloud: bool = True) -> None:
        """Records a slow path. One that is not `aloud` is told only in a trainer's first-step line."""
        if self.counting:
            self.causes[cause] = True
            if aloud and self.strict:
                raise RuntimeError(f"strict=True, and {cause}")
        if aloud:
            self.warn_once(cause)

    def explain(self, cause: str) -> None:
        """Records a slow path that the user has asked for. Only a trainer's first-step line tells of it."""
        if self.counting:
            self.causes[cause] = False

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"liger_lightning: {message}", stacklevel=3)

    def line(self, options: Options) -> str:
        """Returns the first-step line: what the latest training forward ran, and why anything was slow."""
        ran, parts = self.report.ran, []
        if self.is_blank:
            return "In the first step, no forward with gradients went through the rewritten layers."
        if self.layers:
            halves = f" and {ran['half_block']} as half blocks" if "half_block" in ran else ""
            parts.append(f"{ran.get('block', 0)} of {self.layers} layers ran as blocks{halves}")
        if options.fp8:
            parts.append(f"{ran.get('fp8', 0)} projections ran in FP8")
        saved = 1 - (self.tokens + self.repeats) / self.slots if self.slots else 0
        parts.append(
            f"{saved:.0%} of the batch was padding that was skipped" if saved else "no padding was skipped"
        )
        loss = "fused" if "loss" in ran else "the trainer's own" if self.loss_is_the_trainers else "not fused"
        parts.append(f"the loss was {loss}")
        graphs = self.graphs
        if not graphs and options.graphs is True:
            graphs = "No CUDA graphs, because the layers ran unfused."
        causes = list(self.causes)
        if self.layers and not (causes or "block" in ran):
            causes.append(_NO_BLOCKS if options._fuses_blocks else _BLOCKS_ARE_OFF)
        sentences = [f"In the first step, {', '.join(parts)}.", self._sharing(), graphs]
        return " ".join(filter(None, [*sentences, *(f"Slow: {x}" for x in causes)]))

    def _sharing(self) -> str:
        if self.repeats:
            share = self.repeats / (self.tokens + self.repeats)
            return f"{share:.0%} of the batch's tokens repeated another example's opening, and were shared."
        return self.not_shared and f"No prefix was shared, because {self.not_shared}."
