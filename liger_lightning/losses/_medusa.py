"""This module holds the loss of extra heads that predict further tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.tensors import not_compiled
from ..ops._backend import Backend
from ..ops._criterion import Criterion
from ..ops._head import Head, checked_head
from ..ops._scores import score
from ._outcome import Outcome, require_positive


@not_compiled
def medusa(
    hiddens: Sequence[Tensor],
    weights: Sequence[Tensor | Head],
    target: Tensor,
    *,
    decay: float = 0.8,
    backend: Backend = "auto",
) -> Outcome:
    """Head k, from 1, predicts the token k places after the next one, and counts `decay**k` times.

    `target` holds each position's next token, or -100, for right-padded rows of one example each. The sum is
    divided by the number of targets. One head's chunk of logits exists at a time.
    """
    require_positive(decay=decay)
    if len(hiddens) != len(weights) or not len(weights):
        raise ValueError(f"There are {len(hiddens)} hidden states for {len(weights)} heads. Give one each.")
    losses, terms = [], []
    for k, (hidden, weight) in enumerate(zip(hiddens, weights, strict=True), 1):
        head, _ = checked_head(hidden, weight)
        if head.weight is None:
            raise ValueError(f"Head {k} has no weight. Give each its own.")
        ahead = F.pad(target, (0, k), value=-100)[..., k:]
        criterion = Criterion(reduction="sum", logit_scale=head.logit_scale, softcap=head.softcap)
        total, _, prediction = score(hidden, head.weight, head.bias, ahead, criterion, backend, True)
        assert prediction is not None
        count, right = (ahead != -100).sum(), (ahead == prediction).sum()
        losses.append(decay**k * total)
        terms += [
            (f"head_{k}_loss", total, count),
            (f"head_{k}_accuracy", right, count),
        ]
    outcome = Outcome(torch.stack(losses).sum() / (target != -100).sum().clamp_min(1))
    for term in terms:
        outcome = outcome._with_sum(*term)
    return outcome
