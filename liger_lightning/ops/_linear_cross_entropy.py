"""A linear layer and its cross-entropy, without full logits."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import Backend, use_triton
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


@torch._disable_dynamo  # The number of chunks depends on the data. This form imports Dynamo only when called.
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_accuracy: bool = False,
    backend: Backend = "auto",
) -> Any:
    """`cross_entropy(F.linear(hidden, weight, bias), target)` without the full logits.

    Rows whose target is ignored cost no matrix product. The keywords are `cross_entropy`'s, with
    `class_weight` for its `weight`.
    """
    criterion = Criterion(
        class_weight, ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap
    )
    loss, _, prediction = score(hidden, weight, bias, target, criterion, backend, return_accuracy)
    return loss if prediction is None else (loss, criterion.accuracy(prediction, target))
