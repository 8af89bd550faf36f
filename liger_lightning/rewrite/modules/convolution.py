"""Our short convolution behind the function that a mixer's own code calls for it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ...ops._convolution import convolve
from ...ops._delta_mixer import DeltaSegments
from ..core.layer_context import LayerContext
from ..core.patch import is_plain

# The rows of the mixer's call that is running, its back end, and the convolutions that have served it.
serving: ContextVar[tuple[DeltaSegments, str, list[None]]] = ContextVar("convolution")


def rows_of(context: LayerContext) -> DeltaSegments:
    layout, segments = context.layout, context.layout.segments
    if segments.columns is None or layout.index is None:
        return DeltaSegments(segments.cu_seqlens)
    return DeltaSegments.with_holes(segments.cu_seqlens, layout.index, layout.shape[0] * layout.shape[1])


def _convolve(*args: Any, activation: str | None = None, **idle: Any) -> Tensor:
    """Takes a `Conv1d`, x and no cache; or x, a weight and a bias. x is (batch, channels, length)."""
    if isinstance(args[0], nn.Conv1d) and args[2] is None:
        x, weight, bias = args[1], args[0].weight, args[0].bias
    else:
        x, weight, bias = args[0], args[1][:, None], args[2]
    rows, backend, served = serving.get()
    served.append(None)
    kind, backend = {None: None, "silu": "silu"}[activation], backend if is_plain(weight) else "torch"
    y = convolve(rows.spread(x.mT.flatten(0, 1)), weight, bias, rows.cu_seqlens, kind, backend)
    return rows.gathered(y).unflatten(0, (len(x), -1)).mT


def replacement(space: dict[str, Any]) -> Callable[..., Tensor]:
    return _convolve
