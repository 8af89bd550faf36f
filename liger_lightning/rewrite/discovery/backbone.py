"""This module finds a decoder's backbone, and learns on a stand-in how its layers can run on real tokens."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.transformers import is_two_way, is_two_way_under_flash, unknown_attention
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core.batch_info import BatchInfo
from ..core.calls import Arguments, Result, first_of, parameter_names, tensors_in, with_first
from ..core.declined import Declined
from ..core.layer_context import LayerContext, mask_names
from ..core.layout import lay_out
from ..core.options import Options
from ..core.patch import install, original, require_unpatched
from ..core.report import Report
from ..core.stats import Stats
from ..modules import experts, norm
from ..modules.registry import mixers_as_defined
from ..probing import limits, stand_in
from ..probing.branches import require_no_branch
from ..probing.code import first_foreign
from ..probing.compare import TOLERANCE
from ..probing.fingerprint import down_to_linears, fingerprint
from ..probing.probe import any_failure_declines, is_close, keeping_nothing, set_mode
from ..probing.trace import SHAPE, DeterministicDropout, TracedCall, probe_mask, tracing
from .layers import LayerProbe
from .plans import BackbonePlan, Executor, LayerPlan, layers_at

# Far-off positions show any scaling that sets in with length.
_FAR = 10**6


def takes_a_batch(module: nn.Module) -> bool:
    return hasattr(type(module), "get_input_embeddings") and {
        "input_ids",
        "attention_mask",
    } <= parameter_names(module)


def path_to_layers(module: nn.Module) -> tuple[str, ...] | None:
    """Returns the path to the longest list of layers that a backbone has, or that a child of it has."""
    if not takes_a_batch(module) or any(takes_a_batch(inner) for inner in list(module.modules())[1:]):
        return None
    lists = {
        (name, *rest): found
        for name, child in module.named_children()
        for rest, found in [((), child), *(((inner,), x) for inner, x in child.named_children())]
        if type(found) is nn.ModuleList and len(found) and not (rest and type(child) is nn.ModuleList)
    }
    return max(lists, key=lambda path: len(list(lists[path].modules())), default=None)


def final_norms(backbone: nn.Module) -> list[nn.Module]:
    return [child for child in map(unwrapped, backbone.children()) if norm.is_candidate(child)]


def stand_in_for(model: nn.Module) -> tuple[nn.Module, stand_in.StandInMaker]:
    """Returns a whole model's stand-in, in which small modules stand for the experts, and its maker."""

    def special(module: nn.Module) -> nn.Module | None:
        with suppress(Declined):
            if experts.is_candidate(module) and experts.recognise(module, maker.shapes):
                return experts.TokenWise(module)
        return None

    maker = stand_in.StandInMaker(special)
    return maker.whole(model), maker


def probe_inputs(twin: nn.Module, mask: Tensor, positions: bool) -> Arguments:
    tokens = torch.randint(3, 12, SHAPE, generator=torch.Generator().manual_seed(0))
    given = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
    given |= {"position_ids": torch.arange(SHAPE[1])[None] + _FAR} if positions else {}
    return Arguments.of(twin, (), {name: x for name, x in given.items() if name in parameter_names(twin)})


@dataclass
class _Trace:
    """It records one run of a stand-in: its arguments, its layers' calls and its output."""

    arguments: Arguments
    training: bool
    calls: list[TracedCall]
    output: Tensor


def run_traced(twin: nn.Module, layers: nn.ModuleList, arguments: Arguments, training: bool) -> _Trace:
    set_mode(twin, training)
    torch.default_generator.manual_seed(0)
    with any_failure_declines(), torch.no_grad(), tracing(layers, ()) as calls:
        return _Trace(arguments, training, calls, first_of(arguments.pass_to(twin)))


class _SeenEnough(BaseException):
    """It ends a trace early. It is no `Exception`, which a model's own code might catch."""


def _insides(
    twin: nn.Module, layers: nn.ModuleList, arguments: Arguments, training: bool, wanted: set[nn.Module]
) -> list[TracedCall]:
    """Returns the calls up to the last `wanted` layer. Only those hold their insides, which are large."""
    waiting = set(wanted)

    def count(layer: nn.Module, *_: object) -> None:
        waiting.discard(layer)
        if not waiting:
            raise _SeenEnough

    set_mode(twin, training)
    torch.default_generator.manual_seed(0)
    with any_failure_declines(), torch.no_grad(), tracing(layers, wanted) as calls, ExitStack() as hooks:
        for layer in wanted:
            hooks.enter_context(layer.register_forward_hook(count))
        with suppress(_SeenEnough):
            arguments.pass_to(twin)
    return calls


def gives_the_same(
    executor: Executor, twin: nn.Module, plan: BackbonePlan, context: LayerContext, trace: _Trace
) -> bool:
    """Returns whether the plan gives the traced results.

    Each layer's output is compared, then replaced by the traced one, lest rounding pile up.
    """
    expected, compact, layers = iter(trace.calls), context.layout.compact, layers_at(twin, plan.path)

    def compare(layer: nn.Module, args: object, result: Result) -> Result:
        theirs = compact(next(expected).y)
        if not is_close(first_of(result), theirs, TOLERANCE):
            raise Declined("a layer differs")
        return with_first(result, lambda _: theirs.clone())

    set_mode(twin, trace.training)
    torch.default_generator.manual_seed(0)
    hooks = [layer.register_forward_hook(compare) for layer in dict.fromkeys(layers)]
    try:
        with any_failure_declines(), torch.no_grad(), DeterministicDropout():
            output = first_of(executor.run_backbone(twin, plan, context, trace.arguments))
        return output.shape == trace.output.shape and is_close(
            compact(output), compact(trace.output), TOLERANCE
        )
    except Declined:
        return False
    finally:
        for hook in hooks:
            hook.remove()


def _call_of(calls: list[TracedCall], layer: nn.Module) -> TracedCall:
    call = next((call for call in calls if call.module is layer), None)
    if call is None:
        raise Declined("one of its layers did not run")
    return call


def _kinds(real: nn.ModuleList, layers: nn.ModuleList, trace: _Trace) -> list[Hashable]:
    """Returns a key for each layer. Layers that differ only in number and get the same masks share one."""
    kinds: list[Hashable] = []
    for layer, twin in zip(map(unwrapped, real), layers, strict=True):
        call = _call_of(trace.calls, twin)
        shapes = tuple((name, tuple(x.shape for x in tensors)) for name, tensors in call.others.items())
        masks = tuple(
            x.numpy().tobytes()
            for name in mask_names(call.arguments)
            for x in tensors_in(call.arguments[name])
        )
        kinds.append((fingerprint(layer, indices=False), shapes, masks, tuple(call.left)))
    return kinds


def _layer_plans(
    real: nn.ModuleList,
    layers: nn.ModuleList,
    kinds: Sequence[Hashable],
    insides: Callable[[set[nn.Module]], list[TracedCall]],
    context: LayerContext,
    executor: Executor,
) -> tuple[LayerPlan, ...]:
    """Returns each layer's plan. The first layer of each kind is probed, and speaks for the others."""
    known: dict[Hashable, LayerPlan] = {}
    plans, calls = [], insides({layers[kinds.index(kind)] for kind in kinds})
    for layer, twin, key in zip(map(unwrapped, real), layers, kinds, strict=True):
        if key not in known:
            call = _call_of(calls, twin)
            with DeterministicDropout():
                known[key] = LayerProbe(context, call, layer, executor).plan()
                if call.shares_state:  # Later layers must find what the padded batch left for them.
                    with any_failure_declines(), torch.no_grad():
                        call.again(call.x)
        plans.append(known[key])
        for module in (twin, *(children_of(twin)[mixer.name] for mixer in known[key].mixers)):
            install(module, original, None)
    return tuple(plans)


def examine(backbone: nn.Module, path: tuple[str, ...], options: Options, executor: Executor) -> BackbonePlan:
    for module in (backbone, *down_to_linears(layers_at(backbone, path))):
        require_unpatched(unwrapped(module))  # Its stand-in would run its class's code alone.
        if is_two_way_under_flash(module):
            raise Declined("its tokens see later ones, so it is no decoder")
    if name := unknown_attention(getattr(backbone, "config", backbone)):
        raise Declined(f"its attention is {name!r}")
    twin, maker = stand_in_for(backbone)
    windows = limits.shrink([*maker.configs, *twin.modules()])
    # A library's rotary embedding may keep a cache. It gets the batch as it is, so that does no harm.
    strict = [*layers_at(twin, path).modules(), *final_norms(twin)]
    if first_foreign([twin]) is not None:
        strict.append(twin)
    with mixers_as_defined(twin, in_a_probe=True), keeping_nothing(twin, strict):
        try:
            return _examine(backbone, twin, path, windows, options, executor, False)
        except Declined:
            return _examine(backbone, twin, path, windows, options, executor, True)


def _examine(
    backbone: nn.Module,
    twin: nn.Module,
    path: tuple[str, ...],
    windows: dict[int, int],
    options: Options,
    executor: Executor,
    right_only: bool,
) -> BackbonePlan:
    layers, mask = layers_at(twin, path), probe_mask(right_only)
    # Without positions, a model may work them out from its mask.
    evaluated = run_traced(twin, layers, probe_inputs(twin, mask, False), False)
    try:
        trained = run_traced(twin, layers, probe_inputs(twin, mask, True), True)
    except Declined:  # Its positions are rows of a table.
        trained = run_traced(twin, layers, evaluated.arguments, True)
    context = LayerContext(
        lay_out(BatchInfo.of_rows(mask.numpy() != 0), True),
        options,
        Stats(Report()),
        Recompute.NONE,
        None,
        windows,
    )
    # Without padding, transformers builds no mask, and leaves it to attention to be causal.
    dense = run_traced(twin, layers, probe_inputs(twin, torch.ones_like(mask), False), False)
    dense_context = replace(context, layout=lay_out(BatchInfo.of_rows(np.ones(SHAPE, bool)), True))
    calls = trained.calls
    for module in final_norms(twin):
        if first_foreign(module.modules()) is not None:
            require_no_branch(module, (calls[-1].y,), {}, SHAPE, is_replaced=False)
    # A foreign backbone may branch, so it gets the states that it expects, and its masks are checked.
    is_foreign = first_foreign([twin]) is not None
    restores = (
        is_foreign
        or [call.module for call in calls] != list(layers)
        or any(
            not _is_all_of(later.arguments.x, first_of(earlier.result)) or not torch.equal(later.x, earlier.y)
            for earlier, later in itertools.pairwise(calls)
        )
    )

    def masks() -> list[Tensor]:
        found = run_traced(twin, layers, evaluated.arguments, False).calls
        return [
            x
            for call in found
            for name in mask_names(call.arguments)
            for x in tensors_in(call.arguments[name])
        ]

    validates_masks = is_foreign or limits.unshown(twin, masks) is not None
    counts_columns = _counts_columns(twin, layers, evaluated)
    real, insides = layers_at(backbone, path), partial(_insides, twin, layers, trained.arguments, True)
    for kinds in (_kinds(real, layers, trained), list(range(len(layers)))):
        plans = _layer_plans(real, layers, kinds, insides, context, executor)
        may_skip_mask = not (validates_masks or any(x.needs_masks for plan in plans for x in plan.mixers))
        for skips_mask in (True, False) if may_skip_mask else (False,):
            plan = BackbonePlan(
                path, plans, skips_mask, restores, right_only, validates_masks, counts_columns
            )
            # A layer whose block must be passed over, as for some adapters, runs its own code.
            unfused = replace(plan, layers=tuple(replace(x, whole=None, halves=()) for x in plans))
            runs = [(plan, context, trained), (plan, context, evaluated)]
            if unfused != plan:
                runs.append((unfused, context, trained))
            if not all(gives_the_same(executor, twin, *run) for run in runs):
                continue
            if gives_the_same(executor, twin, plan, dense_context, dense):
                _require_causal(twin, layers, plan, evaluated)
                return plan
            if any(map(is_two_way, layers.modules())) and all(x.takes_spans for x in plans):
                return replace(plan, skips_mask=False, validates_masks=True, needs_built_mask=True)
    raise Declined("it gives other results on real tokens alone than on the padded batch")


def _is_all_of(x: Tensor, whole: Tensor) -> bool:
    """Returns whether `x` is `whole`, or a slice of it that leaves nothing out."""
    return x is whole or (isinstance(x, Tensor) and x.is_set_to(whole))


def _counts_columns(twin: nn.Module, layers: nn.ModuleList, trace: _Trace) -> bool:
    """Returns whether one token at position 0 reaches the first layer in two forms."""
    same = {"input_ids": torch.full(SHAPE, 5), "attention_mask": torch.ones(SHAPE, dtype=torch.long)}
    if "position_ids" in parameter_names(twin):
        same["position_ids"] = torch.zeros(SHAPE, dtype=torch.long)
    x = _insides(twin, layers, trace.arguments.changed(same), False, {trace.calls[0].module})[0].x
    return not is_close(x[0, 0], x[0, -1], TOLERANCE)


def _require_causal(twin: nn.Module, layers: nn.ModuleList, plan: BackbonePlan, trace: _Trace) -> None:
    if any(mixer.strategy.is_attention for layer in plan.layers for mixer in layer.mixers):
        return
    tokens = trace.arguments["input_ids"].clone()
    tokens[0, -1] += 1
    other = run_traced(twin, layers, trace.arguments.changed({"input_ids": tokens}), False).output
    if not is_close(other[0, 2:-1], trace.output[0, 2:-1], TOLERANCE):
        raise Declined("its tokens see later ones, so it is no decoder")
