"""This module runs a backbone's own code so that its layers get real tokens, and its callers their shape."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.transformers import without_reentry
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core.calls import Arguments, Proxy, Result, first_of, map_output, viewed, with_first
from ..core.layer_context import LayerContext, blank_mask
from ..core.patch import original
from ..discovery.plans import BackbonePlan, Executor, layers_at
from .deferred import DeferredLayers, added_before
from .layer import CheckpointedLayer, run_layer, user_checkpoints
from .offload import Offloader
from .padding_guard import guard


@dataclass
class BackboneCall:
    """It runs one call of a backbone by a plan.

    `levels` has each layer's `recompute`. `on_gradient` is called if a gradient reaches a pad position.
    With `defers`, even layers that run eagerly wait for the last call. That may raise `CannotDefer`.
    """

    backbone: nn.Module
    plan: BackbonePlan
    context: LayerContext
    arguments: Arguments
    levels: tuple[Recompute, ...] = ()
    on_gradient: Callable[[], None] | None = None
    defers: bool = False

    def __post_init__(self) -> None:
        self.layout, self.layers = self.context.layout, layers_at(self.backbone, self.plan.path)
        self.device, self.tokens = self.layout.segments.cu_seqlens.device, sum(self.layout.segments.lengths)
        self.levels = self.levels or (self.context.recompute,) * len(self.layers)
        self._each, self._offloader = list(self.layers), Offloader()

    def run(self, call_layer: Callable[..., Result] | None = None) -> Result:
        """Runs the backbone's own code, whose layers' calls go to `call_layer` with their number first."""
        if self.defers:
            return self.run_deferred(partial(self.run_in_turn, call_layer=call_layer))
        return self._run_own_code(call_layer or self.call_layer)

    def run_deferred(self, run_all: Callable[[list[Arguments]], Tensor]) -> Result:
        """Runs the backbone's own code, and gives `run_all` its layers' calls once it has made them all."""
        return DeferredLayers(self._each, self.plan.layers, run_all).run(self._run_own_code)

    def run_in_turn(self, calls: list[Arguments], call_layer: Callable[..., Result] | None = None) -> Tensor:
        """Runs calls that were deferred, eagerly."""
        x = calls[0].x
        for number, given in enumerate(calls):
            if (added := added_before(given)) is not None:
                x = x + self.layout.compact(added).to(x.device, x.dtype)
            x = first_of(given.with_x(x).pass_to(call_layer or self.call_layer, number))
        return x

    def _run_own_code(self, call_layer: Callable[..., Result]) -> Result:
        arguments = self.arguments
        if self.plan.skips_mask:
            arguments = arguments.changed({"attention_mask": blank_mask(self.layout.segments.cu_seqlens)})
        proxies = [Proxy(layer, partial(call_layer, number)) for number, layer in enumerate(self.layers)]
        output = _run_with(self.backbone, self.plan.path, proxies, *arguments.split())
        return output if self.layout.index is None else map_output(self._spread, output)

    def call_layer(self, number: int, /, *args: object, **kwargs: object) -> Result:
        layout, layer, level = self.layout, self._each[number], self.levels[number]
        inner = unwrapped(layer)
        given = Arguments.of(inner, args, kwargs)
        context = self.context if level == self.context.recompute else replace(self.context, recompute=level)
        if layout.index is not None and given.x.shape[:2] == layout.shape:
            given = given.with_x(layout.to(given.x.device).compact(given.x))
        # A reentrant checkpoint would lose the gradients of what layers hand on in a mapping.
        shares = user_checkpoints(inner) and any(isinstance(x, Mapping) for x in given.values())
        with (
            self._offloader.layer(given.x.device) if level.offloads else nullcontext(),
            without_reentry(inner) if shares else nullcontext(),
        ):
            result = given.pass_to(layer, liger_run=partial(run_layer, self.plan.layers[number], context))
        if not level.offloads:
            self._offloader.let_go()
        is_last = number == len(self._each) - 1
        return with_first(result, self._restore) if self.plan.restores or is_last else result

    def guarded(self, padded: Tensor) -> Tensor:
        index, (rows, length) = self.layout.to(padded.device).real_index, self.layout.shape
        if index is None or self.on_gradient is None:
            return padded
        return guard(padded, index, rows * length, self.on_gradient)

    def _restore(self, y: Tensor) -> Tensor:
        return self.guarded(self.layout.to(y.device).restore(y))

    def _spread(self, x: Tensor) -> Tensor:
        """Gives their padding back to router logits and hidden states that were recorded from real tokens."""
        if x.shape[:2] == self.layout.shape or x.ndim < 2:
            return x
        if x.ndim > 2 and x.shape[:2] == (1, self.tokens):
            return self._restore(x)
        return self._restore(x[None]).flatten(0, 1) if len(x) == self.tokens else x


def _run_backbone(
    backbone: nn.Module, plan: BackbonePlan, context: LayerContext, arguments: Arguments
) -> Result:
    return BackboneCall(backbone, plan, context, arguments).run()


EXECUTOR = Executor(run_layer, _run_backbone)


def _run_with(
    module: nn.Module,
    path: tuple[str, ...],
    layers: list[Proxy],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Result:
    child = children_of(module)[path[0]]
    inner = (
        layers if len(path) == 1 else Proxy(child, lambda *a, **kw: _run_with(child, path[1:], layers, a, kw))
    )
    with viewed(module, {path[0]: inner}) as view:
        return original(view, *args, **kwargs)


def run_checkpointed(backbone: nn.Module, path: tuple[str, ...], arguments: Arguments) -> Result:
    """Runs the backbone's own code on the batch as it is, and keeps only each layer's input."""
    run = CheckpointedLayer(Recompute.FULL)
    layers = [Proxy(layer, partial(layer, liger_run=run)) for layer in layers_at(backbone, path)]
    return _run_with(backbone, path, layers, *arguments.split())
