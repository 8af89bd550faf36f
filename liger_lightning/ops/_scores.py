"""This module scores the rows of a linear layer against their targets, without full logits."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import is_transformed
from ._backend import (
    first_supported,
)
from ._chunked_head import Job, check_linear, linear, run_in_chunks
from ._criterion import Criterion, count_targets
from ._cross_entropy import BACKENDS, TorchCrossEntropy
from ._rows import ScoredRows


class Scores(NamedTuple):
    """Holds the reduced loss and, with no gradient, each row's loss and argmax (0 and -1 where ignored)."""

    loss: Tensor
    row_loss: Tensor
    prediction: Tensor | None


def _score_chunk(
    implementation: TorchCrossEntropy,
    criterion: Criterion,
    predictions: Tensor | None,
    logits: Tensor,
    part: slice,
    loss: Tensor,
    upstream: Tensor | None,
    targets: Tensor,
) -> None:
    prediction = None if predictions is None else predictions[part]
    implementation.score_chunk(criterion, logits, targets[part], loss, prediction, upstream)


def _score_whole(logits: Tensor, target: Tensor, criterion: Criterion) -> Scores:
    """Scores every row of full logits. No shape depends on the targets, so torch.func can map over them."""
    rows = criterion.definition(logits.reshape(-1, logits.shape[-1]), target.flatten()).view(target.shape)
    loss = rows if criterion.reduction == "none" else rows.sum() * criterion.share(target, rows.dtype)
    return Scores(loss, rows.detach(), criterion.predictions(logits, target))


def score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    criterion: Criterion,
    backend: str,
    predict: bool,
    count: int | None = None,
    keeps_chunk: bool = False,
    accumulates: bool = False,
) -> Scores:
    """A caller that has checked the targets gives their `count`, which spares a wait for the device."""
    check_linear(hidden, weight, bias)
    criterion.check_shapes(hidden.shape[:-1], len(weight), target)
    if is_transformed():
        return _score_whole(linear(hidden, weight, bias), target, criterion)
    implementation, reduced = first_supported(BACKENDS, hidden, backend), criterion.reduction != "none"
    if count is None:
        count = count_targets(target, len(weight), criterion.ignore_index)
    rows = ScoredRows(target, criterion.ignore_index, count)
    flat = rows.take(target).contiguous()
    prediction = torch.empty_like(flat) if predict else None
    score_chunk = partial(_score_chunk, implementation, criterion, prediction)
    job = Job(
        score_chunk,
        criterion.definition,
        implementation.is_fused,
        reduced,
        keeps_chunk=keeps_chunk,
        accumulates=accumulates,
    )
    share = criterion.share(flat, torch.promote_types(hidden.dtype, torch.float32))
    loss, row_loss = run_in_chunks(job, share, rows.take(hidden), weight, bias, flat)
    return Scores(
        loss if reduced else rows.spread(loss),
        rows.spread(row_loss),
        None if prediction is None else rows.spread(prediction, -1),
    )
