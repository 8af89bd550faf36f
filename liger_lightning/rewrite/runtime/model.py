"""These rewrites are for models round a backbone. They read the batch for it, and may defer their head."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.host_copies import on_host
from ..._compat.tensors import is_transformed, not_compiled
from ...ops._autograd import refuse_transform
from ..core.auditing import current_audit
from ..core.batch_info import start_reading
from ..core.calls import Arguments, embedding_of, head_of, parameter_names
from ..core.declined import Declined
from ..core.forward_context import (
    ForwardContext,
    asks_for,
    current_forward,
    inputs_of,
    is_cached,
    is_generating,
)
from ..core.options import Options
from ..core.patch import original
from ..core.reasons import Reason
from ..core.share import CannotShareRows, SequenceGroup
from ..core.stats import Stats
from ..core.unfused import run_unfused
from ..discovery.loss import label_shift, outside_of
from ..modules.head import deferral
from ..modules.head.call import HeadCall
from ..modules.linear.padding import require_tokenwise
from ..probing import stand_in
from ..probing.code import first_foreign, stateless_code
from ..probing.fingerprint import forget_changed_classes, verdict
from ..probing.probe import sandbox
from ..probing.watch import MOST_CHANGES_IN_A_ROW, Watch
from .call_info import extra_arguments, token_keys
from .graphs.runner import release_pools
from .micro_batches import release_casts
from .positions import run_wrapper
from .rerun import ModelState, RandomState, Rerun
from .skipped_padding import SkippedPadding


def is_language_model(module: nn.Module) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    return "labels" in parameter_names(module) and head_of(module) is not None


def _without_a_cache(model: nn.Module, arguments: Arguments) -> Arguments:
    """Turns the cache off unless the call asks for it.

    A wrapper may look its config's `use_cache` up, and hand it to the backbone as if it were asked for.
    """
    takes_it = "use_cache" in parameter_names(model)
    return arguments.changed({"use_cache": False}) if takes_it and not is_cached(arguments) else arguments


class FusedWrapper:
    """It is the forward of a vision wrapper or another head, and tells the backbone the caller's mask."""

    def __init__(self, options: Options, stats: Stats) -> None:
        self.options, self.stats = options, stats

    def __call__(self, model: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() and is_generating(kwargs):
            return original(model, *args, **kwargs)
        return self._call(model, args, kwargs)

    @not_compiled
    def _call(self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        arguments = Arguments.of(model, args, kwargs)
        if current_forward.get() is not None:
            return run_wrapper(model, arguments)
        caller = ForwardContext(model, arguments.get("attention_mask"), arguments.get("position_ids"))
        if arguments.get("labels") is not None:
            caller.pads_are_read = Reason.OTHER_HEAD
        if self.options.unpad == "always" or arguments.get("labels") is not None:
            arguments = _without_a_cache(model, arguments)
        token = current_forward.set(caller)
        try:
            with self.stats.forward():
                return run_wrapper(model, arguments)
        finally:
            current_forward.reset(token)


class FusedModel:
    """It stands as a language model's forward.

    A call may pass `liger_targets`: shifted labels, which are the only positions that the caller will read.

    Attributes:
        before_next_batch: A check that runs once, inside the next call.
        targets_to_score: Set by a wrapper that keeps the labels from the model. Their mean loss becomes the
            next output's.
        shift: How far ahead of a position its label lies. None if the loss may read pad positions.
        sequence_group: The ranks that share the tokens of each call with labels, if any.
    """

    def __init__(
        self, model: nn.Module, options: Options, stats: Stats, backbone_path: str | None, fuses_loss: bool
    ) -> None:
        self.options, self.stats = options, stats
        self.backbone_path, self.fuses_loss = backbone_path, fuses_loss
        self.before_next_batch: Callable[[FusedModel, nn.Module, Arguments], None] | None = None
        self.targets_to_score: Tensor | None = None
        self.sequence_group: SequenceGroup | None = None
        self.loss_is_verified = self.loss_reads_padding = False
        self._watch: Watch | None = None
        self._state: ModelState | None = None
        self._changes = 0
        self._probe(model)

    def _probe(self, model: nn.Module) -> None:
        code, path = getattr(inspect.unwrap(type(model).forward), "__code__", None), self.backbone_path
        self.has_usual_loss, self._state = False, None
        if code is not None and "loss_function" in code.co_names:
            with sandbox(), suppress(Declined):
                stateless_code(model.loss_function)
                # How many positions are scored is known ahead only under the usual loss.
                self.has_usual_loss = deferral.predicts_next_token(model.loss_function)
        self._is_foreign = path is not None and first_foreign(outside_of(model, path)) is not None
        self.shift = 1 if self.has_usual_loss and not self._is_foreign else None
        if path is not None and not (self._is_foreign and self._changes > MOST_CHANGES_IN_A_ROW):
            with suppress(Declined):  # It needs more than tokens, or holds state.
                self.shift = verdict(label_shift, model, path)

    def __call__(self, model: nn.Module, /, *args: object, **kwargs: Any) -> Any:
        if is_generating(kwargs) and self.targets_to_score is None and "liger_targets" not in kwargs:
            if not torch.compiler.is_compiling():
                release_pools()
            return run_unfused(model, args, kwargs)
        return self._call(model, args, kwargs)

    @not_compiled
    def _call(self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
        if is_transformed():
            refuse_transform()
        own_targets, to_score = kwargs.pop("liger_targets", None), self.targets_to_score
        arguments, self.targets_to_score = Arguments.of(model, args, kwargs), None
        if arguments.get("labels") is own_targets is to_score is None and is_cached(arguments):
            return original(model, *args, **kwargs)
        # `verify` compares the parts on whole rows, as the original runs them.
        if self.sequence_group and arguments.get("labels") is not None and current_audit.get() is None:
            return self._forward_share(model, arguments, self.sequence_group)
        try:
            return self._forward(model, arguments, own_targets, to_score)
        except torch.OutOfMemoryError:
            if is_cached(arguments) or not (release_pools() | release_casts()):
                raise
        # This is outside the handler, whose traceback holds the first try's activations.
        return self._forward(model, arguments, own_targets, to_score)

    def _forward(
        self, model: nn.Module, arguments: Arguments, own_targets: Tensor | None, to_score: Tensor | None
    ) -> object:
        caller = self.read_call(model, arguments, own_targets if to_score is None else to_score)
        if own_targets is None and caller.pads_are_read is None:
            if self.options.keep_logits:
                caller.pads_are_read = Reason.KEEP_LOGITS
            elif torch.is_grad_enabled():
                caller.pads_are_read = Reason.LOSS_READS_PADDING if self.loss_reads_padding else None
            elif self.stats.is_idle and self._state_of(model, None).obstacle():
                caller.pads_are_read = Reason.NO_RERUN
        if self._needs_no_cache(caller):
            arguments = _without_a_cache(model, arguments)
        inputs = inputs_of(arguments)
        may_be_read = own_targets is None and caller.pads_are_read is None and self.options.unpad is True
        random = RandomState(inputs.device) if may_be_read and inputs is not None else None
        with self.stats.forward():
            output = self._run(model, arguments, caller, own_targets is not None, to_score)
            if self._state is not None and self._state.revision != caller.revision:
                self._state = None
            if random is None or caller.skipped is None:
                return output
            run = partial(self._run_with_padding, model, to_score)
            state = self._state_of(model, caller.revision)
            rerun = Rerun(model, state, caller.unchanged, arguments, random, run, not self.options.fp8)
            return SkippedPadding(caller.skipped, rerun, self.stats, self._keep_padding).defer(output)

    def _forward_share(self, model: nn.Module, arguments: Arguments, group: SequenceGroup) -> object:
        share = group.share_of(arguments)
        self._check_first(model, arguments)
        if asks_for(model, arguments, "output_router_logits"):
            raise CannotShareRows(Reason.ROUTER_LOSS.words())
        own = _without_a_cache(model, arguments.changed({**share.inputs, "return_dict": True}))
        if "position_ids" in own:
            own["position_ids"] = None
        caller = self.read_call(model, own, None)
        caller.share = share
        with self.stats.forward():
            output: Any = self._run(model, own, caller, False, None)
        if not caller.reached:
            raise CannotShareRows(Reason.NO_BACKBONE.words())
        return type(output)(loss=group.whole_loss(output.loss, share))

    def _check_first(self, model: nn.Module, arguments: Arguments) -> None:
        if self.before_next_batch is not None:
            check, self.before_next_batch = self.before_next_batch, None
            check(self, model, arguments)

    def _state_of(self, model: nn.Module, revision: int | None) -> ModelState:
        if self._state is None:
            # A hook on any other module of the backbone makes its layers keep their padding.
            outside = outside_of(model, self.backbone_path or "")[1:]
            embedding = embedding_of(model.get_submodule(self.backbone_path)) if self.backbone_path else None
            self._state = ModelState(model, revision, [*outside, *(embedding.modules() if embedding else ())])
        return self._state

    def _keep_padding(self) -> None:
        self.loss_reads_padding = True

    def _run_with_padding(self, model: nn.Module, to_score: Tensor | None, arguments: Arguments) -> object:
        with self.stats.forward(counted=False):
            caller = self.read_call(model, arguments, to_score)
            caller.pads_are_read = Reason.RERUN
            return self._run(model, arguments, caller, False, to_score)

    def _run(
        self,
        model: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        has_own_targets: bool,
        to_score: Tensor | None,
    ) -> object:
        token = current_forward.set(caller)
        try:
            with self._deferring(model, caller, has_own_targets or to_score is not None) as calls:
                output = arguments.pass_to(original, model)
                if to_score is not None:
                    total = F.cross_entropy(output.logits.flatten(0, 1), to_score.flatten(), reduction="sum")
                    output["loss"] = total / (to_score != -100).sum().clamp_min(1)
            self._record(caller, calls)
        finally:
            current_forward.reset(token)
        return output

    def _needs_no_cache(self, caller: ForwardContext) -> bool:
        is_training = caller.labelled or self.options.unpad == "always"
        # Only positions pack a batch, and they jump only without a mask. So most calls need not wait here.
        if caller.positions is None or (is_training and caller.mask is not None) or caller.batch is None:
            return is_training
        return (is_training or caller.batch.packed) and not caller.batch.jumps

    def _record(self, caller: ForwardContext, calls: list[HeadCall]) -> None:
        stats = self.stats
        if not caller.reached and (self.options.unpad or self.options._fuses_blocks):
            packed = caller.batch is not None and caller.batch.packed
            what = "packed examples may attend to each other" if packed else "layers run on their padding"
            stats.slow(f"{what}, because this model's list of layers was not found.", aloud=packed)
        for call in calls:
            if call.built_for is not None:
                stats.slow(f"the model's forward needs full logits for {call.built_for}, so they were built.")
            else:
                stats.note("loss", self)
                call.causes = stats.causes if stats.counting else None

    def read_call(self, model: nn.Module, arguments: Arguments, targets: Tensor | None) -> ForwardContext:
        """Starts to read the batch. `targets` are labels that the caller has shifted, and scores itself."""
        self._check_first(model, arguments)
        if self._watch is None or not self._watch.holds(model):
            self._changes += 1
            self._probe(model)
            self._watch = Watch(model, [])
        else:
            self._changes = 0
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        labelled = targets is not None or arguments.get("labels") is not None
        caller = ForwardContext(model, mask, positions, labelled=labelled)
        if labelled:
            caller.pads_are_read = Reason.OWN_LOSS if targets is None else None
        # Where the layout needs nothing from the device, the loss counts its targets itself. Waiting there
        # instead lets the host run ahead through the layers.
        waits = labelled and targets is None and (mask is not None or positions is not None)
        scores_every_row = type(kept := arguments.get("logits_to_keep", 0)) is int and kept == 0
        # Foreign code may read pad positions for an argument that no probe has given it.
        is_as_probed = "ignore_index" not in arguments and not (
            self._is_foreign and extra_arguments(arguments)
        )
        if waits and scores_every_row and is_as_probed and self.shift is not None:
            caller.pads_are_read = None
            targets = arguments.get("shift_labels") if self.has_usual_loss else None
            if targets is None:
                mask, positions, labels = on_host(mask, positions, arguments["labels"])
                targets = F.pad(labels[..., self.shift :], (0, self.shift), value=-100)
        caller.targets = targets
        is_idle = positions is None and (
            self.backbone_path is None or asks_for(model, arguments, "use_cache")
        )
        if (inputs := inputs_of(arguments)) is not None and (labelled or not is_idle):
            widths = stand_in.widths(head_of(model))
            shape = inputs.shape[0], inputs.shape[1]
            if self.options.share_prefixes and self.backbone_path is not None:
                caller.tokens = arguments.get("input_ids")
                caller.token_keys, caller.extra_inputs = token_keys(arguments)
            classes = widths[1] if widths else None
            caller.pending = start_reading(shape, mask, positions, targets, classes, caller.token_keys)
        return caller

    def _deferring(
        self, model: nn.Module, caller: ForwardContext, has_own_targets: bool
    ) -> AbstractContextManager[list[HeadCall]]:
        if not caller.labelled:
            if self.fuses_loss:
                cause = "full logits are built, because the call has no labels."
                self.stats.slow(f"{cause} Pass them, and use the model's loss.", aloud=False)
            return nullcontext([])
        head = head_of(model)
        forget_changed_classes()
        if self.fuses_loss:
            try:
                deferral.prepare(head, self.options)
            except Declined as reason:
                self.stats.slow(f"the loss is not fused, because {reason}.")
            else:
                pending = caller.pending if self.has_usual_loss or has_own_targets else None
                return deferral.deferring(head, self.options.backend, pending)
        try:
            if caller.mask is not None and stand_in.widths(head):
                require_tokenwise(head)
        except Declined:
            caller.pads_are_read = caller.pads_are_read or Reason.HEAD_MIXES
        return nullcontext([])
