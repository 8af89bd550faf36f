"""This module gives the log-probability of each target, from hidden states and a head."""

from typing import Any

from torch import Tensor

from .._compat.tensors import not_compiled
from ..ops._backend import Backend
from ..ops._criterion import Criterion, count_targets
from ..ops._cross_entropy import cross_entropy
from ..ops._divergence import diverge
from ..ops._head import Head, checked_head
from ..ops._rows import ScoredRows
from ..ops._scores import score


@not_compiled
def token_logprobs(
    hidden: Tensor,
    weight: Tensor | Head,
    target: Tensor,
    *,
    ignore_index: int = -100,
    return_entropy: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Returns each target's log-probability, in fp32 and the target's shape. It is 0 where that is ignored.

    With `return_entropy`, returns `(logprobs, entropies)`. Both take any upstream gradient.
    """
    head, classes = checked_head(hidden, weight)
    shaping: dict[str, Any] = {"logit_scale": head.logit_scale, "softcap": head.softcap}
    criterion = Criterion(ignore_index=ignore_index, reduction="none", **shaping)
    if return_entropy:
        criterion.check_shapes(hidden.shape[:-1], classes, target)
        rows = ScoredRows(target, ignore_index, count_targets(target, classes, ignore_index))
        values, _ = diverge(
            rows.take(hidden), head, None, rows.take(target), None, kind="entropy", backend=backend
        )
        return -rows.spread(values[:, 1]), rows.spread(values[:, 0])
    if head.weight is None:
        return -cross_entropy(
            hidden, target, ignore_index=ignore_index, reduction="none", backend=backend, **shaping
        )
    return -score(hidden, head.weight, head.bias, target, criterion, backend, False, keeps_chunk=True).loss
