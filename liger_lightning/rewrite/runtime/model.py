"""The rewrites of models round a backbone: they read the batch for it, and may defer their head."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.host_copies import on_host
from ..._compat.tensors import not_compiled
from ..core.calls import Arguments, parameter_names
from ..core.declined import Declined
from ..core.forward_context import (
    NO_LABELS,
    ForwardContext,
    asks_for,
    current_forward,
    inputs_of,
    is_cached,
    read_batch_if_plain,
)
from ..core.options import Options
from ..core.patch import original
from ..core.stats import Stats
from ..discovery.backbone import label_shift
from ..modules.head import deferral
from ..modules.linear.readers import crosses_tokens
from ..probing import stand_in
from ..probing.code import class_of, code_of
from ..probing.fingerprint import Watch, forget_changed_classes, verdict
from ..probing.probe import sandbox

_OWN_LOSS = "the loss is not the usual next-token one. Use unpad='always' if it reads no pad position"


def is_candidate(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    return "labels" in parameter_names(module) and module.get_output_embeddings() is not None


def _without_a_cache(model: nn.Module, arguments: Arguments) -> Arguments:
    """A wrapper may look its config's `use_cache` up, and hand it to the backbone as if asked for."""
    takes_it = "use_cache" in parameter_names(model)
    return arguments.changed({"use_cache": False}) if takes_it and not is_cached(arguments) else arguments


class FusedWrapper:
    """For a vision wrapper or another head. It tells the backbone of the mask that the caller gave."""

    def __init__(self, options: Options, stats: Stats) -> None:
        self.options = options
        self.stats = stats

    @not_compiled
    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if current_forward.get() is not None:
            return original(model, *args, **kwargs)
        arguments = Arguments.of(model, args, kwargs)
        caller = ForwardContext(model, arguments.get("attention_mask"), arguments.get("position_ids"))
        if arguments.get("labels") is not None:
            caller.padding_shows = (
                "its head is not a language model's. Use unpad='always' if it reads no pad position"
            )
        if self.options.unpad == "always" or arguments.get("labels") is not None:
            arguments = _without_a_cache(model, arguments)
        token = current_forward.set(caller)
        try:
            with self.stats.forward():
                return arguments.pass_to(original, model)
        finally:
            current_forward.reset(token)


class FusedModel:
    def __init__(
        self, model: Any, options: Options, stats: Stats, backbone_path: str | None, fuses_loss: bool
    ) -> None:
        self.options = options
        self.stats, self.backbone_path, self.fuses_loss = stats, backbone_path, fuses_loss
        self.before_next_batch: Callable[[FusedModel, Any, Arguments], None] | None = None
        self.loss_is_verified = False
        # Set by a wrapper that keeps the labels from the model. Their mean loss becomes the output's.
        self.targets_to_score: Tensor | None = None
        self.watch: Watch | None = None
        self._probe(model)

    def _probe(self, model: Any) -> None:
        code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
        with sandbox():
            calls_it = code is not None and "loss_function" in code.co_names
            # How many positions are scored is known ahead only under the usual loss.
            self.has_usual_loss = calls_it and deferral.predicts_next_token(model.loss_function)
        self.shift = 1 if self.has_usual_loss else None
        if self.backbone_path is not None:
            with suppress(Declined):  # It needs more than tokens.
                self.shift = verdict(label_shift, model, self.backbone_path)

    @not_compiled
    def __call__(self, model: Any, /, *args: Any, liger_targets: Tensor | None = None, **kwargs: Any) -> Any:
        """`liger_targets` stands for labels, shifted, that the caller is going to score itself."""
        arguments, stats = Arguments.of(model, args, kwargs), self.stats
        to_score, self.targets_to_score = self.targets_to_score, None
        targets = liger_targets if to_score is None else to_score
        if arguments.get("labels") is None and targets is None and is_cached(arguments):
            return original(model, *args, **kwargs)
        caller = self.caller(model, arguments, targets)
        if self._needs_no_cache(caller):
            arguments = _without_a_cache(model, arguments)
        token = current_forward.set(caller)
        try:
            with stats.forward():
                with self._deferring(model, caller, targets is not None) as calls:
                    output = arguments.pass_to(original, model)
                    if to_score is not None:
                        total = F.cross_entropy(
                            output.logits.flatten(0, 1), to_score.flatten(), reduction="sum"
                        )
                        output["loss"] = total / (to_score != -100).sum().clamp_min(1)
                self._account(caller, calls)
        finally:
            current_forward.reset(token)
        return output

    def _needs_no_cache(self, caller: ForwardContext) -> bool:
        is_training = caller.labelled or self.options.unpad == "always"
        # Only positions pack a batch, and they jump only without a mask. So most calls need not wait here.
        if caller.positions is None or (is_training and caller.mask is not None) or caller.batch is None:
            return is_training
        return (is_training or caller.batch.packed) and not caller.batch.jumps

    def _account(self, caller: ForwardContext, calls: list[Any]) -> None:
        stats = self.stats
        if not caller.reached and (self.options.unpad or self.options._fuses_blocks):
            packed = caller.batch is not None and caller.batch.packed
            what = "packed examples may attend to each other" if packed else "layers run on their padding"
            stats.slow(f"{what}, because this model's list of layers was not found.", packed)
        for call in calls:
            if call.built_for is not None:
                stats.slow(f"the model's forward needs full logits for {call.built_for}, so they were built.")
            else:
                stats.note("loss", self)
                call.causes = stats.causes if stats.counting else None

    def caller(self, model: Any, arguments: Arguments, targets: Tensor | None) -> ForwardContext:
        """Read the batch. `targets` are labels that the caller has shifted and scores itself."""
        if self.before_next_batch is not None:
            check, self.before_next_batch = self.before_next_batch, None
            check(self, model, arguments)
        if self.watch is None or not self.watch.holds(model):
            self._probe(model)
            self.watch = Watch(model, [])
        inputs, mask, positions = (
            inputs_of(arguments),
            arguments.get("attention_mask"),
            arguments.get("position_ids"),
        )
        caller = ForwardContext(
            model, mask, positions, labelled=targets is not None or arguments.get("labels") is not None
        )
        caller.padding_shows = None if targets is not None else _OWN_LOSS if caller.labelled else NO_LABELS
        every_row = type(kept := arguments.get("logits_to_keep", 0)) is int and kept == 0
        # Where the layout needs nothing from the device, the loss counts its targets itself. Waiting there
        # instead lets the host run ahead through the layers.
        waits = targets is None and (mask is not None or positions is not None)
        if (
            waits
            and caller.labelled
            and every_row
            and "ignore_index" not in arguments
            and self.shift is not None
        ):
            targets, caller.padding_shows = (
                arguments.get("shift_labels") if self.has_usual_loss else None,
                None,
            )
            if targets is None:
                mask, positions, labels = on_host(mask, positions, arguments["labels"])
                targets = F.pad(labels[..., self.shift :], (0, self.shift), value=-100)
        caller.targets = targets
        is_idle = positions is None and (
            self.backbone_path is None or asks_for(model, arguments, "use_cache")
        )
        if inputs is not None and (caller.labelled or not is_idle):
            widths = stand_in.widths(model.get_output_embeddings())
            caller.survey = read_batch_if_plain(
                tuple(inputs.shape[:2]), mask, positions, targets, widths[1] if widths else 2**62
            )
        return caller

    def _deferring(self, model: Any, caller: ForwardContext, has_own_targets: bool) -> Any:
        if self.fuses_loss and not caller.labelled:
            self.stats.slow(
                "full logits are built, because the call has no labels. Pass them, and use the model's loss.",
                False,
            )
        if not (self.fuses_loss and caller.labelled):
            return nullcontext([])
        module = model.get_output_embeddings()
        try:
            forget_changed_classes()
            deferral.prepare(module, self.options)
        except Declined as reason:
            self.stats.slow(f"the loss is not fused, because {reason}.")
            if code_of(class_of(module)).users_functions and crosses_tokens(module):
                caller.padding_shows = "the head mixes tokens, those of the padding too"
            return nullcontext([])
        survey = caller.survey if self.has_usual_loss or has_own_targets else None
        return deferral.deferring(module, self.options.backend, survey)
