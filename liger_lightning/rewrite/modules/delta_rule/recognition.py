"""This module recognises a gated delta rule mixer."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from ...._compat.modules import children_of, parameters_of
from ...._compat.optional_kernels import in_pytorch
from ...._compat.wrappers import unwrapped
from ....ops._activation import KINDS
from ....ops._delta_mixer import DeltaMixer
from ....ops._delta_rule import DeltaHeads
from ....ops._gated_norm import GATES, gated_norm
from ...core.declined import Declined
from ...probing import limits, stand_in
from ...probing.code import class_of, code_of
from ...probing.fingerprint import fingerprint
from ...probing.probe import agrees, observe, observe_module, sample
from ...probing.trace import SHAPE, probe_mask
from ..norm import epsilons
from .depthwise import QuickDepthwise
from .form import CONVOLUTION, DECAY, NORM, DeltaRuleForm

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


@contextmanager
def as_defined(model: nn.Module, in_a_probe: bool) -> Iterator[None]:
    """Makes its mixers run transformers' PyTorch code, even where flash-linear-attention is installed.

    Its kernels take no stand-in on a CPU, spend minutes tuning, and refuse their backward pass on some cards.
    """
    kinds = {class_of(module) for module in model.modules() if is_candidate(module)}
    functions = [value for kind in kinds for *_, value in code_of(kind).bindings]
    with in_pytorch(functions), QuickDepthwise() if kinds and in_a_probe else nullcontext():
        yield


def _stand_in(module: nn.Module, heads: DeltaHeads) -> nn.Module:
    """Returns the mixer's stand-in.

    Its weights' shapes come from the settings, since FSDP1 may hide the real ones.
    """
    twin = stand_in.shell(module)
    for name, widths in stand_in.linear_children(module).items():
        children_of(twin)[name] = stand_in.LowRankLinear(
            *widths, stand_in.has_bias(children_of(module)[name])
        )
    real, norm = (unwrapped(children_of(module)[name]) for name in (CONVOLUTION, NORM))
    stand_in.require_only(real, ("weight", "bias"))
    stand_in.require_only(norm, ("weight",))
    convolution, channels = stand_in.shell(real), sum(heads.widths)
    if (convolution.groups, convolution.out_channels) != (channels, channels):
        raise Declined("its convolution does not take each channel on its own")
    shapes = {"weight": (channels, 1, *convolution.kernel_size), "bias": (channels,)}
    parameters_of(convolution).update(
        {n: stand_in.random_weight(*shapes[n]) for n in stand_in.own_weights(real)}
    )
    children_of(twin).update({CONVOLUTION: convolution, NORM: stand_in.with_vectors(norm, heads.value_size)})
    children_of(children_of(twin)[NORM]).update({n: stand_in.of(x) for n, x in norm.named_children()})
    others = {name: x for name, x in module.named_children() if name not in children_of(twin)}
    children_of(twin).update({name: stand_in.of(child) for name, child in others.items()})
    parameters_of(twin).update({name: stand_in.random_weight(heads.value_heads) for name in DECAY})
    return twin


def _gated_norms(norm: nn.Module, size: int) -> Iterator[tuple[str, float]]:
    # Small values show eps, and large ones show a clamp.
    inputs = [
        (sample(3, size, scale=scale), sample(3, size, scale=max(scale, 1))) for scale in (1e-4, 1, 1e4)
    ]
    leaves = [[*pair, *norm.parameters()] for pair in inputs]
    seen = [observe_module(norm, own[:2], own) for own in leaves]
    for kind, eps in product(GATES, epsilons(norm)):
        if all(
            agrees(theirs, partial(gated_norm, own[0], own[1], own[2], eps, kind, "torch"), own)
            for theirs, own in zip(seen, leaves, strict=True)
        ):
            yield kind, eps


_latest: dict[Hashable, DeltaRuleForm] = {}


def recognise(module: nn.Module) -> DeltaRuleForm:
    heads, linears, children = heads_of(module), stand_in.linear_children(module), children_of(module)
    inputs = next((names for names in _INPUTS if {*names, _OUTPUT} == linears.keys()), None)
    convolution = children.get(CONVOLUTION)
    is_usual = convolution is not None and type(unwrapped(convolution)) is nn.Conv1d
    if heads is None or inputs is None or not is_usual or children.get(NORM) is None:
        raise Declined("its projections, convolution or norm are not laid out in a way that we know")
    stand_in.require_only(module, {*linears, *DECAY, CONVOLUTION, NORM})
    twin, width, kind = _stand_in(module, heads), linears[_OUTPUT][1], fingerprint(module, indices=False)
    with as_defined(module, in_a_probe=True):
        # Layers that differ only in their number get one whole probe, and a trial each.
        if kind not in _latest or not _passes_a_trial(_latest[kind], twin, width):
            found = _probe(twin, heads, inputs, width)
            _latest.clear()
            _latest[kind] = found
    return _latest[kind]


def _passes_a_trial(fused: DeltaRuleForm, twin: nn.Module, width: int) -> bool:
    x = sample(1, 5, width)
    leaves = [x, *twin.parameters()]
    return agrees(observe(partial(twin, x), leaves), partial(fused, twin, "torch", x), leaves, 1e-4)


def _probe(twin: Any, heads: DeltaHeads, inputs: tuple[str, ...], width: int) -> DeltaRuleForm:
    norms = list(_gated_norms(twin.norm, heads.value_size))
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
