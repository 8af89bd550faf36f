"""Recognise a gated delta rule mixer, and run it in the block or between its own projections."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor, nn

from ...._compat.modules import children_of, parameters_of
from ...._compat.optional_kernels import in_pytorch
from ...._compat.wrappers import unwrapped
from ....block.delta_rule import DeltaRule
from ....block.gate import OutputGate
from ....ops._activation import KINDS
from ....ops._delta_mixer import DeltaMixer, DeltaSegments
from ....ops._delta_rule import DeltaHeads
from ....ops._gated_norm import GATES, gated_norm
from ...core.calls import Arguments
from ...core.hooks import can_bypass
from ...core.layer_context import LayerContext
from ...core.patch import is_plain, original, parameter
from ...probing import limits, stand_in
from ...probing.code import class_of, code_of
from ...probing.fingerprint import fingerprint
from ...probing.probe import Declined, agrees, in_both_modes, observe, sample
from ...probing.trace import SHAPE, probe_mask
from ..convolution import rows_of
from ..norm import epsilons
from .depthwise import QuickDepthwise

# Names only propose a reading of the module. Its behaviour decides.
_INPUTS = (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), ("in_proj_qkvz", "in_proj_ba"))
_OUTPUT, _CONVOLUTION, _NORM, _DECAY = "out_proj", "conv1d", "norm", ("A_log", "dt_bias")
_SIZES = ("num_k_heads", "head_k_dim", "num_v_heads", "head_v_dim")
# A model passes these to all its layers. Any other argument, such as a cache, is for the module's own code.
_IDLE = {"position_ids", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch", "return_dict"}
_IDLE |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}


def _weights(module: nn.Module) -> list[Any]:
    convolution = unwrapped(children_of(module)[_CONVOLUTION])
    return [convolution.weight, convolution.bias, *(getattr(module, name) for name in _DECAY)]


def _are_at_hand(weights: list[Any]) -> bool:
    """Offloaded weights are on `meta` until the module's own code fetches them."""
    return all(x is None or (is_plain(x) and not x.is_meta) for x in weights)


@dataclass(frozen=True)
class FusedDeltaRule:
    inputs: tuple[str, ...]
    output: str
    mixer: DeltaMixer
    gate: str
    eps: float

    def __call__(self, module: nn.Module, backend: str, /, *args: Any, **kwargs: Any) -> Any:
        """On a padded batch, a row for each example."""
        given = Arguments.of(module, args, kwargs)
        x, mask = given.pop(given.first, None), given.pop("attention_mask", None)
        if not (
            all(value is None or name in _IDLE for name, value in given.items())
            and is_plain(x)
            and x.ndim == 3
            and x.numel()
            and (mask is None or (is_plain(mask) and mask.shape == x.shape[:2]))
            and self.can_run(module)
        ):
            return NotImplemented
        x = x if mask is None else (x * mask[..., None]).to(x.dtype)
        cu_seqlens = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        return self._run(module, x, DeltaSegments(cu_seqlens), backend)

    def can_run(self, module: nn.Module) -> bool:
        return _are_at_hand(_weights(module))

    def run(self, module: nn.Module, x: Tensor, context: LayerContext) -> Tensor:
        rows, is_ours = rows_of(context), self.can_run(module)
        context.stats.note("delta_rule", module, int(is_ours))
        if is_ours:
            return self._run(module, x, rows, context.backend)
        context.stats.slow(
            "delta rule mixers whose weights are offloaded or sharded apart run their own code.", False
        )
        spread, bounds = rows.spread(x.flatten(0, 1)), pairwise(rows.cu_seqlens.tolist())
        examples = [original(module, spread[None, start:end])[0] for start, end in bounds if end > start]
        return rows.gathered(torch.cat(examples)).unflatten(0, x.shape[:2])

    def _run(self, module: nn.Module, x: Tensor, rows: DeltaSegments, backend: str) -> Tensor:
        children = children_of(module)
        inputs, gate = self.mixer.split([children[name](x).flatten(0, 1) for name in self.inputs])
        mixed, norm = self.mixer.mix(rows, backend, *inputs, *_weights(module)), children[_NORM]
        if can_bypass(norm) and unwrapped(norm) is norm and is_plain(scales := parameter(norm, "weight")):
            y = gated_norm(mixed, gate, scales, self.eps, self.gate, backend)
        else:
            y = norm(mixed.flatten(0, 1), gate.flatten(0, 1))
        return children[self.output](y.reshape(*x.shape[:2], -1))

    def core(self, module: nn.Module, context: LayerContext | None) -> DeltaRule | None:
        children, weights = children_of(module), _weights(module)
        scales = parameter(children[_NORM], "weight")
        is_wrapped = any(unwrapped(children[name]) is not children[name] for name in (_CONVOLUTION, _NORM))
        if is_wrapped or not all(x is None or is_plain(x) for x in (*weights, scales)):
            return None
        rows = None if context is None else rows_of(context)
        return DeltaRule(self.mixer, weights, OutputGate(self.gate, scales, self.eps), rows)


def heads_of(module: nn.Module) -> DeltaHeads | None:
    """None unless the module has the parts of a gated delta rule mixer."""
    sizes: Any = [vars(module).get(name) for name in _SIZES]
    is_sized = all(type(size) is int and size > 0 for size in sizes) and sizes[2] % sizes[0] == 0
    return DeltaHeads(*sizes) if is_sized and set(_DECAY) <= set(stand_in.own_weights(module)) else None


def is_candidate(module: nn.Module) -> bool:
    return heads_of(module) is not None


def as_defined(model: nn.Module) -> AbstractContextManager[None]:
    """The model's mixers run transformers' PyTorch code, even where flash-linear-attention is installed.

    Its kernels take no stand-in on a CPU, spend minutes tuning, and refuse their backward pass on some cards.
    """
    kinds = {class_of(module) for module in model.modules() if is_candidate(module)}
    return in_pytorch([value for kind in kinds for *_, value in code_of(kind).bindings])


@contextmanager
def in_a_probe(model: nn.Module) -> Iterator[None]:
    with as_defined(model), QuickDepthwise() if any(map(is_candidate, model.modules())) else nullcontext():
        yield


def is_drowned(name: str, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
    """Whether a gradient of the decay differs by less than one fp32 rounding of the part's largest gradient.

    Where decays are near 0, the original takes it as the difference of far larger terms, and rounds it away.
    """
    largest = max(x.float().norm().item() for own, x in theirs.items() if "gradient" in own or own == name)
    gap = (ours[name].float() - theirs[name].float()).norm().item()
    return (
        any(part in name for part in (*_DECAY, _INPUTS[0][3]))
        and gap <= torch.finfo(torch.float32).eps * largest
    )


def _stand_in(module: nn.Module, heads: DeltaHeads) -> Any:
    """Its weights' shapes come from the settings, since FSDP1 may hide the real ones."""
    twin = stand_in.shell(module)
    for name, widths in stand_in.linear_children(module).items():
        children_of(twin)[name] = stand_in.LowRankLinear(
            *widths, stand_in.has_bias(children_of(module)[name])
        )
    real, norm = (unwrapped(children_of(module)[name]) for name in (_CONVOLUTION, _NORM))
    stand_in.require_only(real, ("weight", "bias"))
    stand_in.require_only(norm, ("weight",))
    convolution, channels = stand_in.shell(real), sum(heads.widths)
    if (convolution.groups, convolution.out_channels) != (channels, channels):
        raise Declined("its convolution does not take each channel on its own")
    shapes = {"weight": (channels, 1, *convolution.kernel_size), "bias": (channels,)}
    parameters_of(convolution).update(
        {n: stand_in.random_weight(*shapes[n]) for n in stand_in.own_weights(real)}
    )
    children_of(twin).update(
        {_CONVOLUTION: convolution, _NORM: stand_in.with_vectors(norm, heads.value_size)}
    )
    children_of(children_of(twin)[_NORM]).update({n: stand_in.of(x) for n, x in norm.named_children()})
    others = {name: x for name, x in module.named_children() if name not in children_of(twin)}
    children_of(twin).update({name: stand_in.of(child) for name, child in others.items()})
    parameters_of(twin).update({name: stand_in.random_weight(heads.value_heads) for name in _DECAY})
    return twin


def _gated_norms(norm: nn.Module, size: int) -> Iterator[tuple[str, float]]:
    # Small values show eps, and large ones show a clamp.
    inputs = [
        (sample(3, size, scale=scale), sample(3, size, scale=max(scale, 1))) for scale in (1e-4, 1, 1e4)
    ]
    leaves = [[*pair, *norm.parameters()] for pair in inputs]
    seen = [in_both_modes(norm, partial(norm, *own[:2]), own) for own in leaves]
    for kind, eps in product(GATES, epsilons(norm)):
        if all(
            agrees(theirs, partial(gated_norm, own[0], own[1], own[2], eps, kind, "torch"), own)
            for theirs, own in zip(seen, leaves, strict=True)
        ):
            yield kind, eps


_latest: dict[Hashable, FusedDeltaRule] = {}


def recognise(module: nn.Module) -> FusedDeltaRule:
    heads, linears, children = heads_of(module), stand_in.linear_children(module), children_of(module)
    inputs = next((names for names in _INPUTS if {*names, _OUTPUT} == linears.keys()), None)
    convolution = children.get(_CONVOLUTION)
    is_usual = convolution is not None and type(unwrapped(convolution)) is nn.Conv1d
    if heads is None or inputs is None or not is_usual or children.get(_NORM) is None:
        raise Declined("its projections, convolution or norm are not laid out in a way that we know")
    stand_in.require_only(module, {*linears, *_DECAY, _CONVOLUTION, _NORM})
    twin, width, kind = _stand_in(module, heads), linears[_OUTPUT][1], fingerprint(module, indices=False)
    with in_a_probe(module):
        # Layers that differ only in their number get one whole probe, and a trial each.
        if kind not in _latest or not _passes_a_trial(_latest[kind], twin, width):
            found = _probe(twin, heads, inputs, width)
            _latest.clear()
            _latest[kind] = found
    return _latest[kind]


def _passes_a_trial(fused: FusedDeltaRule, twin: Any, width: int) -> bool:
    x = sample(1, 5, width)
    leaves = [x, *twin.parameters()]
    return agrees(observe(partial(twin, x), leaves), partial(fused, twin, "torch", x), leaves, 1e-4)


def _probe(twin: Any, heads: DeltaHeads, inputs: tuple[str, ...], width: int) -> FusedDeltaRule:
    norms = list(_gated_norms(twin.norm, heads.value_size))
    run, weights = partial(twin, attention_mask=probe_mask(False)), list(twin.parameters())
    # Small values show the eps of q's and k's norms, and large ones show a clamp.
    trials = [sample(*SHAPE, width, scale=scale) for scale in (1.0, 1e-3, 30.0)]
    seen = [in_both_modes(twin, partial(run, x), [x, *weights]) for x in trials] if norms else []
    for (gate, eps), activation in product(norms, KINDS):
        fused = FusedDeltaRule(inputs, _OUTPUT, DeltaMixer(heads, activation, len(inputs) == 2), gate, eps)
        ours = partial(fused, twin, "torch", attention_mask=probe_mask(False))
        if all(
            agrees(theirs, partial(ours, x), [x, *weights], tolerance)
            for theirs, x, tolerance in zip(seen, trials, (1e-4, 1e-4, 2e-3), strict=True)
        ):
            if name := limits.unshown(twin, lambda: [run(trials[0])]):
                raise Declined(f"{name} may be a limit that a probe cannot show")
            return fused
    raise Declined("it is not a gated delta rule that we know")
