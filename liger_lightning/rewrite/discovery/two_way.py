"""This module finds whether a layer follows a mask in which some tokens see later ones, as an image's do."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ...ops._two_way_spans import TwoWaySpans
from ..core.calls import first_of
from ..core.declined import Declined
from ..core.layer_context import LayerContext, mask_names
from ..probing.compare import TOLERANCE, runs_alike
from ..probing.probe import any_failure_declines, is_close
from ..probing.trace import SHAPE, TracedCall
from .plans import Executor, LayerPlan

_SPAN = range(4, 7)  # These columns have real tokens in each row of a probe's batch.


def takes_spans(plan: LayerPlan, context: LayerContext, call: TracedCall, executor: Executor) -> bool:
    """Returns whether our attention within two-way spans gives what the traced layer does under such a mask.

    Some attention is causal whatever its mask says.
    """
    names = mask_names(call.arguments)
    if len(names) != 1 or [mixer.strategy.is_attention for mixer in plan.mixers].count(True) != 1:
        return False
    mask = call.arguments[names[0]]
    if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (SHAPE[1], SHAPE[1])):
        return False
    mask, sees_next = mask.clone(), torch.zeros(SHAPE, dtype=torch.bool)
    for column in _SPAN[:-1]:
        mask[..., column, column + 1 : _SPAN.stop] = mask[..., column, column, None]
        sees_next[:, column] = True
    opened, compact = (
        replace(call, arguments=call.arguments.changed({names[0]: mask})),
        context.layout.compact,
    )
    context = replace(context, spans=TwoWaySpans.of(compact(sees_next).flatten().numpy(), mask.device))

    def run(x: Tensor) -> Tensor:
        return first_of(opened.arguments.with_x(x).pass_to(executor.run_layer, plan, context, call.module))

    with suppress(Declined), any_failure_declines(), torch.no_grad():
        opened.y = opened.again(call.x)
        shows = not is_close(compact(opened.y), compact(call.y), 10 * TOLERANCE)
        return shows and runs_alike(context, opened, run)
    return False
