"""These strategies serve any mixer, since they run its own code."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ..._compat.modules import children_of
from ..core.calls import Arguments, Proxy, Result, parameter_names, viewed, with_first
from ..core.layer_context import LayerContext, mask_names
from ..core.patch import rewrite_of
from ..core.private_globals import Overrides, call_with_globals
from .mixer import MixerProbe, MixerSignature, MixerStrategy, compacted
from .rope import RopeLeaf

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "cu_seqlens", "seq_idx")


def run_own_code(
    module: nn.Module,
    arguments: Arguments,
    overrides: Overrides = (),
    children: Mapping[str, Proxy] | None = None,
) -> Result:
    """Runs the module's forward with other globals and children, and with our RoPE if it has that."""
    leaf = rewrite_of(module)
    with viewed(module, children) as view:
        if isinstance(leaf, RopeLeaf):
            return leaf.run_own_code(module, view, overrides, *arguments.split())
        return call_with_globals(view, overrides, *arguments.split())


@dataclass(frozen=True)
class OnOneRow(MixerStrategy):
    """The module runs on one row of real tokens. It is given the examples' boundaries by these names."""

    boundaries: tuple[str, ...] = ()

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        names = tuple(name for name in _BOUNDARIES if name in parameter_names(probe.call.module))
        if probe.crosses and (probe.call.counts_positions or not names):
            return None
        strategy = cls(names if probe.crosses else ())
        return strategy if probe.accepts(strategy) else None

    @property
    def crosses_tokens(self) -> bool:
        return bool(self.boundaries)

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        index, segments = context.layout.index, context.layout.segments
        if index is None:
            return run_own_code(module, arguments)
        given: dict[str, Tensor | int | None] = dict.fromkeys(mask_names(arguments))
        for name in self.boundaries:
            given[name] = segments.longest if name.startswith("max") else segments.cu_seqlens
        if "seq_idx" in given:
            lengths = segments.cu_seqlens.diff()
            given["seq_idx"] = lengths.repeat_interleave(output_size=len(index)).int()[None]  # type: ignore[call-overload]
        return run_own_code(module, compacted(arguments, signature.passed, context).changed(given))


@dataclass(frozen=True)
class PaddedView(MixerStrategy):
    """The padding is put back for the module alone. Its children in `linears` stay on real tokens."""

    linears: tuple[str, ...] = ()
    keeps_padding = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy:
        children = probe.call.children.items()
        strategy = cls(tuple(name for name, calls in children if all(x.is_on_tokens for x in calls)))
        return strategy if probe.accepts(strategy) else cls()

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        layout, children = context.layout, children_of(module)

        def on_real_tokens(linear: nn.Module, x: Tensor) -> Tensor:
            return layout.restore(linear(layout.compact(x)))

        names = () if layout.index is None else self.linears
        linears = {name: Proxy(children[name], partial(on_real_tokens, children[name])) for name in names}
        arguments = signature.padded(context, arguments)
        if context.masks is not None and context.masks.batch.packed:
            masks = {name: context.masks.isolating(arguments[name]) for name in mask_names(arguments)}
            if not masks or any(mask is None for mask in masks.values()):
                context.stats.slow(
                    f"packed examples may see each other in {type(module).__name__}. Do not pack."
                )
            arguments = arguments.changed({name: mask for name, mask in masks.items() if mask is not None})
        return with_first(run_own_code(module, arguments, (), linears), layout.compact)
