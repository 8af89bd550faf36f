"""Keeps non-finite steps from the weights, and warns when learning cannot be happening."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import exchange, gradients, learning
from .arguments import require_count, require_flag, require_positive
from .evidence import FaultEvidence
from .exchange import GatheredValues
from .instrument import FitInfo, Instrument, StepRecord
from .models import config_of, named_parameters, parameters_of, trained_model
from .watchdog import Watchdog

Exchange = Callable[[Tensor], GatheredValues]
"""It sends this rank's values with a checksum, which is finite only if its loss and gradients are."""
_SHORT_EPOCH = 0.9
_IDLE_STEPS = (10, 100, 1000, 10000)


class NonFiniteError(RuntimeError):
    """A loss or a gradient was not finite. It has reached no weight."""


class Finding(TypedDict):
    """This is one warning or fault of the guard."""

    step: int
    kind: str
    message: str


class Guard(Instrument):
    """This is the logic of `TrainingGuard`."""

    def __init__(self, max_skipped_steps: int, stall_timeout: float | None, pretrained: bool | None) -> None:
        require_count("max_skipped_steps", max_skipped_steps, least=0)
        if stall_timeout is not None:
            require_positive("stall_timeout", stall_timeout, "a number of seconds, or None for no watch")
        if pretrained is not None:
            require_flag("pretrained", pretrained)
        super().__init__(steps=0, skipped_steps=0, unsupervised_batches=0)
        self._max_skipped_steps, self._stall_timeout = max_skipped_steps, stall_timeout
        self._pretrained = pretrained
        self._watchdog: Watchdog | None = None
        self._armed: list[tuple[Any, object]] = []  # Each optimizer is here with the hooks that it had.
        self._gated: list[Any] = []  # These optimizers update in the backward pass.
        self.findings: list[Finding] = []

    def start(self, fit: FitInfo) -> None:
        super().start(fit)
        self._steps_before_trainer = max(int(self.totals["steps"]) - fit.steps_done, 0)
        self._step = self._steps_before_trainer + fit.steps_done + 1
        self._names: dict[Tensor, str] = {p: name for name, p in named_parameters(fit.model).items()}
        self._checks: list[learning.GradientCheck | learning.MovementCheck] = [
            learning.GradientCheck(self._names, fit.device, self._warn),
            learning.MovementCheck(self._names, fit.device, self._warn),
        ]
        self._short_epoch_seen = self._has_nothing_to_learn = False
        self._fault: str | None = None
        self.step_starts()
        learning.check_optimizers(self._names, fit.optimizers(), self._warn)
        self._gated = [
            optimizer for optimizer in fit.optimizers() if getattr(optimizer, "in_backward", False)
        ]
        for optimizer in self._gated:
            optimizer._gate = functools.partial(self._gate_in_backward, optimizer)
        if self._stall_timeout is not None:
            self._watchdog = Watchdog(self._stall_timeout, fit.hides_other_ranks, self._note_stall)

    def fit_ends(self) -> None:
        self._step -= 1
        for check in self._checks:
            check.fit_ends()

    def stop(self) -> None:
        super().stop()
        self.step_starts()
        for optimizer in self._gated:
            optimizer._gate = None
        self._names, self._checks, self._gated = {}, [], []
        if self._watchdog:
            self._watchdog.stop()
        self._watchdog = None

    def allow_for_saves(self, is_saving: Callable[[], bool]) -> None:
        if self._watchdog:
            self._watchdog.is_saving = is_saving

    def heartbeat(self) -> None:
        if self._watchdog:
            self._watchdog.heartbeat()

    def step_starts(self) -> None:
        self.disarm()
        self.evidence = FaultEvidence()
        self._measured: set[int] = set()
        self._gradient_checksum: Tensor | None = None

    def columns(self) -> dict[str, float | Tensor]:
        losses = self.evidence.losses or [torch.zeros((), device=self.fit.device)]
        self._loss = torch.stack(losses).mean()
        return {"loss": self._loss, "checksum": 0.0}

    def measure(self, optimizer: Optimizer) -> None:
        """Takes the gradients' norms. Call it before clipping, which spreads a NaN or hides an infinity."""
        if id(optimizer) not in self._measured:
            self._measured.add(id(optimizer))
            self._take_norms(parameters_of([optimizer]))

    def _take_norms(self, parameters: list[Tensor]) -> None:
        norms = gradients.GradientNorms(parameters, self.fit.device)
        self.evidence.norms.append(norms)
        self._add_to_checksum(norms.values.sum())

    def _gate_in_backward(self, optimizer: Optimizer, parameters: list[Tensor]) -> Tensor:
        """Returns 1 if the loss, or any gradient of the step up to these parameters', is not finite."""
        for check in self._checks:
            check.before_update(optimizer)
        self._take_norms(parameters)
        assert self._gradient_checksum is not None
        return (sum(self.evidence.losses, self._gradient_checksum) * 0).isnan().float()

    def checksum(self) -> Tensor:
        return self._loss if self._gradient_checksum is None else self._loss + self._gradient_checksum

    def gate_update(self, optimizer: Any, send: Exchange, keeps_gradients: bool) -> None:
        """Makes the update that is about to start do nothing if any rank has a fault."""
        for check in self._checks:
            check.before_update(optimizer)

        def flag_on_device() -> None:
            checksums = send(self.checksum()).on_device("checksum").sum()
            optimizer.found_inf = (checksums * 0).isnan().float()  # Fewer kernels than `isfinite`.

        def after_norm(norm: Tensor) -> None:
            self._add_to_checksum(norm.reshape(()))
            flag_on_device()

        # A GradScaler owns `found_inf`.
        on_device = self.fit.scaler is None and gradients.skips_on_device(optimizer)
        if on_device:
            self._armed.append((optimizer, getattr(optimizer, "_after_norm", ())))
        if on_device and gradients.shares_its_norm(optimizer) and keeps_gradients:
            optimizer._after_norm += (after_norm,)
        else:
            self.measure(optimizer)
            if on_device:
                flag_on_device()
            elif not _all_finite(send(self.checksum()).read()["checksum"]):
                gradients.drop_gradients(parameters_of([optimizer]))
        self._measured.discard(id(optimizer))

    def disarm(self) -> None:
        """Takes from the optimizers what `gate_update` gave them."""
        while self._armed:
            optimizer, hooks = self._armed.pop()
            vars(optimizer).pop("found_inf", None)
            if hasattr(optimizer, "_after_norm"):
                optimizer._after_norm = hooks

    def read(self, step: StepRecord) -> dict[str, float]:
        self.totals["steps"] = self._step = self._steps_before_trainer + step.number
        self.heartbeat()
        updated = _all_finite(step.table["checksum"])
        self._count_unsupervised(step)
        if not updated and not self._is_scaling_overflow(step):
            self._handle_fault(step)
        if self._step == 1:
            self._check_first_loss(sum(step.table["loss"]) / len(step.table["loss"]))
        for check in self._checks:
            check.step_ends(updated and not self._has_nothing_to_learn)  # That explains a zero gradient.
        self._step += 1
        self.progress_bar = {"skipped": skipped} if (skipped := self.totals["skipped_steps"]) else {}
        return {f"guard/{name}": self.totals[name] for name in ("skipped_steps", "unsupervised_batches")}

    def raise_fault(self) -> None:
        if self._fault:
            raise NonFiniteError(self._fault)

    def epoch_ends(self, batches: int, planned: float) -> None:
        if batches < _SHORT_EPOCH * planned < math.inf and not self._short_epoch_seen:
            self._short_epoch_seen = True
            self._warn(
                "short_epoch",
                f"An epoch ended after {batches} of its {planned} planned batches, so the schedule and "
                "the time left are off. The loader's len() should count the batches that it yields, "
                "after packing and filtering.",
                self._step - 1,
            )

    def check_rewards(self, equal_steps: int, masked_steps: int) -> None:
        """Takes the latest steps in a row in which no prompt's rewards differed, and no reply was learned."""
        self._has_nothing_to_learn = equal_steps > 0 or masked_steps > 0
        if masked_steps in _IDLE_STEPS:
            self._warn(
                "replies_cut_off",
                f"For {masked_steps} steps, every reply has been cut off, and mask_truncated_completions "
                "has left it out of the loss. Raise max_new_tokens, or turn that setting off.",
            )
        if equal_steps in _IDLE_STEPS:
            self._warn(
                "equal_rewards",
                f"For {equal_steps} steps, all replies to a prompt have had equal rewards, which teach "
                "nothing. Read replies.jsonl: the task may be too hard or too easy, or the replies cut off. "
                "Add a reward for partial success, or raise the temperature or max_new_tokens.",
            )

    def _add_to_checksum(self, value: Tensor) -> None:
        value = value.to(self.fit.device)
        self._gradient_checksum = (
            value if self._gradient_checksum is None else self._gradient_checksum + value
        )

    def _is_scaling_overflow(self, step: StepRecord) -> bool:
        # Once the scale has fallen below 1, scaling is not what makes the gradients overflow.
        scaler = self.fit.scaler
        return scaler is not None and _all_finite(step.table["loss"]) and scaler.get_scale() >= 1

    def _handle_fault(self, step: StepRecord) -> None:
        if not self.evidence.norms:
            for optimizer in self.fit.optimizers():
                self.measure(optimizer)
        by_rank = exchange.gather_objects(self.evidence.causes(self._names, self.fit.logged()))
        # The gradients of all ranks go bad together, so the rank whose loss went bad tells most.
        bad_losses = [rank for rank, loss in enumerate(step.table["loss"]) if not math.isfinite(loss)]
        rank = (bad_losses or [rank for rank, causes in enumerate(by_rank) if causes] or [0])[0]
        causes = by_rank[rank] or ["the norm of the gradients is not finite"]
        if step.table["unsupervised_batches"][rank]:
            causes.insert(1, "a batch has no supervised token")
        where = f" on rank {rank}" if len(by_rank) > 1 else ""
        is_partial = self._gated and not bad_losses
        outcome = "The update stopped at that gradient" if is_partial else "The update was not applied"
        message = f"At step {self._step}{where}, {'; '.join(causes)}. {outcome}."

        skipped, allowed = int(self.totals["skipped_steps"]), self._max_skipped_steps
        if skipped < allowed:
            self.totals["skipped_steps"] += 1
            self._warn("skipped_step", f"{message} That is skip {skipped + 1} of at most {allowed}.")
            return
        if allowed:
            self._fault = f"{message} All {allowed} skips of max_skipped_steps are used."
        else:
            self._fault = f"{message} To skip a few such steps, set TrainingGuard's max_skipped_steps."
        self._note("non_finite", self._fault)

    def _count_unsupervised(self, step: StepRecord) -> None:
        before = int(self.totals["unsupervised_batches"])
        total = before + int(sum(step.table["unsupervised_batches"]) / self.fit.ranks_per_batch)
        self.totals["unsupervised_batches"] = total
        # At the 1st, the 10th, the 100th and so on.
        if total and (not before or len(str(total)) > len(str(before))):
            ranks = [str(rank) for rank, count in enumerate(step.table["unsupervised_batches"]) if count]
            self._warn(
                "no_supervised_tokens",
                f"A batch on rank {learning.listing(ranks)} has no supervised token ({total} so far). "
                "Check that truncation leaves the answer, and that the label mask fits the template.",
            )

    def _check_first_loss(self, loss: float) -> None:
        model = trained_model(self.fit.model)
        if model is None:
            return
        config = config_of(model)
        vocabulary = getattr(config.get_text_config(), "vocab_size", None)
        if not vocabulary or not (config.name_or_path if self._pretrained is None else self._pretrained):
            return
        # Far above chance, it is another kind of loss, such as a sum.
        if 0.95 <= loss / math.log(vocabulary) <= 3:
            self._warn(
                "random_first_loss",
                f"The first loss is {loss:.2f}, and random weights give {math.log(vocabulary):.2f}. "
                "Check that the pretrained weights were loaded and that the tokenizer is the model's own. "
                "When training from scratch, pass pretrained=False.",
            )

    def _note_stall(self, problem: str) -> None:
        self._note("stall", f"{problem} Each rank printed its stack.")

    def _note(self, kind: str, message: str, step: int | None = None) -> None:
        self.findings.append({"step": self._step if step is None else step, "kind": kind, "message": message})

    def _warn(self, kind: str, message: str, step: int | None = None) -> None:
        self._note(kind, message, step)
        if exchange.rank() == 0:
            warnings.warn(f"TrainingGuard: {message}", stacklevel=2)


def _all_finite(values: list[float]) -> bool:
    return math.isfinite(sum(values))
