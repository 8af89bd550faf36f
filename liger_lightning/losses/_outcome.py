"""This module holds what an objective returns, and the checks that they share."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Outcome:
    """Holds the `loss` to minimise, and `terms` to log. Each term is a mean over `counts[name]` items."""

    loss: Tensor
    terms: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, Tensor] = field(default_factory=dict)

    def _with_sum(self, name: str, total: Tensor, count: Tensor | int) -> "Outcome":
        count = count if isinstance(count, Tensor) else torch.full((), count, device=total.device)
        mean = total.detach() / count.clamp_min(1)
        return Outcome(self.loss, self.terms | {name: mean}, self.counts | {name: count})

    def _with_means(self, **terms: Tensor) -> "Outcome":
        outcome = self
        for name, values in terms.items():
            outcome = outcome._with_sum(name, values.detach().sum(), values.numel())
        return outcome


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name}={value} is out of range. Give a number above 0.")


def require_answers(logprobs: Tensor, mask: Tensor) -> None:
    if logprobs.ndim != 2 or mask.shape != logprobs.shape or not len(mask):
        raise ValueError(
            f"The log-probabilities have shape {tuple(logprobs.shape)} and the mask {tuple(mask.shape)}. "
            "Give both as (answers, length)."
        )
    if mask.dtype != torch.bool:
        raise TypeError(f"The mask is {mask.dtype}. Give booleans, such as target != -100.")
