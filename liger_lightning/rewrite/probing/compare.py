"""This module tests whether a traced call's result comes out the same from real tokens alone."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..core.calls import Arguments, first_of, map_tensors, tensors_in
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


def exchanges_alike(
    context: LayerContext, call: TracedCall, run: Callable[[Arguments], Any], names: Sequence[str] = ()
) -> bool:
    """Returns whether `run` takes and gives the same tensors beside the hidden states, with their gradients.

    Those are the keys and values in the call's mapping, and the arguments in `names`.
    """
    compact = context.layout.compact
    x, given = sample(*call.x.shape), {name: sample(*call.arguments[name].shape) for name in names}
    found = {
        key: map_tensors(lambda t: t.detach().clone().requires_grad_(), pair)
        for key, pair in call.found.items()
    }
    leaves = [x, *given.values(), *tensors_in(list(found.values()))]

    def outputs(function: Callable[[Arguments], Any], x: Tensor) -> list[Tensor]:
        arguments, held = call.arguments.changed(given).with_x(x.clone()), dict(found)
        if call.mapping is not None:
            held = arguments[call.mapping] = copy.copy(arguments[call.mapping])
            held.clear()
            held.update(found)
        y = first_of(function(arguments))
        return [compact(y), *(compact(t.transpose(1, 2)) for key in call.left for t in tensors_in(held[key]))]

    with suppress(Declined):
        seen = observe(lambda: outputs(lambda arguments: arguments.pass_to(call.module), x), leaves)
        return agrees(seen, lambda: outputs(run, compact(x)), leaves, TOLERANCE)
    return False
