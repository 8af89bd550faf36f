"""This module keeps a backbone's plan up to date as its modules change."""

from collections.abc import Iterator
from itertools import chain
from operator import is_

from torch import nn

from ..._compat.device_hooks import is_offloaded
from ..._compat.modules import (
    COLLECTIONS,
    HookTable,
    children_of,
    hooks_in,
    is_fsdp_unit,
    is_gathered_by_zero,
)
from ..._compat.wrappers import unwrapped
from ...block.recompute import Recompute
from ..core.calls import embedding_of
from ..core.declined import Declined
from ..core.options import Options
from ..core.patch import Rewrite, foreign_patch, install, original, patch_of
from ..core.stats import Stats
from ..modules.linear.padding import require_tokenwise
from ..probing import stand_in
from ..probing.code import codes_of, first_foreign
from ..probing.fingerprint import down_to_linears, verdict
from ..probing.origin import has_foreign_wrapper
from ..probing.watch import MOST_CHANGES_IN_A_ROW, Watch
from .backbone import examine, final_norms, path_to_layers
from .leaves import rewrite_leaves
from .plans import BackbonePlan, Executor, LayerPlan, layers_at


class _Hooks:
    """It finds the hooks of some modules. Scripts clear hooks by giving a module new tables.

    Looking all tables up anew would be slow under LoRA, so that waits until one of `outer` has a new one.
    """

    def __init__(self, modules: list[nn.Module], outer: list[nn.Module]) -> None:
        self._states, self._outer_states = list(map(vars, modules)), list(map(vars, outer))
        # Such a wrapper sees what a hook would, so it counts as one.
        self._wrappers: list[HookTable] = [{0: object}] if any(map(has_foreign_wrapper, modules)) else []
        self._look_up()

    def _look_up(self) -> None:
        self._tables = [*chain.from_iterable(map(hooks_in, self._states)), *self._wrappers]
        self._outer_tables = list(chain.from_iterable(map(hooks_in, self._outer_states)))

    def in_use(self) -> list[HookTable]:
        if not all(map(is_, chain.from_iterable(map(hooks_in, self._outer_states)), self._outer_tables)):
            self._look_up()
        return list(filter(None, self._tables))


def why_not_a_block(layer: nn.Module) -> str:
    """Returns what keeps a layer that we know from running as a block, and the fix."""
    if any(map(is_gathered_by_zero, layer.children())):
        return (
            "ZeRO-3 gathers weights module by module. Before deepspeed.initialize, call "
            "liger_lightning.distributed.gather_by_layer(model)"
        )
    if any(is_offloaded(module) for child in layer.children() for module in child.modules()):
        return "accelerate has offloaded the weights. Give the device_map room for them on a card"
    return (
        "a child is hooked or wrapped, has 8-bit weights or a dtype or device of its own, or has adapters "
        "that we cannot fuse (DoRA, several at once, a scale that is a tensor). Remove that"
    )


class WatchedBackbone:
    """It probes the backbone at once, and again whenever something that the plan rests on has changed.

    Attributes:
        plan: None if the backbone was declined, for the reason in `declined`.
        linear_needs_padding: Why one of its linear layers cannot be given the real tokens alone, if so.
        hooks_in_use: The hooks of all its modules but the embedding, as of the latest `refresh`.
        has_foreign_code: Its own forward, or that of one of its modules, is not a known library's.
        revision: It grows whenever the backbone is probed again.
    """

    def __init__(
        self, backbone: nn.Module, options: Options, stats: Stats, executor: Executor, idle_layer: Rewrite
    ) -> None:
        """`idle_layer` is a layer's rewrite in the calls that bring no layout."""
        self.options, self.stats, self.executor, self.idle_layer = options, stats, executor, idle_layer
        self.plan: BackbonePlan | None = None
        self.watch: Watch | None = None
        self.declined = self.linear_needs_padding = ""
        self.hooks_in_use: list[HookTable] = []
        self.has_foreign_code = True
        self.revision = self._new_plans = self._changes = 0
        self._probe(backbone)

    @property
    def probe_options(self) -> Options:
        options = self.options
        return Options(
            backend="torch", block=options._fuses_blocks, delta_rule=options.delta_rule, mamba=options.mamba
        )

    def _probe(self, backbone: nn.Module) -> None:
        options, path = self.options, path_to_layers(backbone)
        self.plan, self.watch, self.revision = None, None, self.revision + 1
        self._hooks = _Hooks([], [])
        try:
            if path is None or self._new_plans > MOST_CHANGES_IN_A_ROW:
                raise Declined("it has no list of layers" if path is None else "it changes at every call")
            self.plan = verdict(examine, backbone, path, self.probe_options, self.executor)
        except Declined as reason:
            self.declined = str(reason)
        saves_memory = Recompute(options.recompute).saves_memory
        for number, layer in enumerate(map(unwrapped, layers_at(backbone, path)) if path else ()):
            for mixer in self.plan.layers[number].mixers if self.plan else ():
                if patch_of(module := unwrapped(children_of(layer)[mixer.name])) is None:
                    install(module, original, options)
            if self.plan is not None or (saves_memory and not foreign_patch(layer)):
                install(layer, self.idle_layer, options)

    def refresh(self, backbone: nn.Module) -> None:
        """Runs before a forward waits for the device, so that the device does not wait for it."""
        self._probe_if_changed(backbone)
        self.hooks_in_use = self._hooks.in_use()

    def _probe_if_changed(self, backbone: nn.Module) -> None:
        if self.plan is None or (self.watch is not None and self.watch.holds(backbone)):
            self._new_plans = self._changes = 0
            return
        before, is_first = self.plan, self.watch is None
        self._probe(backbone)
        self._new_plans, self._changes = 0 if self.plan is before else self._new_plans + 1, self._changes + 1
        if not is_first or self.plan != before:
            with self.stats.forward(counted=False):
                list(rewrite_leaves(backbone, self.options, self.stats))
        if self.plan != before:
            outcome = "were probed again" if self.plan else f"keep their padding: {self.declined}"
            self.stats.warn_once(
                f"the model's layers or their settings have changed since the rewrite, and {outcome}."
            )
        if self.plan is not None:
            self._start_watching(backbone, layers_at(backbone, self.plan.path))

    def _start_watching(self, backbone: nn.Module, layers: nn.ModuleList) -> None:
        embedding = embedding_of(backbone)
        inside = [x for child in backbone.children() if child is not embedding for x in child.modules()]
        # The last norm is given zeros at pad positions. Embeddings and RoPE's tables get the batch itself.
        probed = [module for part in (*final_norms(backbone), layers) for module in down_to_linears(part)]
        outer = {child for x in (backbone, *probed) for child in x.children()} - {embedding, *probed}
        called = [x for x in inside if type(x) not in COLLECTIONS]
        self._hooks = _Hooks(called, [x for x in called if x in outer])  # The watch sees those of `probed`.
        foreign = {module for module, code in codes_of(inside) if code.is_foreign or foreign_patch(module)}
        self.has_foreign_code = bool(foreign) or first_foreign([backbone, *embedding.modules()]) is not None
        self.linear_needs_padding, linears = "", [x for x in inside if stand_in.widths(x)]
        own_code = {x: list(down_to_linears(x)) for x in linears} if foreign else {}
        own_code = {x: parts for x, parts in own_code.items() if not foreign.isdisjoint(parts)}
        try:
            if own_code and self._changes > MOST_CHANGES_IN_A_ROW:
                raise Declined("the settings of a linear layer change at every call")
            for module in linears:
                require_tokenwise(module, may_be_foreign=module in own_code)
            probed += [part for parts in own_code.values() for part in parts]
        except Declined as reason:
            self.linear_needs_padding = str(reason)
        self.watch = Watch(backbone, probed, list(set(inside) - set(probed)))

    def layers(self, backbone: nn.Module) -> Iterator[tuple[nn.Module, LayerPlan]]:
        if self.plan is not None:
            yield from zip(map(unwrapped, layers_at(backbone, self.plan.path)), self.plan.layers, strict=True)

    def outcomes(self, backbone: nn.Module) -> Iterator[tuple[nn.Module, str | None, str | None]]:
        """Yields each layer, what the report calls it, and what keeps it from being a block."""
        for layer, plan in self.layers(backbone):
            # Outside its own call, an FSDP unit's weights are shards, which the block would refuse.
            usable = [
                x for x in (plan.whole, *plan.halves) if x and (is_fsdp_unit(layer) or x.can_run(layer))
            ]
            kind = "block" if plan.whole in usable else plan.kind(len(usable))
            if kind == "block":
                yield layer, kind, None
            else:
                yield layer, kind, why_not_a_block(layer) if plan.is_known else _what_is_unknown(layer, plan)


def _what_is_unknown(layer: nn.Module, plan: LayerPlan) -> str:
    ours = {half.patterns[0].child for half in plan.halves} | {x.name for x in plan.mixers if x.strategy.leaf}
    names = [type(unwrapped(children_of(layer)[x.name])).__name__ for x in plan.mixers if x.name not in ours]
    if not names:
        return "it is not a layer that we know"
    return f"{' and '.join(names)} {'run their' if names[1:] else 'runs its'} own code"
