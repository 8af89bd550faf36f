"""This module runs a layer on real tokens: as a block, or by its own code with some children taken over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._compat.modules import children_of
from ..._compat.tensors import not_compiled
from ..._compat.transformers import checkpoint_function
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core.auditing import current_audit
from ..core.calls import Arguments, Proxy, Result, as_result, first_of, viewed, with_first
from ..core.layer_context import LayerContext
from ..core.patch import original
from ..discovery.plans import LayerPlan, MixerPlan
from ..discovery.watched import why_not_a_block
from ..modules.block import BlockPattern
from ..modules.mixer import compacted
from .mixer import run_as_original, run_mixer
from .switches import Switches


def run_layer(
    plan: LayerPlan, context: LayerContext, layer: nn.Module, /, *args: object, **kwargs: object
) -> Result:
    arguments = Arguments.of(layer, args, kwargs)
    context = context.on(arguments.x.device)
    if context.masks is not None and (name := plan.unseen_argument(arguments)):
        context.stats.slow(f"layers keep their padding where they are given {name}.", aloud=False)
        padded = arguments.with_x(context.layout.restore(arguments.x))
        return with_first(_checkpointed(layer, context.recompute, padded, {}), context.layout.compact)
    context = plan.with_spans(context, arguments)
    if plan.whole is not None and context.has_usual_masks(arguments, plan.whole.window):
        y = _as_block(plan.whole, context, layer, arguments)
        if y is not None:
            return as_result(y, plan.results)
    if context.lacks_room and context.layout.segments.shares is not None:
        # A checkpoint would exchange tokens again, and the other ranks may have chosen none.
        context = replace(context, recompute=Recompute.CHEAP)
    return _by_own_code(plan, context, layer, arguments)


def _as_block(
    whole: BlockPattern, context: LayerContext, layer: nn.Module, arguments: Arguments
) -> Tensor | None:
    layout, checkpoints = context.layout, None
    # Some versions of transformers checkpoint in `__call__`, and some in the forward that the block replaces.
    if user_checkpoints(layer) and type(layer).__call__ is nn.Module.__call__ and not context.is_captured:
        checkpoints = checkpoint_function(layer)
    y = whole.run(layer, arguments.x, arguments, context, checkpoints)
    if y is None:
        _note_leaving(context, layer)
        return None
    context.stats.note("block", layer)
    if audit := current_audit.get():
        apart = _for_an_audit(whole, context, arguments)
        audit(
            [layer],
            lambda x: whole.run(layer, x, apart, context),
            lambda x: layout.compact(first_of(apart.with_x(layout.restore(x)).pass_to(original, layer))),
            arguments.x,
        )
    return y


def _for_an_audit(block: BlockPattern, context: LayerContext, arguments: Arguments) -> Arguments:
    """Returns arguments on which the block and the original can both run, unseen by later layers."""
    return arguments if block.sharing is None else block.sharing.apart(arguments, context.layout)


def _note_leaving(context: LayerContext, layer: nn.Module) -> None:
    context.stats.slow(f"layers leave the block where {why_not_a_block(layer)}.", aloud=False)


def _by_own_code(plan: LayerPlan, context: LayerContext, layer: nn.Module, arguments: Arguments) -> Result:
    # A level that saves memory checkpoints the whole layer, so its halves need not save any.
    inner = replace(context, recompute=Recompute.CHEAP) if context.recompute.saves_memory else context
    children, stats, ran = children_of(layer), context.stats, set[str]()
    mixers = {mixer.name: mixer for mixer in plan.mixers}
    calls: dict[str, Callable[..., Result]] = {
        name: partial(children[name], liger_run=partial(run_mixer, mixer, inner))
        for name, mixer in mixers.items()
    }
    for half in plan.halves:
        (branch,) = half.patterns
        assert branch.norm is not None
        otherwise = calls.get(branch.child, children[branch.child])
        calls[branch.child] = _HalfBlock(half, mixers.get(branch.child), inner, layer, otherwise, ran)
        calls[branch.norm[0]] = _unchanged
    proxies = {name: Proxy(children[name], call) for name, call in calls.items()}
    arguments = compacted(arguments, plan.reads, context)
    result = _checkpointed(layer, context.recompute, arguments, proxies, context.is_captured)
    if kind := plan.kind(len(ran)):
        stats.note(kind, layer)
    if not plan.is_known and context.options._fuses_blocks:
        stats.slow(
            "parts that the report lists as skipped run their own code. No option changes that.", aloud=False
        )
    for name, mixer in mixers.items():
        if mixer.strategy.keeps_padding and context.layout.index is not None:
            kind = type(unwrapped(children[name])).__name__
            stats.slow(f"{kind} runs its own code, with padding.", aloud=False)
    return result


@dataclass
class _HalfBlock:
    """It stands for a child and the norm before it. The layer hands it the norm's input."""

    half: BlockPattern
    mixer: MixerPlan | None
    context: LayerContext
    layer: nn.Module
    otherwise: Callable[..., Result]  # This runs the child where the block cannot.
    ran: set[str]

    def __call__(self, *args: object, **kwargs: object) -> Result:
        (branch,), children = self.half.patterns, children_of(self.layer)
        assert branch.norm is not None
        child, norm = children[branch.child], children[branch.norm[0]]
        mixer, context = self.mixer, self.context
        arguments = Arguments.of(unwrapped(child), args, kwargs)

        def run(arguments: Arguments, x: Tensor) -> Tensor | None:
            return self.half.run(self.layer, x, arguments, context)

        def as_original(arguments: Arguments, x: Tensor) -> Tensor:
            given = arguments.with_x(norm(x))
            if mixer is None:
                return given.pass_to(original, child)
            return run_as_original(mixer, context, child, given)

        is_usual = mixer is None or context.has_usual_masks(arguments, self.half.window)
        y = run(arguments, arguments.x) if is_usual else None
        if y is None:
            if is_usual:
                _note_leaving(context, self.layer)
            return arguments.with_x(norm(arguments.x)).pass_to(self.otherwise)
        self.ran.add(branch.child)
        if audit := current_audit.get():
            apart = _for_an_audit(self.half, context, arguments)
            audit([norm, child], partial(run, apart), partial(as_original, apart), arguments.x)
        return as_result(y, None if mixer is None else mixer.signature.results)


def _unchanged(x: Tensor) -> Tensor:
    return x


def user_checkpoints(layer: nn.Module) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()


def _checkpointed(
    layer: nn.Module,
    level: Recompute,
    arguments: Arguments,
    children: Mapping[str, Proxy],
    is_captured: bool = False,
) -> Result:
    """Runs the layer's own code, under a checkpoint if the level saves memory."""

    # In a capture, our checkpoint stands for the user's, which would read the generators' state.
    changes: Mapping[str, object] = children
    if is_captured and user_checkpoints(layer):
        changes = {**children, "gradient_checkpointing": False}

    def run(x: Tensor) -> Result:
        with viewed(layer, changes) as view:
            return arguments.with_x(x).pass_to(original, view)

    fills_cache = any(hasattr(value, "get_seq_length") for value in arguments.values())
    has_one = user_checkpoints(layer) and not is_captured
    if not level.saves_memory or not torch.is_grad_enabled() or has_one or fills_cache:
        return run(arguments.x)
    x, arguments, switches = arguments.x, arguments.with_x(None), Switches(layer)

    def repeatable(x: Tensor) -> Result:
        with switches.as_noted():
            return run(x)

    return checkpoint(repeatable, x, use_reentrant=False, preserve_rng_state=not is_captured)


@dataclass(frozen=True)
class CheckpointedLayer:
    """It is a layer's forward in calls that bring no layout, so that `recompute` still saves memory."""

    recompute: Recompute

    @not_compiled
    def __call__(self, layer: nn.Module, /, *args: object, **kwargs: object) -> Result:
        return _checkpointed(layer, self.recompute, Arguments.of(layer, args, kwargs), {})
