"""This module tests whether a traced call's result comes out the same from real tokens alone."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core.declined import Declined
from ..core.layer_context import LayerContext
from . import limits
from .probe import agrees, any_failure_declines, is_close, observe, sample
from .trace import TracedCall

_T = TypeVar("_T")
TOLERANCE = 1e-4


def runs_alike(
    context: LayerContext, call: TracedCall, run: Callable[[Tensor], Any], x: Tensor | None = None
) -> bool:
    """Returns whether `run` gives the traced output. This quick test compares no gradients."""
    compact = context.layout.compact
    with suppress(Declined), any_failure_declines(), torch.no_grad():
        return is_close(compact(run(compact(call.x if x is None else x))), compact(call.y), TOLERANCE)
    return False


def first_alike(
    context: LayerContext, call: TracedCall, candidates: Iterable[_T], run: Callable[[_T, Tensor], Any]
) -> _T | None:
    """Returns the first candidate for which `run(candidate, x)` is what the module returns, for any x."""
    compact = context.layout.compact
    # The large input shows clamps and caps. Its softmax is too sharp for gradients to be compared.
    x, large = sample(*call.x.shape), sample(*call.x.shape, scale=50)
    for candidate in candidates:
        if not runs_alike(context, call, partial(run, candidate)):
            continue
        with suppress(Declined):
            seen = observe(lambda: compact(call.again(x)), [x])
            seen_large = observe(lambda: compact(call.again(large)))
            if agrees(seen, partial(lambda c: run(c, compact(x)), candidate), [x], TOLERANCE) and agrees(
                seen_large, partial(lambda c: run(c, compact(large)), candidate), (), 2e-3
            ):
                return None if limits.unshown(call.module, lambda: [call.again(x)]) else candidate
    return None
