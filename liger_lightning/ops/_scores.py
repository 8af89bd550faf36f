"""Score the rows of a linear layer against their targets, without full logits."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ._backend import use_triton
from ._chunked_head import Job, check_linear, run_in_chunks, score_by_definition
from ._criterion import Criterion, count_targets
from ._rows import ScoredRows


class Scores(NamedTuple):
    """The reduced loss and, with no gradient, each row's loss and argmax (0 and -1 where ignored)."""

    loss: Tensor
    row_loss: Tensor
    prediction: Tensor | None


def _score_chunk(
    criterion: Criterion,
    triton: bool,
    predictions: Tensor | None,
    logits: Tensor,
    part: slice,
    loss: Tensor,
    upstream: Tensor | None,
    targets: Tensor,
) -> None:
    target, prediction = targets[part], None if predictions is None else predictions[part]
    if triton:
        stats, grad = loss.new_empty((len(loss), 3)), None if upstream is None else logits
        criterion.run_kernel(logits, target, stats, loss, prediction, upstream, grad)
        return
    if prediction is not None:
        best = criterion.shaped(logits).argmax(-1)
        prediction.copy_(best.masked_fill_(target == criterion.ignore_index, -1))
    score_by_definition(partial(criterion.definition, target=target), logits, loss, upstream)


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
) -> Scores:
    """A caller that has checked the targets gives their `count`, which spares a wait for the device."""
    check_linear(hidden, weight, bias)
    criterion.check_shapes(hidden.shape[:-1], len(weight), target)
    triton, reduced = use_triton(backend, hidden), criterion.reduction != "none"
    if count is None:
        count = count_targets(target, len(weight), criterion.ignore_index)
    rows = ScoredRows(target, criterion.ignore_index, count)
    flat = rows.take(target).contiguous()
    prediction = torch.empty_like(flat) if predict else None
    job = Job(partial(_score_chunk, criterion, triton, prediction), triton, reduced, keeps_chunk=keeps_chunk)
    share = criterion.share(flat, torch.promote_types(hidden.dtype, torch.float32))
    loss, row_loss = run_in_chunks(job, share, rows.take(hidden), weight, bias, flat)
    return Scores(
        loss if reduced else rows.spread(loss),
        rows.spread(row_loss),
        None if prediction is None else rows.spread(prediction, -1),
    )
