"""The ways in which a child of a layer that crosses tokens, or reads their positions, runs on real tokens."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from ..._compat.modules import children_of
from ..core.calls import Arguments, Proxy, as_result, first_of, map_tensors, viewed, with_first
from ..core.layer_context import Step, blank_mask, mask_names
from ..core.patch import original, rewrite_of
from . import convolution
from .attention import interface
from .leaf import Leaf, own_code

# For each argument that has a value for each token: its name, and the axis of the tokens, from the end.
TokenAxes = tuple[tuple[str, int], ...]


class Way(Protocol):
    @property
    def window(self) -> int | None: ...

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any: ...


def compacted(arguments: Arguments, axes: TokenAxes, step: Step) -> Arguments:
    along = step.layout.compact_along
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
class OurAttention:
    """Our RoPE and attention between the module's own projections."""

    pattern: Any

    @property
    def window(self) -> int | None:
        return self.pattern.heads.window

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        step.ledger.note("rope", module, int(self.pattern.pairing is not None and step.ledger.options.rope))
        return as_result(self.pattern.run(module, arguments, step), mixer.results)


@dataclass(frozen=True)
class OurDeltaRule:
    """Our convolution, delta rule and gated norm between the module's own projections."""

    pattern: Any
    window = None

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        return self.pattern.run(module, arguments.x, step)


@dataclass(frozen=True)
class BehindInterface:
    """The module's own code on one row of real tokens, with our function as its attention."""

    window: int | None
    caps: bool

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        masks = [
            name
            for name in arguments
            if "mask" in name and (name in mixer.masks or arguments[name] is not None)
        ]
        service = interface.Service(
            step, self.window, self.caps, blank_mask(arguments.x), arguments[masks[0]] if masks else None
        )
        token = interface.serving.set(service)
        try:
            arguments = compacted(arguments, mixer.passed, step).changed(dict.fromkeys(masks, service.blank))
            result = _own_code(module, arguments, interface.OVERRIDES)
        finally:
            interface.serving.reset(token)
        if not service.calls:
            raise RuntimeError(
                f"{type(module).__name__} did not call its attention function. Use unpad=False."
            )
        return result


@dataclass(frozen=True)
class OurConvolution:
    """The module's own code on real tokens, where a short convolution is all that crosses them."""

    function: str  # The global that it calls for that.
    window = None

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        arguments = compacted(arguments, mixer.passed, step).changed(dict.fromkeys(mask_names(arguments)))
        served: list[None] = []
        token = convolution.serving.set((convolution.rows_of(step), step.backend, served))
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

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        if step.layout.index is None:
            return _own_code(module, arguments)
        segments, given = step.layout.segments, dict.fromkeys(mask_names(arguments))
        for name in self.boundaries:
            given[name] = segments.longest if name.startswith("max") else segments.cu_seqlens
        if "seq_idx" in given:
            lengths = segments.cu_seqlens.diff()
            given["seq_idx"] = lengths.repeat_interleave(output_size=len(step.layout.index)).int()[None]  # type: ignore[call-overload]
        return _own_code(module, compacted(arguments, mixer.passed, step).changed(given))


@dataclass(frozen=True)
class PaddedView:
    """The module's own code on the padded batch, made for it alone. `linears` stay on real tokens."""

    linears: tuple[str, ...] = ()
    window = None

    def run(self, mixer: "Mixer", step: Step, module: Any, arguments: Arguments) -> Any:
        layout, children = step.layout, children_of(module)

        def on_real_tokens(linear: nn.Module, x: Tensor) -> Tensor:
            return layout.restore(linear(layout.compact(x)))

        thin = {name: Proxy(children[name], partial(on_real_tokens, children[name])) for name in self.linears}
        arguments = mixer.padded(step, arguments)
        if step.masks is not None and step.masks.batch.packed:
            masks = {name: step.masks.isolating(arguments[name]) for name in mask_names(arguments)}
            if not masks or any(mask is None for mask in masks.values()):
                step.ledger.slow(
                    f"packed examples may see each other in {type(module).__name__}. Do not pack."
                )
            arguments = arguments.changed({name: mask for name, mask in masks.items() if mask is not None})
        return with_first(
            _own_code(module, arguments, (), None if layout.index is None else thin), layout.compact
        )


@dataclass(frozen=True)
class Mixer:
    way: Way
    own: tuple[str, ...]  # The arguments that its layer makes, which have real tokens alone.
    passed: TokenAxes  # Those that come from the backbone, for the padded batch.
    masks: tuple[str, ...]
    results: int | None
    shares_state: bool  # With other layers, through an argument.

    @property
    def is_attention(self) -> bool:
        return isinstance(self.way, OurAttention | BehindInterface)

    @property
    def takes_boundaries(self) -> bool:
        """In place of a mask."""
        return self.is_attention or isinstance(self.way, OurDeltaRule | OurConvolution)

    def padded(self, step: Step, arguments: Arguments) -> Arguments:
        layout, tokens = step.layout, sum(step.layout.segments.lengths)

        def from_a_layer(x: Tensor) -> Tensor:
            """What the backbone passes may be an earlier layer's result."""
            return layout.restore(x) if x.shape[:2] == (1, tokens) and tokens != layout.shape[1] else x

        changes = {name: from_a_layer for name, _ in self.passed if name in arguments}
        changes |= dict.fromkeys(self.own, layout.restore)
        return arguments.changed(
            {name: map_tensors(change, arguments[name]) for name, change in changes.items()}
        )

    def __call__(self, step: Step, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, way = Arguments.of(module, args, kwargs), self.way
        step = step.on(arguments.x.device)
        if self.is_attention and not step.has_usual_masks(arguments, way.window):
            way = PaddedView()
            step.ledger.slow(
                "attention keeps its padding where its mask is not the causal one, as for images.", False
            )
        if step.ledger.audit is not None and not (self.shares_state or isinstance(way, PaddedView)):
            step.ledger.audit(
                [module],
                lambda x: first_of(way.run(self, step, module, arguments.with_x(x))),
                lambda x: self.as_original(step, module, arguments.with_x(x)),
                arguments.x,
            )
            with step.ledger.unaudited():
                return way.run(self, step, module, arguments)
        return way.run(self, step, module, arguments)

    def as_original(self, step: Step, module: Any, arguments: Arguments) -> Tensor:
        return step.layout.compact(first_of(self.padded(step, arguments).pass_to(original, module)))
