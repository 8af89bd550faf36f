"""This module finds the fastest way in which one traced layer gives the same results on real tokens alone."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ..core.calls import Arguments, first_of
from ..core.declined import Declined
from ..core.layer_context import LayerContext
from ..core.patch import install, original
from ..modules import mlp, norm
from ..modules.block import BlockPattern, BranchForm, BranchPattern, whole_blocks
from ..modules.experts import TokenWise
from ..modules.mixer import MixerProbe, MixerSignature
from ..modules.norm import FusedNorm
from ..modules.own_code import PaddedView
from ..modules.registry import MIXERS
from ..modules.third_branch import ThirdBranch
from ..probing import stand_in
from ..probing.branches import require_no_branch
from ..probing.code import first_foreign, require_one_mode
from ..probing.compare import exchanges_alike, first_alike, runs_alike
from ..probing.fingerprint import verdict
from ..probing.probe import any_failure_declines, set_mode
from ..probing.trace import SHAPE, TracedCall, token_axis
from .plans import Executor, LayerPlan, MixerPlan
from .two_way import takes_spans


def _require_no_branch(call: TracedCall, overlooked: Sequence[nn.Module] = ()) -> None:
    """Declines a module with foreign code that may act otherwise on one row of real tokens."""
    inside = {module for root in overlooked for module in root.modules()}
    own = [module for module in call.module.modules() if module not in inside]
    if first_foreign(own) is None:
        return
    require_one_mode(own)
    try:
        for training in (False, True):
            set_mode(call.module, training)
            require_no_branch(call.module, *call.arguments.with_x(call.x).split(), SHAPE, overlooked)
    finally:
        set_mode(call.module, True)


@dataclass
class LayerProbe:
    """It makes the plan for one layer, from its stand-in's traced call."""

    context: LayerContext
    call: TracedCall
    real: nn.Module  # The traced layer stands for this one. Leaves' probes look at its children.
    executor: Executor

    def plan(self) -> LayerPlan:
        call, layer = self.call, self.call.module
        if not call.is_on_tokens or call.counts_positions:
            raise Declined("its layers count positions themselves, or do not take (batch, length, width)")
        calls = {
            name: found[0]
            for name, found in call.children.items()
            if len(found) == 1 and found[0].is_on_tokens
        }
        mixers = {name: mixer for name, child in calls.items() if (mixer := self._mixer(name, child))}
        _require_no_branch(call, [calls[name].module for name in mixers])
        handed_on = {id(x) for name in mixers for tensors in calls[name].others.values() for x in tensors}
        reads = {
            name: axis
            for name, tensors in call.others.items()
            if "mask" not in name and handed_on.isdisjoint(map(id, tensors)) and (axis := token_axis(tensors))
        }
        seen = frozenset(name for name, value in call.arguments.items() if value is not None)
        has_experts = any(type(module) is TokenWise for module in layer.modules())
        has_one_branch = len(list(layer.children())) == 2
        plain = LayerPlan(
            call.results,
            seen,
            tuple(reads.items()),
            tuple(mixers.values()),
            None,
            (),
            has_experts,
            has_one_branch,
        )
        for name in mixers:
            install(children_of(layer)[name], original, None)
        padded = tuple(replace(mixer, strategy=PaddedView()) for mixer in mixers.values())
        halves = self._halves(calls, mixers) if self.context.options.block else ()
        ladder = dict.fromkeys([replace(plain, halves=halves), plain, replace(plain, mixers=padded)])
        found = next(
            (plan for plan in ladder if runs_alike(self.context, call, partial(self._layer, plan))), None
        )
        if found is None:
            raise Declined(f"{type(layer).__name__} gives other results on real tokens alone")
        if self.context.options.block:
            found = replace(found, whole=self._whole(calls, found))
        return replace(found, takes_spans=takes_spans(found, self.context, call, self.executor))

    def _layer(self, plan: LayerPlan, x: Tensor) -> Tensor:
        arguments = self.call.arguments.with_x(x)
        return first_of(arguments.pass_to(self.executor.run_layer, plan, self.context, self.call.module))

    def _crosses_tokens(self, call: TracedCall) -> bool:
        if not children_of(call.module) and "norm" in type(call.module).__name__.lower() and not call.others:
            return False  # The layer's test would still show it.
        x = call.x.clone().requires_grad_()
        with suppress(Declined), any_failure_declines():
            y = call.again(x)[0, 7]
            grad = torch.autograd.grad(y, x, torch.randn_like(y))[0]
            grad[0, 7] = 0
            return bool(grad.any())
        return True

    def _mixer(self, name: str, call: TracedCall) -> MixerPlan | None:
        """Returns None for a child that takes each token on its own, and needs nothing from the backbone."""
        from_backbone = {id(x) for tensors in self.call.others.values() for x in tensors}
        passed = {name: xs for name, xs in call.others.items() if not from_backbone.isdisjoint(map(id, xs))}
        masks = tuple(name for name in call.others if "mask" in name)
        crosses = bool(masks) or call.counts_positions or self._crosses_tokens(call)
        if not (crosses or passed):
            return None
        own = [
            name
            for name, xs in call.others.items()
            if name not in (*passed, *masks) and xs[0].shape[:2] == SHAPE
        ]
        axes = tuple(
            (name, axis) for name, xs in passed.items() if name not in masks and (axis := token_axis(xs))
        )
        signature = MixerSignature((call.arguments.first, *own), axes, masks, call.results, call.shares_state)
        probe = MixerProbe(self.context, call, unwrapped(self.real.get_submodule(name)), signature, crosses)
        kinds = MIXERS
        try:
            _require_no_branch(call)
        except Declined:
            if not masks:  # Attention masks its padding out, so only there is a padded view the original.
                raise
            kinds = [PaddedView]
        return MixerPlan(name, signature, next(filter(None, (kind.recognise(probe) for kind in kinds))))

    def _norms(self, names: Iterable[str]) -> dict[str, FusedNorm]:
        found = {}
        for name in names:
            child = unwrapped(self.real.get_submodule(name))
            with suppress(Declined):
                found.update({name: verdict(norm.recognise, child)} if norm.is_candidate(child) else {})
        return found

    def _forms(self, name: str, mixers: dict[str, MixerPlan]) -> list[BranchForm]:
        if name not in mixers:
            return list(mlp.candidates(unwrapped(self.real.get_submodule(name))))
        form = mixers[name].strategy.branch_form
        return [] if form is None else [form]

    def _halves(self, calls: dict[str, TracedCall], mixers: dict[str, MixerPlan]) -> tuple[BlockPattern, ...]:
        halves, every = [], [call for found in self.call.children.values() for call in found]
        for named in self._norms(calls).items():
            normed = calls[named[0]]
            users = [call for call in every if any(x is normed.result for x in call.arguments.values())]
            name = next((name for name, call in calls.items() if len(users) == 1 and call is users[0]), None)
            if name is None or calls[name].arguments.x is not normed.result or len(normed.arguments) > 1:
                continue
            call = calls[name]
            for form in self._forms(name, mixers) if name in mixers or len(call.arguments) == 1 else ():
                half = BlockPattern((BranchPattern(name, form, named),))
                with suppress(Declined):
                    if name not in mixers:
                        stand_in.require_only(call.module, (*form.inputs, form.output))
                    run = partial(half.run, self.call.module, arguments=call.arguments, context=self.context)
                    if (name in mixers or call.results is None) and runs_alike(
                        self.context, call, run, normed.x
                    ):
                        halves.append(half)
                        break
        return tuple(halves)

    def _whole(self, calls: dict[str, TracedCall], plan: LayerPlan) -> BlockPattern | None:
        layer, mixers = self.call.module, {mixer.name: mixer for mixer in plan.mixers}
        forms = [(name, form) for name in mixers for form in self._forms(name, mixers)]
        if len(mixers) != 1 or not forms:
            return None
        sharing = forms[0][1].sharing
        if self.call.shares_state and (sharing is None or sharing.argument != self.call.mapping):
            return None
        norms = self._norms(calls)
        third = self._third(calls, plan, norms)
        feeds = [(name, form) for name in calls if name not in mixers for form in self._forms(name, mixers)]
        found = first_alike(
            self.context,
            self.call,
            whole_blocks(layer, forms[0], feeds, list(norms.items()), third),
            lambda whole, x: whole.run(layer, x, self.call.arguments, self.context),
        )
        if found is None or (found.has_sides and not self._has_the_same_sides(found)):
            return None
        feed, explained = found.patterns[1], children_of(layer).keys() - found.idle
        with suppress(Declined):
            stand_in.require_only(layer, explained | {found.factor} if found.factor else explained)
            stand_in.require_only(children_of(layer)[feed.child], (*feed.form.inputs, feed.form.output))
            return found
        return None

    def _third(
        self, calls: dict[str, TracedCall], plan: LayerPlan, norms: dict[str, FusedNorm]
    ) -> ThirdBranch | None:
        """Proposes a third branch, from a linear layer whose output has the shape of an argument."""

        def after(name: str) -> str | None:
            return next((x for x, call in calls.items() if call.arguments.x is calls[name].result), None)

        linears = [name for name in calls if stand_in.widths(calls[name].module)]
        if len(linears) != 2 or (activation := after(linears[0])) is None:
            return None
        shape, post = calls[linears[0]].y.shape, after(linears[1])
        for name, _ in plan.reads:
            if getattr(self.call.arguments[name], "shape", None) == shape:
                with suppress(Declined):
                    kind = verdict(mlp.recognise_activation, unwrapped(self.real.get_submodule(activation)))
                    named = (post, norms[post]) if post is not None and post in norms else None
                    return ThirdBranch(name, shape[2], linears[0], activation, kind.kind, linears[1], named)
        return None

    def _has_the_same_sides(self, whole: BlockPattern) -> bool:
        def run(arguments: Arguments) -> Tensor | None:
            return whole.run(self.call.module, arguments.x, arguments, self.context)

        names = () if whole.third is None else (whole.third.argument,)
        return exchanges_alike(self.context, self.call, run, names)
