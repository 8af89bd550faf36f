"""This module recognises a gated delta rule mixer."""

from functools import partial
from itertools import product
from typing import Any

from torch import nn

from ...._compat.modules import children_of
from ....ops._activation import KINDS
from ....ops._delta_mixer import DeltaMixer
from ....ops._delta_rule import DeltaHeads
from ....ops._gated_norm import GATES
from ...core.declined import Declined
from ...probing import limits, stand_in
from ...probing.probe import agrees, observe_module, sample
from ...probing.trace import SHAPE, probe_mask
from ..recurrent.form import CONVOLUTION, NORM
from ..recurrent.probes import gated_norms, has_a_convolution, mixer_stand_in, probed_or_tried
from .form import DECAY, DeltaRuleForm

# Names only propose a reading of the module. Its behaviour decides.
_INPUTS = (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba"))
_OUTPUT = "out_proj"
_SIZES = ("num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim")


def heads_of(module: nn.Module) -> DeltaHeads | None:
    """Returns the module's head sizes, or None unless it has the parts of a gated delta rule mixer."""
    sizes: Any = [vars(module).get(name) for name in _SIZES]
    is_sized = all(type(size) is int and size > 0 for size in sizes) and sizes[2] % sizes[0] == 0
    return DeltaHeads(*sizes) if is_sized and set(DECAY) <= set(stand_in.own_weights(module)) else None


def is_candidate(module: nn.Module) -> bool:
    return heads_of(module) is not None


def recognise(module: nn.Module) -> DeltaRuleForm:
    heads, linears, children = heads_of(module), stand_in.linear_children(module), children_of(module)
    inputs = next((names for names in _INPUTS if {*names, _OUTPUT} == linears.keys()), None)
    if heads is None or inputs is None or not has_a_convolution(module) or children.get(NORM) is None:
        raise Declined("its projections, convolution or norm are not laid out in a way that we know")
    stand_in.require_only(module, {*linears, *DECAY, CONVOLUTION, NORM})
    vectors, width = dict.fromkeys(DECAY, heads.value_heads), linears[_OUTPUT][1]
    twin = mixer_stand_in(module, sum(heads.widths), heads.value_size, vectors)
    return probed_or_tried(module, twin, width, partial(_probe, twin, heads, inputs, width))


def _probe(twin: Any, heads: DeltaHeads, inputs: tuple[str, ...], width: int) -> DeltaRuleForm:
    norms = list(gated_norms(twin.norm, 1, heads.value_size, GATES))
    mask, weights = probe_mask(False), list(twin.parameters())
    # Small values show the eps of q's and k's norms, and large ones show a clamp.
    trials = [sample(*SHAPE, width, scale=scale) for scale in (1.0, 1e-3, 30.0)]
    seen = [observe_module(twin, [x], [x, *weights], attention_mask=mask) for x in trials] if norms else []
    for (gate, eps), activation in product(norms, KINDS):
        fused = DeltaRuleForm(inputs, _OUTPUT, DeltaMixer(heads, activation, len(inputs) == 2), gate, eps)
        ours = partial(fused, twin, "torch", attention_mask=mask)
        if all(
            agrees(theirs, partial(ours, x), [x, *weights], tolerance)
            for theirs, x, tolerance in zip(seen, trials, (1e-4, 1e-4, 2e-3), strict=True)
        ):
            if name := limits.unshown(twin, lambda: [twin(trials[0], attention_mask=mask)]):
                raise Declined(f"{name} may be a limit that a probe cannot show")
            return fused
    raise Declined("it is not a gated delta rule that we know")
