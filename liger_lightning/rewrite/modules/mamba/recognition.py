"""This module recognises a Mamba-2 mixer."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from ...._compat.modules import buffers_of, children_of
from ....ops._activation import KINDS
from ....ops._gated_norm import GATES, SILU_FIRST
from ....ops._mamba_mixer import MambaMixer
from ....ops._mamba_scan import MambaHeads, ScanSettings
from ...core.declined import Declined
from ...probing import limits, stand_in
from ...probing.probe import agrees, observe, observe_module, sample
from ...probing.trace import SHAPE, probe_mask
from ..recurrent.form import CONVOLUTION, NORM
from ..recurrent.probes import gated_norms, has_a_convolution, mixer_stand_in, probed_or_tried
from .form import INPUT, OUTPUT, VECTORS, MambaForm

# Names only propose a reading of the module. Its behaviour decides.
_SIZES, _LIMITS = ("num_heads", "head_dim", "n_groups", "ssm_state_size"), "time_step_limit"
_NO_LIMITS = (0.0, math.inf)


def heads_of(module: nn.Module) -> MambaHeads | None:
    """Returns the module's head sizes, or None unless it has the parts of a Mamba-2 mixer."""
    sizes: Any = [vars(module).get(name) for name in _SIZES]
    is_sized = all(type(size) is int and size > 0 for size in sizes) and sizes[0] % sizes[2] == 0
    return MambaHeads(*sizes) if is_sized and set(VECTORS) <= set(stand_in.own_weights(module)) else None


def is_candidate(module: nn.Module) -> bool:
    return heads_of(module) is not None


def recognise(module: nn.Module) -> MambaForm:
    heads, linears = heads_of(module), stand_in.linear_children(module)
    if heads is None or linears.keys() != {INPUT, OUTPUT} or not has_a_convolution(module):
        raise Declined("its projections or its convolution are not laid out in a way that we know")
    width, outputs = linears[INPUT]
    shaped = [name for name, x in buffers_of(module).items() if x is not None and x.shape[-1:] == (outputs,)]
    multipliers = next(iter(shaped), None)
    stand_in.require_only(module, {*linears, *VECTORS, CONVOLUTION, NORM, *shaped[:1]})
    twin = mixer_stand_in(module, sum(heads.widths), heads.widths[0], dict.fromkeys(VECTORS, heads.heads))
    if multipliers is not None:  # The real ones may be ones for now.
        buffers_of(twin)[multipliers] = (
            torch.rand(getattr(twin, multipliers).shape, dtype=torch.float32) + 0.5
        )
    limits.shrink([twin])  # Its own code would fill a whole chunk with padding.
    return probed_or_tried(module, twin, width, partial(_probe, twin, heads, multipliers, width))


def _gates(twin: nn.Module, heads: MambaHeads) -> Iterator[tuple[int, str, float | None]]:
    """Yields the groups, the gate and the eps that the stand-in's gated norm may have."""
    norm = children_of(twin).get(NORM)
    if norm is None or not stand_in.own_weights(norm):
        yield heads.heads, "silu", None
        return
    for groups in dict.fromkeys((heads.groups, 1)):
        for gate, eps in gated_norms(norm, groups, heads.widths[0] // groups, (SILU_FIRST, *GATES)):
            yield groups, gate, eps


def _probe(twin: Any, heads: MambaHeads, multipliers: str | None, width: int) -> MambaForm:
    mask, weights, gates = probe_mask(False), list(twin.parameters()), list(_gates(twin, heads))
    # Large values show a clamp.
    trials = [sample(*SHAPE, width, scale=scale) for scale in (1.0, 30.0)]
    seen = [observe_module(twin, [x], [x, *weights], attention_mask=mask) for x in trials] if gates else []
    scales = dict.fromkeys([1.0, *(x for x in vars(twin).values() if type(x) is float and x)])
    given: Any = vars(twin).get(_LIMITS) or _NO_LIMITS
    bounds = dict.fromkeys([(float(given[0]), float(given[1])), _NO_LIMITS])
    for activation, (groups, gate, eps), pair, scale in product(KINDS, gates, bounds, scales):
        mixer = MambaMixer(ScanSettings(heads, pair), activation, groups)
        form = MambaForm(mixer, gate, eps, scale, multipliers)
        ours = partial(form, twin, "torch", attention_mask=mask)
        if all(
            agrees(theirs, partial(ours, x), [x, *weights], tolerance)
            for theirs, x, tolerance in zip(seen, trials, (1e-4, 2e-3), strict=True)
        ) and _has_the_same_limits(form, twin, width):
            if name := limits.unshown(twin, lambda: [twin(trials[0][:1, :4])]):
                raise Declined(f"{name} may be a limit that a probe cannot show")
            return form
    raise Declined("it is not a Mamba-2 mixer that we know")


def _has_the_same_limits(form: MambaForm, twin: Any, width: int) -> bool:
    """Returns whether they agree on steps far below and above the usual ones, which only limits change."""
    x, bias = sample(1, 5, width), twin.dt_bias
    usual = bias.data
    try:
        for shift in (-14.0, 1e4):
            bias.data = usual + shift
            # A step that is held at a limit has no gradient.
            theirs = observe(partial(twin, x), [bias])[1]
            ours = observe(partial(form, twin, "torch", x), [bias])[1]
            if theirs.any() != ours.any():
                return False
    finally:
        bias.data = usual
    return True
