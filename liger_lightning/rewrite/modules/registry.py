"""Find the fastest way in which one traced mixer gives the same results on real tokens alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from ..._compat.transformers import ATTENTION_REGISTRY
from ..core.calls import first_of, parameter_names
from ..core.layer_context import LayerContext
from ..core.private_globals import globals_used
from ..probing.compare import first_alike, runs_alike
from ..probing.fingerprint import verdict
from ..probing.probe import Declined, any_failure_declines, sample
from ..probing.stand_in import own_weights
from ..probing.thresholds import threshold_in
from ..probing.trace import TracedCall
from .attention import fused as attention
from .delta_rule import form as delta_rule
from .mixer import (
    AttentionInterface,
    DeltaRuleMixer,
    FusedAttention,
    FusedConvolution,
    Mixer,
    MixerStrategy,
    OnOneRow,
    PaddedView,
)

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "cu_seqlens", "seq_idx")


@dataclass(frozen=True)
class MixerProbe:
    context: LayerContext
    call: TracedCall
    real: nn.Module  # The module that the traced one stands for.
    mixer: Mixer
    crosses: bool  # False for a module that only reads its tokens' positions.

    def run(self, strategy: MixerStrategy, x: Tensor) -> Tensor:
        arguments, compact = self.call.arguments, self.context.layout.compact
        own = [name for name in self.mixer.own[1:] if isinstance(arguments[name], Tensor)]
        given = arguments.changed({name: compact(arguments[name]) for name in own})
        return first_of(strategy.run(self.mixer, self.context, self.call.module, given.with_x(x)))

    def accepts(self, strategy: MixerStrategy) -> bool:
        return runs_alike(self.context, self.call, partial(self.run, strategy))


def _our_attention(probe: MixerProbe) -> MixerStrategy | None:
    call, windows = probe.call, list(probe.context.windows or ())
    if call.counts_positions or call.shares_state:
        return None
    patterns = attention.patterns(call.module, probe.real, call.arguments, windows)
    return first_alike(probe.context, call, map(FusedAttention, patterns), probe.run)


def _our_delta_rule(probe: MixerProbe) -> MixerStrategy | None:
    if probe.context.stats.options.delta_rule and delta_rule.is_candidate(probe.real):
        with suppress(Declined):
            strategy = DeltaRuleMixer(verdict(delta_rule.recognise, probe.real))
            return (
                None
                if probe.call.shares_state
                else first_alike(probe.context, probe.call, [strategy], probe.run)
            )
    return None


def _behind_interface(probe: MixerProbe) -> MixerStrategy | None:
    call = probe.call
    if call.counts_positions or ATTENTION_REGISTRY not in globals_used(type(call.module).forward):
        return None
    strategies = [
        AttentionInterface(*x) for x in product((None, *(probe.context.windows or ())), (True, False))
    ]
    alike = list(filter(probe.accepts, strategies))
    if len(alike) < 2:
        return alike[0] if alike else None
    # Only large scores show whether a soft cap is applied.
    x, compact = sample(*call.x.shape, scale=50).detach(), probe.context.layout.compact
    with any_failure_declines(), torch.no_grad():
        theirs = compact(call.again(x))
        best = min(alike, key=lambda strategy: float((probe.run(strategy, compact(x)) - theirs).norm()))
        call.again(call.x)  # What it shares with later layers must be the traced input's again.
    return best


def _our_convolution(probe: MixerProbe) -> MixerStrategy | None:
    call = probe.call
    names = [name for name in globals_used(type(call.module).forward) if name.startswith("causal_conv")]
    # Weights of its own would be a recurrence's, which a probe may see only faintly.
    if call.counts_positions or call.shares_state or own_weights(call.module):
        return None
    return first_alike(probe.context, call, map(FusedConvolution, names), probe.run)


def _on_one_row(probe: MixerProbe) -> MixerStrategy | None:
    names = tuple(name for name in _BOUNDARIES if name in parameter_names(probe.call.module))
    if probe.crosses and (probe.call.counts_positions or not names):
        return None
    strategy = OnOneRow(names if probe.crosses else ())
    return strategy if probe.accepts(strategy) else None


def _with_linears_unpadded(probe: MixerProbe) -> MixerStrategy | None:
    children = probe.call.children.items()
    strategy = PaddedView(tuple(name for name, calls in children if all(x.is_on_tokens for x in calls)))
    return strategy if probe.accepts(strategy) else None


# Fastest first. Each gives its way only once the probe has accepted it.
WAYS: tuple[Callable[[MixerProbe], MixerStrategy | None], ...] = (
    _our_attention,
    _our_delta_rule,
    _behind_interface,
    _our_convolution,
    _on_one_row,
    _with_linears_unpadded,
)


def fastest_strategy(probe: MixerProbe) -> MixerStrategy:
    if threshold_in(probe.call.module.modules(), lambda: [probe.call.again(probe.call.x)]):
        return _with_linears_unpadded(probe) or PaddedView()
    return next((strategy for propose in WAYS if (strategy := propose(probe))), PaddedView())
