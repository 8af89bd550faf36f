"""The rewrite of a language model's own forward: read the batch, give the layers a layout, defer the head."""

import inspect
import warnings
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import head, recompute, stand_in
from .layout import Carrier
from .options import Options
from .patch import original
from .probe import Declined
from .report import Report
from .stack import Stack
from .survey import Survey, survey

# Arguments whose meaning we know. Any other one, unless it is None or False, may change what attention does.
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels"),
    *("return_dict", "logits_to_keep", "num_items_in_batch", "output_hidden_states"),
}
# Collators that pack rows send these beside `position_ids`, with the same meaning.
_PACKING_HINTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_CACHES = ("cache", "past_key_values", "cache_params")


def is_candidate(module: Any) -> bool:
    if not hasattr(type(module), "get_output_embeddings"):
        return False
    return (
        "labels" in inspect.signature(type(module).forward).parameters
        and module.get_output_embeddings() is not None
    )


class FusedModel:
    def __init__(
        self, model: Any, options: Options, report: Report, stack: Stack | None, fuses_loss: bool
    ) -> None:
        self.options, self.report, self.stack, self.fuses_loss = options, report, stack, fuses_loss
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        self.names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
        calls_it = code is not None and "loss_function" in code.co_names
        # Which positions are scored is known ahead only under the usual loss.
        self.usual_loss = (
            model.loss_function if calls_it and head.predicts_next_token(model.loss_function) else None
        )
        self.fused_losses = 0
        self.before_next_batch: Any = None
        # Set by a wrapper that keeps the labels from the model. Their mean loss becomes the output's.
        self.targets_to_score: Tensor | None = None
        self.warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"liger_lightning: {message}", stacklevel=2)

    @torch._disable_dynamo
    def __call__(self, model: Any, /, *args: Any, liger_targets: Tensor | None = None, **kwargs: Any) -> Any:
        """`liger_targets` stands for labels, shifted, that the caller is going to score itself."""
        if len(args) > len(self.names) or kwargs.keys() & self.names[: len(args)]:
            return original(model, *args, **kwargs)
        kwargs = dict(zip(self.names, args, strict=False)) | kwargs
        to_score, self.targets_to_score = self.targets_to_score, None
        targets = liger_targets if to_score is None else to_score
        labelled = kwargs.get("labels") is not None or targets is not None
        if not labelled and _is_cached(kwargs):
            return original(model, **kwargs)
        batch = self.prepare(model, kwargs, labelled, targets)
        with self._deferring(model, batch) if labelled and self.fuses_loss else nullcontext([]) as calls:
            output = original(model, **kwargs)
            if to_score is not None:
                total = F.cross_entropy(output.logits.flatten(0, 1), to_score.flatten(), reduction="sum")
                output["loss"] = total / (to_score != -100).sum().clamp_min(1)
        for call in calls:
            if call.built_for is not None:
                self.warn_once(
                    f"the model's forward needs full logits for {call.built_for}, so they were built."
                )
            self.fused_losses += call.built_for is None
        return output

    def prepare(
        self, model: Any, kwargs: dict[str, Any], labelled: bool, targets: Tensor | None
    ) -> Survey | None:
        """Read the batch, and change `kwargs` so that the layers take its layout."""
        if self.before_next_batch is not None:
            check, self.before_next_batch = self.before_next_batch, None
            check(model, kwargs)
        # Before the wait, while the GPU is busy.
        watched = self.stack is not None and self.stack.is_watched(model)
        batch = self._survey(model, kwargs, labelled, targets)
        if batch is not None:
            if (
                (labelled or batch.packed)
                and not (batch.jumps or _is_cached(kwargs))
                and "use_cache" in self.names
            ):
                kwargs["use_cache"] = False
            self._lay_out(model, kwargs, batch, labelled, watched)
        return batch

    def _deferring(self, model: Any, batch: Survey | None) -> Any:
        module = model.get_output_embeddings()
        try:
            head.prepare(module)
        except Declined as reason:
            self.warn_once(f"the loss is not fused, because {reason}.")
            return nullcontext([])
        return head.deferring(module, self.options.backend, None if batch is None else batch.targets)

    def _survey(
        self, model: Any, kwargs: dict[str, Any], labelled: bool, targets: Tensor | None
    ) -> Survey | None:
        inputs, mask, positions = _inputs(kwargs), kwargs.get("attention_mask"), kwargs.get("position_ids")
        if inputs is None or inputs.ndim < 2 or not inputs.numel() or inputs.is_meta:
            return None
        shape = inputs.shape[0], inputs.shape[1]
        if mask is not None and getattr(mask, "shape", None) != shape:
            return None
        if positions is not None and positions.shape not in (shape, (1, shape[1])):
            return None
        returns_cache = kwargs.get("use_cache") is None and _configured(model, "use_cache")
        if not labelled and (self.stack is None or (returns_cache and positions is None)):
            return None
        every_row = type(kept := kwargs.get("logits_to_keep", 0)) is int and kept == 0
        # Where the layout needs nothing from the device, the loss counts its targets itself. Waiting there
        # instead lets the host run ahead through the layers.
        waits = targets is None and (mask is not None or positions is not None)
        if waits and labelled and every_row and "ignore_index" not in kwargs and self._has_usual_loss(model):
            targets = kwargs.get("shift_labels")
            targets = F.pad(kwargs["labels"][..., 1:], (0, 1), value=-100) if targets is None else targets
            targets = targets if targets.shape == shape else None
        widths = stand_in.widths(model.get_output_embeddings())
        return survey(shape, mask, positions, targets, widths[1] if widths else 0)

    def _has_usual_loss(self, model: Any) -> bool:
        return self.usual_loss is not None and model.loss_function is self.usual_loss

    def _lay_out(
        self, model: Any, kwargs: dict[str, Any], batch: Survey, labelled: bool, watched: bool
    ) -> None:
        """Replace the mask in `kwargs` by a layout, where that changes no result."""
        if self.stack is None and not (self.options.unpad or self.options._fuses_blocks):
            return
        obstacle = self._obstacle(model, kwargs, batch)
        if obstacle is not None:
            if batch.packed:
                self.warn_once(f"packed examples may attend to each other, because {obstacle}.")
            elif labelled and self.stack is not None:
                self.warn_once(f"layers run unfused and on their padding, because {obstacle}.")
            return
        assert self.stack is not None
        padding_shows = _why_padding_shows(model, kwargs, batch, watched)
        if not batch.packed and (watched or (batch.padded and padding_shows)):
            if labelled:
                self.warn_once(f"layers run unfused and on their padding, because {padding_shows}.")
            return
        if batch.pad_predicts:
            self.warn_once("a packed row has a target that is predicted from padding. Set its label to -100.")
        drop = self.options.unpad and not padding_shows
        if batch.has_holes and not drop and not batch.packed:
            return
        inputs = _inputs(kwargs)
        assert inputs is not None
        layout = self.stack.layout(model, batch, drop or batch.has_holes, inputs.device)
        kwargs["attention_mask"] = Carrier.of(layout)
        if layout.recompute and torch.is_grad_enabled():
            self._note_choice(recompute.describe(layout.recompute))

    def _obstacle(self, model: Any, kwargs: dict[str, Any], batch: Survey) -> str | None:
        if self.stack is None:
            return "this model's layers were not recognised"
        if batch.jumps:
            return "position_ids break off to something other than 0"
        if kwargs.get("use_cache") is None and _configured(model, "use_cache"):
            return "a cache is expected"
        if kwargs.get("output_attentions") is None and _configured(model, "output_attentions"):
            return "the config asks for attention weights"
        known = _UNDERSTOOD | _PACKING_HINTS if kwargs.get("position_ids") is not None else _UNDERSTOOD
        for name, value in kwargs.items():
            if name not in known and value is not None and (value is not False or name == "is_causal"):
                return f"the call has the argument {name}"
        return self.stack.obstacle(model)

    def _note_choice(self, choice: str) -> None:
        notes = self.report.notes
        if choice not in notes:
            notes[:] = [*(note for note in notes if not note.startswith("recompute='auto' chose")), choice]


def _is_cached(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("use_cache")) or any(kwargs.get(name) is not None for name in _CACHES)


def _configured(model: nn.Module, name: str) -> Any:
    return getattr(getattr(model, "config", None), name, False)


def _inputs(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]


def _why_padding_shows(model: nn.Module, kwargs: dict[str, Any], batch: Survey, watched: bool) -> str | None:
    """What may depend on the values at pad positions."""
    if watched:
        return "a hook watches them"
    hidden_states = kwargs.get("output_hidden_states")
    if _configured(model, "output_hidden_states") if hidden_states is None else hidden_states:
        return "hidden states are asked for"
    if batch.targets is None:
        return "the loss is not the usual next-token one"
    if batch.pad_predicts:
        return (
            "a target is predicted from a pad position. Set to -100 the labels of the padding, and that of "
            "a left-padded row's first token"
        )
    return None
