"""The ways in which a child of a layer that crosses tokens, or reads their positions, runs on real tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from ..._compat.modules import children_of
from ..core.calls import Arguments, Proxy, as_result, first_of, map_tensors, viewed, with_first
from ..core.layer_context import LayerContext, blank_mask, mask_names
from ..core.patch import original, rewrite_of
from . import convolution
from .attention import interface
from .leaf import Leaf, own_code

# For each argument that has a value for each token: its name, and the axis of the tokens, from the end.
TokenAxes = tuple[tuple[str, int], ...]


class MixerStrategy(Protocol):
    @property
    def window(self) -> int | None: ...

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any: ...


def compacted(arguments: Arguments, axes: TokenAxes, context: LayerContext) -> Arguments:
    along = context.layout.compact_along
    return arguments.changed(
        {
            name: map_tensors(partial(along, axis=axis), arguments[name])
            for name, axis in axes
            if name in arguments
        }
    )


def _own_code(module: Any, arguments: Arguments, overrides: Any = (), children: Any = None) -> Any:
    leaf = rewrite_of(module)
    with viewed(module, children) as view:
        if isinstance(leaf, Leaf) and leaf.kind == "rope":
            return leaf.run_own_code(module, view, overrides, *arguments.split())
        return own_code(view, overrides, *arguments.split())


@dataclass(frozen=True)
class FusedAttention:
    """Our RoPE and attention between the module's own projections."""

    pattern: Any

    @property
    def window(self) -> int | None:
        return self.pattern.heads.window

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        context.stats.note(
            "rope", module, int(self.pattern.pairing is not None and context.stats.options.rope)
        )
        return as_result(self.pattern.run(module, arguments, context), mixer.results)


@dataclass(frozen=True)
class DeltaRuleMixer:
    """Our convolution, delta rule and gated norm between the module's own projections."""

    pattern: Any
    window = None

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        return self.pattern.run(module, arguments.x, context)


@dataclass(frozen=True)
class AttentionInterface:
    """The module's own code on one row of real tokens, with our function as its attention."""

    window: int | None
    caps: bool

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        masks = [
            name
            for name in arguments
            if "mask" in name and (name in mixer.masks or arguments[name] is not None)
        ]
        service = interface.Service(
            context, self.window, self.caps, blank_mask(arguments.x), arguments[masks[0]] if masks else None
        )
        token = interface.serving.set(service)
        try:
            arguments = compacted(arguments, mixer.passed, context).changed(
                dict.fromkeys(masks, service.blank)
            )
            result = _own_code(module, arguments, interface.OVERRIDES)
        finally:
            interface.serving.reset(token)
        if not service.calls:
            raise RuntimeError(
                f"{type(module).__name__} did not call its attention function. Use unpad=False."
            )
        return result


@dataclass(frozen=True)
class FusedConvolution:
    """The module's own code on real tokens, where a short convolution is all that crosses them."""

    function: str  # The global that it calls for that.
    window = None

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        arguments = compacted(arguments, mixer.passed, context).changed(dict.fromkeys(mask_names(arguments)))
        served: list[None] = []
        token = convolution.serving.set((convolution.rows_of(context), context.backend, served))
        try:
            result = _own_code(module, arguments, ((self.function, convolution.replacement),))
        finally:
            convolution.serving.reset(token)
        if not served:
            raise RuntimeError(f"{type(module).__name__} did not call its convolution. Use unpad=False.")
        return result


@dataclass(frozen=True)
class OnOneRow:
    """The module's own code. One that crosses tokens is given the examples' boundaries, by these names."""

    boundaries: tuple[str, ...] = ()
    window = None

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        if context.layout.index is None:
            return _own_code(module, arguments)
        segments, given = context.layout.segments, dict.fromkeys(mask_names(arguments))
        for name in self.boundaries:
            given[name] = segments.longest if name.startswith("max") else segments.cu_seqlens
        if "seq_idx" in given:
            lengths = segments.cu_seqlens.diff()
            given["seq_idx"] = lengths.repeat_interleave(output_size=len(context.layout.index)).int()[None]  # type: ignore[call-overload]
        return _own_code(module, compacted(arguments, mixer.passed, context).changed(given))


@dataclass(frozen=True)
class PaddedView:
    """The module's own code on the padded batch, made for it alone. `linears` stay on real tokens."""

    linears: tuple[str, ...] = ()
    window = None

    def run(self, mixer: "Mixer", context: LayerContext, module: Any, arguments: Arguments) -> Any:
        layout, children = context.layout, children_of(module)

        def on_real_tokens(linear: nn.Module, x: Tensor) -> Tensor:
            return layout.restore(linear(layout.compact(x)))

        thin = {name: Proxy(children[name], partial(on_real_tokens, children[name])) for name in self.linears}
        arguments = mixer.padded(context, arguments)
        if context.masks is not None and context.masks.batch.packed:
            masks = {name: context.masks.isolating(arguments[name]) for name in mask_names(arguments)}
            if not masks or any(mask is None for mask in masks.values()):
                context.stats.slow(
                    f"packed examples may see each other in {type(module).__name__}. Do not pack."
                )
            arguments = arguments.changed({name: mask for name, mask in masks.items() if mask is not None})
        return with_first(
            _own_code(module, arguments, (), None if layout.index is None else thin), layout.compact
        )


@dataclass(frozen=True)
class Mixer:
    strategy: MixerStrategy
    own: tuple[str, ...]  # The arguments that its layer makes, which have real tokens alone.
    passed: TokenAxes  # Those that come from the backbone, for the padded batch.
    masks: tuple[str, ...]
    results: int | None
    shares_state: bool  # With other layers, through an argument.

    @property
    def is_attention(self) -> bool:
        return isinstance(self.strategy, FusedAttention | AttentionInterface)

    @property
    def takes_boundaries(self) -> bool:
        """In place of a mask."""
        return self.is_attention or isinstance(self.strategy, DeltaRuleMixer | FusedConvolution)

    def padded(self, context: LayerContext, arguments: Arguments) -> Arguments:
        layout, tokens = context.layout, sum(context.layout.segments.lengths)

        def from_a_layer(x: Tensor) -> Tensor:
            """What the backbone passes may be an earlier layer's result."""
            return layout.restore(x) if x.shape[:2] == (1, tokens) and tokens != layout.shape[1] else x

        changes = {name: from_a_layer for name, _ in self.passed if name in arguments}
        changes |= dict.fromkeys(self.own, layout.restore)
        return arguments.changed(
            {name: map_tensors(change, arguments[name]) for name, change in changes.items()}
        )

    def __call__(self, context: LayerContext, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, strategy = Arguments.of(module, args, kwargs), self.strategy
        context = context.on(arguments.x.device)
        if self.is_attention and not context.has_usual_masks(arguments, strategy.window):
            strategy = PaddedView()
            context.stats.slow(
                "attention keeps its padding where its mask is not the causal one, as for images.", False
            )
        if context.stats.audit is not None and not (self.shares_state or isinstance(strategy, PaddedView)):
            context.stats.audit(
                [module],
                lambda x: first_of(strategy.run(self, context, module, arguments.with_x(x))),
                lambda x: self.as_original(context, module, arguments.with_x(x)),
                arguments.x,
            )
            with context.stats.unaudited():
                return strategy.run(self, context, module, arguments)
        return strategy.run(self, context, module, arguments)

    def as_original(self, context: LayerContext, module: Any, arguments: Arguments) -> Tensor:
        return context.layout.compact(first_of(self.padded(context, arguments).pass_to(original, module)))
