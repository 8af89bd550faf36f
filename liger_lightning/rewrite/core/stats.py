"""What one rewrite's parts share: its options, and the account of what the latest training forward ran."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .options import Options
from .report import Report


class Account(NamedTuple):
    ran: dict[str, int]
    causes: dict[str, None]


class Stats:
    def __init__(self, options: Options, report: Report) -> None:
        self.options, self.report = options, report
        self.layers = 0  # In the models' backbones.
        self.tokens = self.slots = 0  # What the layers ran on, and what the padded batch holds.
        self.causes: dict[str, None] = {}  # Of slow paths, each with its mend.
        self.loss_is_the_trainers = False  # As TRL's, which builds no full logits either.
        # While `verify` runs, each rewrite hands this itself and the original to compare.
        self.audit: Callable[..., None] | None = None
        self.graphs = ""  # Whether the layers are replayed, and why.
        self._counts: dict[tuple[str, int], int] = {}
        self._warned: set[str] = set()
        self._training: bool | None = None  # None outside a model's forward.

    @property
    def counting(self) -> bool:
        # Reentrant checkpointing turns gradients off inside a training forward.
        return torch.is_grad_enabled() if self._training is None else self._training

    @property
    def is_blank(self) -> bool:
        """As for a frozen model under a head that is trained."""
        return not (self.report.ran or self.causes)

    @contextmanager
    def forward(self, counted: bool = True) -> Iterator[None]:
        """Round a model's forward. The outermost one with gradients opens a new account."""
        outer = self._training
        if outer is None or not counted:
            self._training = counted and torch.is_grad_enabled()
            if self._training:
                self.tokens = self.slots = 0
                self.causes, self._counts, self.report.ran = {}, {}, {}
        try:
            yield
        finally:
            self._training = outer

    @contextmanager
    def unaudited(self) -> Iterator[None]:
        audit, self.audit = self.audit, None
        try:
            yield
        finally:
            self.audit = audit

    @contextmanager
    def apart(self) -> Iterator[Account]:
        """Keep what a capture notes in an account of its own, for each replay to `enter`."""
        outer, account = (self.report.ran, self.causes, self._counts), Account({}, {})
        self.report.ran, self.causes, self._counts = *account, {}
        try:
            yield account
        finally:
            self.report.ran, self.causes, self._counts = outer

    def enter(self, account: Account, owner: Any) -> None:
        self.causes |= account.causes
        for kind, count in account.ran.items():
            self.note(kind, owner, count)

    def tell_of_graphs(self, sentence: str, passing: bool = False) -> None:
        """The report keeps each that is not `passing`, the latest last."""
        if sentence != self.graphs:
            self.graphs, notes = sentence, self.report.notes
            if not passing:
                notes[:] = [*(note for note in notes if note != sentence), sentence]

    def note(self, kind: str, owner: Any, count: int = 1) -> None:
        """`owner` has run `count` rewrites of this kind. Noting it again, as a replay does, adds nothing."""
        key = kind, id(owner)
        if self._counts.get(key, 0) != count and self.counting:
            ran = self.report.ran
            ran[kind] = ran.get(kind, 0) + count - self._counts.get(key, 0)
            self._counts[key] = count
            if not ran[kind]:
                del ran[kind]

    def slow(self, cause: str, aloud: bool = True) -> None:
        """A slow path is being taken. One that is not `aloud` waits for a trainer's first-step line."""
        if self.counting:
            self.causes[cause] = None
            if aloud and self.options.strict:
                raise RuntimeError(f"strict=True, and {cause}")
        if aloud:
            self.warn_once(cause)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"liger_lightning: {message}", stacklevel=3)

    def line(self) -> str:
        """What the latest training forward ran, and why anything was slow."""
        ran, parts = self.report.ran, []
        if self.is_blank:
            return "In the first step, no forward with gradients went through the rewritten layers."
        if self.layers:
            halves = f" and {ran['half_block']} as half blocks" if "half_block" in ran else ""
            parts.append(f"{ran.get('block', 0)} of {self.layers} layers ran as blocks{halves}")
        if self.options.fp8:
            parts.append(f"{ran.get('fp8', 0)} projections ran in FP8")
        saved = 1 - self.tokens / self.slots if self.slots else 0
        parts.append(
            f"{saved:.0%} of the batch was padding that was skipped" if saved else "no padding was skipped"
        )
        loss = "fused" if "loss" in ran else "the trainer's own" if self.loss_is_the_trainers else "not fused"
        parts.append(f"the loss was {loss}")
        graphs = self.graphs or "No CUDA graphs, because the layers ran unfused." * (
            self.options.graphs is True
        )
        sentences = [f"In the first step, {', '.join(parts)}.", graphs, *(f"Slow: {x}" for x in self.causes)]
        return " ".join(filter(None, sentences))
