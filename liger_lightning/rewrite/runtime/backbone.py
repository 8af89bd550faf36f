"""This module rewrites a backbone, which owns the layers.

The rewrite plans each batch, and runs that plan.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..._compat.graphs import is_observed
from ..._compat.modules import is_streamed
from ..._compat.tensors import is_in_backward, is_transformed, not_compiled
from ...block.context import keeps_attention
from ...block.recompute import Recompute
from ...ops._autograd import refuse_transform
from ..core import layout
from ..core.auditing import current_audit
from ..core.batch_info import BatchInfo
from ..core.calls import Arguments, Result, parameter_names
from ..core.declined import Declined
from ..core.forward_context import (
    ForwardContext,
    asks_for,
    current_forward,
    inputs_of,
    is_cached,
    is_generating,
)
from ..core.hooks import any_must_run
from ..core.layer_context import LayerContext
from ..core.masks import GivenMasks
from ..core.options import Options
from ..core.patch import original
from ..core.prefixes import Prefixes
from ..core.reasons import NotShared, Reason
from ..core.share import CannotShareRows, Share
from ..core.stats import Stats
from ..core.unfused import run_unfused
from ..discovery.watched import WatchedBackbone
from ..probing.fingerprint import forget_changed_classes
from .backbone_call import EXECUTOR, BackboneCall, run_checkpointed
from .call_info import PACKING_HINTS, batch_of, call_info, extra_arguments, positions_of
from .deferred import CannotDefer
from .fp8.choice import converted
from .graphs.runner import GraphRunner
from .layer import CheckpointedLayer
from .micro_batches import MicroBatches
from .model_memory import BatchShape
from .planning import CallInfo, Fallback, ForwardPlan, Unpack, plan_forward, plan_share
from .read_ahead import leaves_weights_alone, read_ahead
from .recompute import Choice, RecomputeLevels
from .sharing import PrefixSharing
from .unpacking import run_unpacked


class FusedBackbone:
    """It stands as a backbone's forward. A trainer that calls the backbone itself sets `announced` first."""

    def __init__(self, backbone: nn.Module, options: Options, stats: Stats) -> None:
        recompute = Recompute(options.recompute)
        self.options, self.stats, self.recompute = options, stats, recompute.where_it_fits
        idle_layer = CheckpointedLayer(self.recompute) if self.recompute.saves_memory else original
        self.watched = WatchedBackbone(backbone, options, stats, EXECUTOR, idle_layer)
        self.steady, self.levels = layout.SteadyShapes(), RecomputeLevels(recompute, self.watched, stats)
        self.graphs, self.sharing = GraphRunner(options, stats), PrefixSharing(self.watched, options)
        self.micro_batches = MicroBatches()
        self.announced: ForwardContext | None = None
        # Given these sets of arguments, its own code has needed the hidden states between layers.
        self.not_deferred: set[frozenset[str]] = set()

    def __call__(self, backbone: nn.Module, /, *args: object, **kwargs: object) -> Result:
        if torch.compiler.is_compiling() and is_generating(kwargs):
            return original(backbone, *args, **kwargs)
        return self._call(backbone, args, kwargs)

    @not_compiled
    def _call(self, backbone: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Result:
        arguments, stats = Arguments.of(backbone, args, kwargs), self.stats
        caller, self.announced = self.announced or current_forward.get() or ForwardContext(), None
        if is_transformed():
            refuse_transform()
        self.graphs.before_forward(backbone.training, arguments)
        if is_cached(arguments) and not caller.labelled:
            if is_generating(arguments):
                return run_unfused(backbone, args, kwargs)
            with stats.forward():
                return self._fall_back(backbone, arguments, caller, Fallback(Reason.CACHE), False)
        caller.reached = True
        with stats.forward():
            forget_changed_classes()
            self.watched.refresh(backbone)
            caller.revision = self.watched.revision
            self._begin_micro_batch(backbone, caller)
            if caller.share is not None:
                return self._run_share(backbone, arguments, caller, caller.share)
            # Reading the batch may wait for the device, so it is not done where the outcome is known.
            if known := self._known_fallback(backbone, arguments, caller):
                return self._fall_back(backbone, arguments, caller, known, False)
            ahead = caller.read_ahead = {} if self.graphs.replayed else read_ahead(backbone, self.watched)
            try:
                return self._run_batch(backbone, arguments, caller)
            finally:
                ahead.clear()  # A layer that runs again later must read its weights anew.

    def _run_batch(self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext) -> Result:
        batch = batch_of(arguments, caller, self.options.share_prefixes)
        if batch is None:
            reason = Reason.CACHE if is_cached(arguments) else Reason.NOT_FLAT
            return self._fall_back(backbone, arguments, caller, Fallback(reason), False)
        wants_no_cache = caller.labelled or batch.packed or self.options.unpad == "always"
        takes_the_switch = "use_cache" in parameter_names(backbone)
        if wants_no_cache and takes_the_switch and not (batch.jumps or is_cached(arguments)):
            arguments = arguments.changed({"use_cache": False})
        call = call_info(backbone, self.watched, arguments, caller, batch)
        return self._run(backbone, arguments, caller, batch, call)

    def _begin_micro_batch(self, backbone: nn.Module, caller: ForwardContext) -> None:
        if not (self.stats.counting and torch.is_grad_enabled()) or current_audit.get() or is_in_backward():
            return
        caller.accumulates = self.micro_batches.begin(backbone)
        self.graphs.accumulates |= caller.accumulates
        self.graphs.work_ahead(partial(leaves_weights_alone, backbone, self.watched))

    def _with_casts(self, context: LayerContext, device: torch.device) -> LayerContext:
        """Lets the layers keep their weights' casts, unless memory is short or a hook may move weights."""
        is_wanted = self.micro_batches.keeps_casts(device)
        if is_wanted and not (context.lacks_room or any_must_run(self.watched.hooks_in_use)):
            return replace(context, casts=self.micro_batches)
        self.micro_batches.release()
        return context

    def _known_fallback(
        self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext
    ) -> Fallback | None:
        may_be_packed = positions_of(arguments, caller) is not None
        is_wanted = caller.labelled or self.options.unpad == "always" or may_be_packed
        if self.watched.plan is None and not (may_be_packed and caller.model is not None):
            return Fallback(Reason.NOT_RECOGNISED, self.watched.declined)
        return (
            Fallback(Reason.CACHE) if not is_wanted and asks_for(backbone, arguments, "use_cache") else None
        )

    def _run(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        batch: BatchInfo,
        call: CallInfo,
    ) -> Result:
        match plan_forward(self.watched.plan, batch, call, self.options):
            case Fallback() as fallback:
                return self._fall_back(backbone, arguments, caller, fallback, batch.packed)
            case Unpack(keeps_padding):
                return self._unpack(backbone, arguments, caller, batch, call, keeps_padding)
            case plan:
                return self._run_layers(backbone, arguments, caller, batch, plan)

    def _fall_back(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        why: Fallback,
        is_packed: bool,
    ) -> Result:
        if torch.is_grad_enabled():
            self.graphs.release()  # The padded batch's activations may need its memory.
            self.micro_batches.release()
        self.stats.not_sharing(NotShared.PADDING.words())
        if is_packed:
            self.stats.slow(f"packed examples may attend to each other, because {why.words}.")
        else:
            self._note_padding(caller, why)
        plan, inputs = self.watched.plan, inputs_of(arguments)
        if why.reason is Reason.RERUN and plan is not None:
            return run_checkpointed(backbone, plan.path, arguments)
        # A layer that fills a cache cannot run twice.
        fills_cache = is_cached(arguments) or asks_for(backbone, arguments, "use_cache")
        if plan is None or inputs is None or fills_cache or not self.levels.recompute.is_automatic:
            return arguments.pass_to(original, backbone)
        padded = BatchShape(inputs.shape[:2].numel(), uses_blocks=False)
        choice = self._choose(backbone, inputs, caller, padded)
        if choice.levels:
            output = run_checkpointed(backbone, plan.path, arguments)
        else:
            output = arguments.pass_to(original, backbone)
        self.levels.follow(choice, output, inputs.device)
        return output

    def _choose(
        self, backbone: nn.Module, inputs: Tensor, caller: ForwardContext, batch: BatchShape
    ) -> Choice:
        fuses_loss = self.options.loss and not self.options.keep_logits if caller.labelled else None
        batch = batch._replace(fuses_loss=fuses_loss, input_trains=inputs.requires_grad)
        return self.levels.choose(backbone, caller.model, batch, inputs.device)

    def _shape_of(self, context: LayerContext) -> BatchShape:
        segments, examples, plan = context.layout.segments, context.layout.examples, self.watched.plan
        if examples is not None and plan is not None and not plan.takes_trees:
            segments = examples.segments  # A mixer that keeps its padding works on every row's tokens.
        is_long, is_share = keeps_attention(segments.attended), segments.shares is not None
        return BatchShape(sum(segments.lengths), is_long, is_share, not context.keeps_padding)

    def _note_padding(self, caller: ForwardContext, why: Fallback) -> None:
        cause = f"layers run unfused and on their padding, because {why.words}."
        if why.reason.was_asked_for:
            self.stats.explain(cause)
        else:
            # The report has told of layers that were not recognised, and a 4-D mask is deliberate.
            is_news = why.reason not in (Reason.NOT_RECOGNISED, Reason.NOT_FLAT)
            self.stats.slow(cause, aloud=caller.labelled and is_news)

    def _unpack(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        batch: BatchInfo,
        call: CallInfo,
        keeps_padding: bool,
    ) -> Result:
        def run(given: Arguments, real: Tensor) -> Result:
            # Nothing outside sees the padding that the new rows add.
            inner = call if keeps_padding else replace(call, pads_are_read=None)
            apart = BatchInfo.of_rows(real.numpy(), batch.pad_predicts)
            return self._run(backbone, given, replace(caller), apart, inner)

        plain = arguments.changed(dict.fromkeys(PACKING_HINTS & arguments.keys()))
        try:
            output = run_unpacked(batch, keeps_padding, plain, run, self._refuse_gradient)
        except Declined as reason:
            self.stats.slow(f"packed examples may attend to each other, because {reason}.")
            return arguments.pass_to(original, backbone)
        if batch.padded and not keeps_padding:
            caller.skipped = batch
        self.stats.not_sharing(NotShared.UNPACKED.words())
        return output

    def _run_layers(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        batch: BatchInfo,
        plan: ForwardPlan,
    ) -> Result:
        options, stats = self.options, self.stats
        inputs = inputs_of(arguments)
        of_the_model = self.watched.plan
        assert inputs is not None and of_the_model is not None
        keeps_padding, device = plan.keeps_padding is not None, inputs.device
        masks = GivenMasks(batch, device, keeps_padding) if plan.validates_mask or keeps_padding else None
        may_replay = options.graphs and stats.counting and torch.is_grad_enabled() and not current_audit.get()
        prefixes = self._prefixes(backbone, arguments, caller, batch, masks)
        on_host = layout.lay_out(batch, not keeps_padding, self.steady, prefixes)
        if plan.keeps_padding is not None:
            self._note_padding(caller, plan.keeps_padding)
        elif batch.padded:
            caller.skipped = batch
        if stats.counting:
            stats.tokens, stats.slots = (
                stats.tokens + sum(on_host.segments.lengths),
                stats.slots + batch.real.size,
            )
        stats.note("unpad", self, int(bool(options.unpad) and not keeps_padding))
        is_rerun = caller.pads_are_read is Reason.RERUN
        context = LayerContext(
            on_host.to(device),
            options,
            stats,
            Recompute.FULL if is_rerun else self.recompute,
            masks,
            convert_linears=converted if options.fp8 else None,
            read_ahead=caller.read_ahead,
        )
        choice = Choice() if is_rerun else self._choose(backbone, inputs, caller, self._shape_of(context))
        context = replace(context, lacks_room=True) if choice.levels else context
        context = self._with_casts(context, device) if torch.is_grad_enabled() else context
        of_the_model = replace(of_the_model, skips_mask=plan.skips_mask, restores=plan.restores)
        call = BackboneCall(backbone, of_the_model, context, arguments, choice.levels, self._refuse_gradient)
        output = self._run_call(call, on_host, caller, plan, bool(may_replay))
        self.levels.follow(choice, output, device)
        return output

    def _run_call(
        self,
        call: BackboneCall,
        on_host: layout.Layout,
        caller: ForwardContext,
        plan: ForwardPlan,
        may_replay: bool,
    ) -> Result:
        backbone, extras = call.backbone, frozenset(extra_arguments(call.arguments))
        obstacle = (
            self._why_no_replay(backbone, call.arguments, plan) if may_replay or plan.may_defer else None
        )
        has_a_head = caller.model is not None and hasattr(caller.model, "get_output_embeddings")
        outermost = caller.model if caller.model is not None and has_a_head else backbone

        def run(call: BackboneCall) -> Result:
            if not may_replay:
                return call.run()
            output = self.graphs.run(call, on_host, outermost, obstacle)
            caller.unchanged = self.graphs.replayed
            return output

        if not plan.may_defer or obstacle or extras in self.not_deferred or is_observed():
            return run(call)
        with suppress(CannotDefer):
            return run(replace(call, plan=replace(call.plan, restores=False), defers=True))
        output = run(call)  # If the inputs were at fault, this raises the model's own error.
        self.not_deferred.add(extras)
        return output

    def _prefixes(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        batch: BatchInfo,
        masks: GivenMasks | None,
    ) -> Prefixes | None:
        """Returns the openings that are to be computed once, and records the outcome."""
        plan = self.watched.plan
        assert plan is not None
        found: Prefixes | str = NotShared.PADDING.words()
        if masks is None or not masks.keeps_padding:
            found = self.sharing.choose(backbone, arguments, caller, batch, masks)
        if isinstance(found, str):
            self.stats.not_sharing(found)
            return None
        self.stats.share(found, max(filter(None, plan.windows), default=None))
        return found

    def _run_share(
        self, backbone: nn.Module, arguments: Arguments, caller: ForwardContext, share: Share
    ) -> Result:
        options, stats, watched, batch = self.options, self.stats, self.watched, caller.batch
        assert batch is not None
        arguments = _with_those_taken(backbone, arguments, {"use_cache": False})
        plan = plan_share(watched.plan, call_info(backbone, watched, arguments, caller, batch), options)
        if isinstance(plan, Fallback):
            raise CannotShareRows(plan.words)
        assert watched.plan is not None
        if stats.counting:
            stats.tokens, stats.slots = share.layout.segments.longest, share.slots
        stats.note("unpad", self)
        stats.not_sharing(NotShared.WHOLE_ROWS.words())
        if options.graphs and stats.counting:
            self.graphs.decline("ranks share each row")
        converter = converted if options.fp8 else None
        context = LayerContext(share.layout, options, stats, self.recompute, convert_linears=converter)
        inputs = inputs_of(arguments)
        assert inputs is not None
        choice = self._choose(backbone, inputs, caller, self._shape_of(context))
        context = replace(context, lacks_room=True) if choice.levels else context
        arguments = _with_those_taken(backbone, arguments, share.positions)
        output = BackboneCall(backbone, watched.plan, context, arguments, choice.levels).run()
        self.levels.follow(choice, output, inputs.device)
        return output

    def _why_no_replay(self, backbone: nn.Module, arguments: Arguments, plan: ForwardPlan) -> str | None:
        if plan.keeps_padding is not None:
            return "the layers keep their padding"
        if any_must_run(self.watched.hooks_in_use):
            if any(is_streamed(layer) for layer, _ in self.watched.layers(backbone)):
                return "the layers' weights are streamed from the host"
            return "the layers have hooks, or are sharded"
        for name in ("hidden_states", "router_logits"):
            if asks_for(backbone, arguments, f"output_{name}"):
                return f"the layers' {name.replace('_', ' ')} are asked for"
        return None

    @property
    def _refuse_gradient(self) -> "partial[None]":
        return partial(_refuse_gradient, self.options.unpad == "always")


def _with_those_taken(backbone: nn.Module, arguments: Arguments, values: Mapping[str, object]) -> Arguments:
    return arguments.changed({name: values[name] for name in values.keys() & parameter_names(backbone)})


def _refuse_gradient(was_promised: bool) -> None:
    if was_promised:
        raise RuntimeError(
            "A gradient reached a pad position, which unpad='always' never computed. Mask the padding out of "
            "the loss, or use unpad=True."
        )
    raise RuntimeError(
        "Code inside the model's forward sent a gradient to a pad position, which was not computed. Mask the "
        "padding out of that loss, or use unpad=False."
    )
