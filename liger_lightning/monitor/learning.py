"""Checks that the trainable parameters are being trained, in a few steps only and without a sync."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.transfers import Readout
from .gradients import GradientNorms
from .models import gradient_of, local_values, parameters_of

Warn = Callable[[str, str], None]
# Enough for a gradient to reach what starts behind a zero, as LoRA's A does behind B, under a warm-up.
_STEPS_TO_GET_A_GRADIENT = 5
_SAMPLE_SIZE = 1024
_LEAST_SAMPLE = 16
_MOVEMENT_ATTEMPTS = 5


def listing(names: Sequence[str]) -> str:
    """Returns the first three names, and how many more there are."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def check_optimizers(names: dict[Tensor, str], optimizers: Sequence[Optimizer], warn: Warn) -> None:
    held = set(parameters_of(optimizers))
    missing = [name for parameter, name in names.items() if parameter.requires_grad and parameter not in held]
    if missing:
        warn(
            "not_in_optimizer",
            f"Trainable parameters are in no optimizer: {listing(missing)}. "
            "Build the optimizer after the model is complete, or freeze them.",
        )


class GradientCheck:
    """Finds parameters whose gradient is missing, or zero, in all of the first steps."""

    def __init__(self, names: dict[Tensor, str], device: torch.device, warn: Warn) -> None:
        self._names, self._device, self._warn = names, device, warn
        self._expected: set[Tensor] = set()
        self._present: set[Tensor] = set()
        self._nonzero: set[Tensor] = set()
        self._pending: list[tuple[list[Tensor], Readout]] = []
        self._steps_left = _STEPS_TO_GET_A_GRADIENT

    def before_update(self, optimizer: Optimizer) -> None:
        if self._steps_left:
            parameters = [
                p for p in parameters_of([optimizer]) if p.requires_grad and local_values(p).numel()
            ]
            norms = GradientNorms(parameters, self._device)
            self._expected.update(parameters)
            self._present.update(norms.parameters)
            self._pending.append((norms.parameters, Readout(norms.values)))

    def step_ends(self, updated: bool) -> None:
        pending, self._pending = self._pending, []
        if not (self._steps_left and updated):
            return
        for parameters, norms in pending:
            self._nonzero.update(p for p, norm in zip(parameters, norms.read(), strict=True) if norm)
        self._steps_left -= 1
        if not self._steps_left:
            self._report(self._expected - self._nonzero)

    def fit_ends(self) -> None:
        if self._steps_left:
            self._report(self._expected - self._present)

    def _report(self, parameters: set[Tensor]) -> None:
        if names := [name for parameter, name in self._names.items() if parameter in parameters]:
            self._warn(
                "no_gradient",
                f"Trainable parameters get no gradient: {listing(names)}. "
                "Look for a detach() or no_grad() between them and the loss, or freeze them.",
            )


class MovementCheck:
    """Compares a sample of each parameter across one update, once the learning rate has stopped rising."""

    def __init__(self, names: dict[Tensor, str], device: torch.device, warn: Warn) -> None:
        self._names, self._device, self._warn = names, device, warn
        self._attempts_left = _MOVEMENT_ATTEMPTS
        self._rates: dict[int, float] = {}
        self._earlier_rates: dict[int, float] = {}  # One step may call `before_update` many times.
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []
        self._pending: tuple[list[Tensor], Readout] | None = None
        self._rate = 0.0

    @torch.no_grad()
    def before_update(self, optimizer: Optimizer) -> None:
        if not self._attempts_left or self._pending:
            return
        rates = [group.get("lr") for group in optimizer.param_groups]
        rate = max((rate for rate in rates if isinstance(rate, int | float)), default=0.0)
        previous, self._rates[id(optimizer)] = self._earlier_rates.get(id(optimizer)), rate
        if previous is None or rate > previous:
            return
        self._rate = rate
        for parameter in parameters_of([optimizer]):
            gradient = gradient_of(parameter)
            if gradient is not None and not gradient.is_sparse and local_values(parameter).numel():
                self._before.append((parameter, _sample(parameter).clone(), _sample(gradient) != 0))

    @torch.no_grad()
    def step_ends(self, updated: bool) -> None:
        self.fit_ends()
        self._earlier_rates = dict(self._rates)
        before, self._before = self._before, []
        if before and updated and self._attempts_left:
            counts = [
                torch.stack([pushed, pushed & (_sample(parameter) != old)]).sum(1).to(self._device)
                for parameter, old, pushed in before
            ]
            self._pending = [parameter for parameter, _, _ in before], Readout(torch.stack(counts))

    def fit_ends(self) -> None:
        if self._pending is None:
            return
        (parameters, counts), self._pending = self._pending, None
        judged = {
            parameter: moved / pushed
            for parameter, (pushed, moved) in zip(parameters, counts.read(), strict=True)
            if pushed >= min(_LEAST_SAMPLE, local_values(parameter).numel())
        }
        self._attempts_left = 0 if judged else self._attempts_left - 1
        # Weights very near zero move at any rate, so a stuck tensor is not one in which nothing moves.
        stuck = {p for p, share in judged.items() if share < (0.1 if p.element_size() <= 2 else 0.01)}
        # Norm scales near 1 stand still in every bf16 run; they alone are no cause for alarm.
        if any(p.ndim > 1 for p in stuck) or 2 * sum(p.numel() for p in stuck) > sum(
            p.numel() for p in judged
        ):
            names = [name for parameter, name in self._names.items() if parameter in stuck]
            narrow = next((p.dtype for p in stuck if p.element_size() <= 2), None)
            advice = (
                f"Updates this small are rounded away in {narrow}: keep fp32 weights under mixed precision, "
                "or raise the rate."
                if narrow and self._rate
                else "Check the learning rate of their group, and its schedule."
            )
            self._warn(
                "not_moving",
                f"Parameters get gradients but hardly move at a learning rate of {self._rate:g}: "
                f"{listing(names)}. {advice}",
            )


def _sample(tensor: Tensor) -> Tensor:
    flat = local_values(tensor).reshape(-1)
    # An odd stride, so as not to walk down one column.
    return flat[:: (len(flat) // _SAMPLE_SIZE) | 1]
