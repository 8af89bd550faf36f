"""One decoder layer on real tokens: as a block, or by its own code with its mixers and halves taken over."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._compat.modules import children_of
from ..._compat.tensors import not_compiled
from ..._compat.transformers import checkpoint_function
from ..._compat.wrappers import unwrapped
from ..core.calls import Arguments, Proxy, as_result, first_of, viewed, with_first
from ..core.layer_context import LayerContext
from ..core.patch import original
from ..modules.block import BlockPattern
from ..modules.mixer import Mixer, OnOneRow, PaddedView, TokenAxes, compacted

LEAVES_THE_BLOCK = (
    "a child is hooked or wrapped, has 8-bit weights or a dtype of its own, or has adapters that we "
    "cannot fuse (DoRA, several at once)"
)
# Arguments that layers hand on without reading.
IDLE = {"position_ids", "cache_position", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch"}


@dataclass(frozen=True)
class LayerPlan:
    results: int | None  # The length of the tuple that the forward returns, or None for a bare tensor.
    seen: frozenset[str]  # The arguments that it had in the probe.
    reads: TokenAxes  # Those that its own code reads for each token.
    mixers: tuple[tuple[str, Mixer], ...]
    whole: BlockPattern | None = None
    halves: tuple[BlockPattern, ...] = ()
    has_experts: bool = False

    @property
    def needs_masks(self) -> bool:
        return any(
            not mixer.takes_boundaries and (mixer.masks or mixer.strategy != OnOneRow())
            for _, mixer in self.mixers
        )

    def kind(self, halves: int) -> str | None:
        """What the report calls a layer of which so many halves are ours."""
        return None if not halves else "block" if halves + self.has_experts >= 2 else "half_block"

    def __call__(self, context: LayerContext, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(layer, args, kwargs)
        context = context.on(arguments.x.device)
        if context.masks is not None and (name := self.surprise(arguments)):
            context.stats.slow(f"layers keep their padding where they are given {name}.", False)
            padded = arguments.with_x(context.layout.restore(arguments.x))
            return with_first(checkpointed(layer, context.recompute, padded, {}), context.layout.compact)
        if self.whole is not None and context.has_usual_masks(arguments, self.whole.window):
            y = self._as_block(context, layer, arguments)
            if y is not None:
                return as_result(y, self.results)
        return self._by_own_code(context, layer, arguments)

    def surprise(self, arguments: Arguments) -> str | None:
        unseen = (name for name in arguments.keys() - self.seen - IDLE if "mask" not in name)
        return next((name for name in unseen if isinstance(arguments[name], Tensor | tuple | list)), None)

    def _as_block(self, context: LayerContext, layer: Any, arguments: Arguments) -> Tensor | None:
        assert self.whole is not None
        whole, layout = self.whole, context.layout

        def run(x: Tensor) -> Any:
            return whole.run(layer, x, arguments, context)

        def as_original(x: Tensor) -> Tensor:
            return layout.compact(first_of(arguments.with_x(layout.restore(x)).pass_to(original, layer)))

        # Some versions of transformers checkpoint in `__call__`, some in the forward that the block replaces.
        if user_checkpoints(layer) and type(layer).__call__ is nn.Module.__call__ and not context.is_captured:
            usable = whole.branches(layer, arguments.x, arguments) is not None
            y = checkpoint_function(layer)(run, arguments.x) if usable else None
        else:
            y = run(arguments.x)
        if y is None:
            context.stats.slow(f"layers leave the block where {LEAVES_THE_BLOCK}.", False)
        else:
            context.stats.note("block", layer)
            if context.stats.audit is not None:
                context.stats.audit([layer], run, as_original, arguments.x)
        return y

    def _by_own_code(self, context: LayerContext, layer: Any, arguments: Arguments) -> Any:
        # The levels that are asked for to save memory checkpoint the whole layer.
        inner = context if context.recompute in ("none", "cheap") else replace(context, recompute="cheap")
        children, ran = children_of(layer), set[str]()
        calls: dict[str, Any] = {
            name: partial(children[name], liger_run=partial(mixer, inner)) for name, mixer in self.mixers
        }
        for half in self.halves:
            (branch,) = half.patterns
            assert branch.norm is not None
            otherwise = calls.get(branch.child, children[branch.child])
            calls[branch.child] = partial(self._half, half, inner, layer, otherwise, ran)
            calls[branch.norm[0]] = _unchanged
        proxies = {name: Proxy(children[name], call) for name, call in calls.items()}
        arguments = compacted(arguments, self.reads, context)
        result = checkpointed(layer, context.recompute, arguments, proxies, context.is_captured)
        if kind := self.kind(len(ran)):
            context.stats.note(kind, layer)
        if (
            self.whole is None
            and self.kind(len(self.halves)) != "block"
            and context.stats.options._fuses_blocks
        ):
            context.stats.slow("parts that the report lists as skipped run their own code.", False)
        for name, mixer in self.mixers:
            if isinstance(mixer.strategy, PaddedView) and context.layout.index is not None:
                context.stats.slow(
                    f"{type(unwrapped(children[name])).__name__} runs its own code, with padding.", False
                )
        return result

    def _half(
        self,
        half: BlockPattern,
        context: LayerContext,
        layer: Any,
        otherwise: Any,
        ran: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A norm and the child that follows it. The layer has handed on the norm's input."""
        (branch,), children = half.patterns, children_of(layer)
        assert branch.norm is not None
        child, norm, mixer = (
            children[branch.child],
            children[branch.norm[0]],
            dict(self.mixers).get(branch.child),
        )
        arguments = Arguments.of(unwrapped(child), args, kwargs)

        def run(x: Tensor) -> Any:
            return half.run(layer, x, arguments, context)

        def as_original(x: Tensor) -> Tensor:
            given = arguments.with_x(norm(x))
            return (
                given.pass_to(original, child) if mixer is None else mixer.as_original(context, child, given)
            )

        is_usual = context.has_usual_masks(arguments, half.window)
        y = run(arguments.x) if is_usual else None
        if y is None:
            if is_usual:
                context.stats.slow(f"layers leave the block where {LEAVES_THE_BLOCK}.", False)
            return arguments.with_x(norm(arguments.x)).pass_to(otherwise)
        ran.add(branch.child)
        if context.stats.audit is not None:
            context.stats.audit([norm, child], run, as_original, arguments.x)
        return as_result(y, None if mixer is None else mixer.results)


def _unchanged(x: Tensor) -> Tensor:
    return x


def user_checkpoints(layer: nn.Module) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()


def checkpointed(
    layer: nn.Module, level: str, arguments: Arguments, children: dict[str, Any], is_captured: bool = False
) -> Any:
    """The layer's own code, under a checkpoint at the levels that are asked for to save memory."""

    def run(x: Tensor) -> Any:
        with viewed(layer, children) as view:
            return arguments.with_x(x).pass_to(original, view)

    fills_cache = any(hasattr(value, "get_seq_length") for value in arguments.values())
    # A capture does not go through the layer's `__call__`, where the user's checkpoint is.
    has_one = user_checkpoints(layer) and not is_captured
    if level in ("none", "cheap") or not torch.is_grad_enabled() or has_one or fills_cache:
        return run(arguments.x)
    x, arguments = arguments.x, arguments.with_x(None)  # type: ignore[arg-type]
    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=not is_captured)


@dataclass(frozen=True)
class PaddedLayer:
    """A layer's rewrite for the calls that bring no layout."""

    recompute: str

    @not_compiled
    def __call__(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return checkpointed(layer, self.recompute, Arguments.of(layer, args, kwargs), {})
