"""A mixer in which only a short convolution crosses tokens runs its own code, with our convolution."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...ops._cached_recurrences import cached_convolution
from ...ops._convolution import convolve
from ...ops._delta_mixer import DeltaSegments
from ...ops._forks import Forks
from ..core.calls import Arguments, Result
from ..core.layer_context import LayerContext, mask_names
from ..core.layout import Layout
from ..core.patch import is_plain
from ..core.private_globals import globals_used
from ..probing.stand_in import own_weights
from .mixer import MixerProbe, MixerSignature, MixerStrategy, compacted
from .own_code import run_own_code


@dataclass
class _MixerCall:
    """It holds what our convolution needs during one call of a mixer."""

    segments: DeltaSegments
    backend: str
    was_served: bool = False


_running: ContextVar[_MixerCall] = ContextVar("convolution")


def segments_of(layout: Layout) -> DeltaSegments:
    """Returns the segments for a convolution, which sees padding between tokens as zeros."""
    segments = layout.segments
    if (tree := segments.tree) is not None:
        forks = Forks(tree.tables.nodes, tree.parents, segments.lengths)
        return DeltaSegments(segments.cu_seqlens, forks=forks)
    if segments.columns is None or layout.index is None:
        return DeltaSegments(segments.cu_seqlens, cache=segments.cache)
    return DeltaSegments.with_holes(segments.cu_seqlens, layout.index, layout.shape[0] * layout.shape[1])


def _convolve(*args: Any, activation: str | None = None, **idle: object) -> Tensor:
    """Takes a `Conv1d`, x and no cache; or x, a weight and a bias. x is (batch, channels, length)."""
    if isinstance(args[0], nn.Conv1d) and args[2] is None:
        x, weight, bias = args[1], args[0].weight, args[0].bias
    else:
        x, weight, bias = args[0], args[1][:, None], args[2]
    call = _running.get()
    call.was_served, segments = True, call.segments
    kind, backend = {None: None, "silu": "silu"}[activation], call.backend if is_plain(weight) else "torch"
    cache, forks = segments.cache, segments.forks
    run = partial(convolve, forks=forks) if cache is None else partial(cached_convolution, cache)
    y = run(segments.spread(x.mT.flatten(0, 1)), weight, bias, segments.cu_seqlens, kind, backend)
    return segments.gathered(y).unflatten(0, (len(x), -1)).mT


def _replacement(space: Mapping[str, object]) -> Callable[..., Tensor]:
    return _convolve


@dataclass(frozen=True)
class FusedConvolution(MixerStrategy):
    """The module runs its own code with our convolution.

    `function` names the global that the module calls for its convolution.
    """

    function: str
    takes_boundaries = takes_trees = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        call = probe.call
        names = [name for name in globals_used(type(call.module).forward) if name.startswith("causal_conv")]
        # Weights of its own would be a recurrence's, which a probe may see only faintly.
        if call.counts_positions or call.shares_state or own_weights(call.module):
            return None
        return probe.first(map(cls, names))

    def can_decode(self, module: nn.Module, signature: MixerSignature) -> bool:
        return True

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        without_masks = dict.fromkeys(mask_names(arguments))
        arguments = compacted(arguments, signature.passed, context).changed(without_masks)
        call = _MixerCall(segments_of(context.layout), context.backend)
        token = _running.set(call)
        try:
            result = run_own_code(module, arguments, ((self.function, _replacement),))
        finally:
            _running.reset(token)
        if not call.was_served:
            raise RuntimeError(
                f"{type(module).__name__} did not call its convolution. Use unpad=False and block=False."
            )
        return result
