"""This module decides how the layers run on one batch. `plan_forward` reads no module or tensor."""

from dataclasses import dataclass

from ..core.batch_info import BatchInfo
from ..core.options import Options
from ..core.reasons import Reason
from ..discovery.plans import BackbonePlan


@dataclass(frozen=True)
class Fallback:
    """The backbone's own code runs the call as it is. Its single modules stay fused."""

    reason: Reason
    detail: str = ""

    @property
    def words(self) -> str:
        return self.reason.words(self.detail)


@dataclass(frozen=True)
class Unpack:
    """Each packed example gets a row of its own, and that batch is planned anew."""

    keeps_padding: bool


@dataclass(frozen=True)
class ForwardPlan:
    """We run the layers, on the real tokens alone unless `keeps_padding` says why not.

    Only a packed batch keeps its padding here. Its mixers then run their own code, with masks that part the
    examples. With `may_defer`, the call `restores` only in case its own code uses inputs that no probe has
    seen on the hidden states. Deferring the layers shows whether it does.
    """

    skips_mask: bool = False
    validates_mask: bool = False
    restores: bool = False
    keeps_padding: Fallback | None = None
    may_defer: bool = False


@dataclass(frozen=True)
class CallInfo:
    """It holds what matters of a call of a backbone, beside its batch.

    Attributes:
        obstacle: Why the call must stay as it is, whatever the batch.
        not_recognised: Why the model has no plan that serves this call, if it has none.
        needs_whole_batch: What inside the layers may see their shape or their padding.
        pads_are_read: What may read the output at pad positions, before it could be computed on demand.
        has_built_mask: A wrapper has built the mask, which may be another than the causal one.
        has_square_masks: The backbone gives its layers masks with a row for each query.
        has_extra_inputs: There are inputs that no probe has seen, such as an image's features.
        is_audited: `verify` is running, and needs the original's masks.
    """

    obstacle: Fallback | None = None
    not_recognised: str = ""
    needs_whole_batch: Fallback | None = None
    pads_are_read: Reason | None = None
    has_built_mask: bool = False
    has_square_masks: bool = True
    has_extra_inputs: bool = False
    is_audited: bool = False


def plan_forward(
    model: BackbonePlan | None, batch: BatchInfo, call: CallInfo, options: Options
) -> ForwardPlan | Unpack | Fallback:
    if batch.jumps:
        return Fallback(Reason.POSITIONS_JUMP)
    if call.obstacle is not None:
        return call.obstacle
    model = None if call.not_recognised else model
    keeps_padding = _why_padding_stays(model, batch, call, options) if batch.padded else None
    if batch.packed and not call.has_built_mask and not _parts_examples(model, call, bool(keeps_padding)):
        return Unpack(bool(keeps_padding))
    if model is None:
        return Fallback(Reason.NOT_RECOGNISED, call.not_recognised)
    if not batch.packed:
        whole = call.needs_whole_batch
        if whole is not None and whole.reason is Reason.LAYERS_HOOKED:
            return whole
        if keeps_padding is not None:
            return keeps_padding
    validates_mask = call.has_built_mask or model.validates_masks or call.has_extra_inputs
    return ForwardPlan(
        skips_mask=model.skips_mask and not (validates_mask or call.is_audited or keeps_padding),
        validates_mask=validates_mask,
        restores=model.restores or call.has_extra_inputs,
        keeps_padding=keeps_padding,
        may_defer=call.has_extra_inputs and model.hands_on_only_states and not call.is_audited,
    )


def plan_share(model: BackbonePlan | None, call: CallInfo, options: Options) -> ForwardPlan | Fallback:
    """Plans one rank's share of a batch. No other code can run that, so a `Fallback` is a refusal."""
    if obstacle := call.obstacle or call.needs_whole_batch:
        return obstacle
    if model is None:
        return Fallback(Reason.NOT_RECOGNISED, call.not_recognised)
    if not options.unpad:
        return Fallback(Reason.UNPAD_OFF)
    if call.pads_are_read in (Reason.OWN_LOSS, Reason.HEAD_MIXES):
        return Fallback(Reason.LOSS_NOT_A_MEAN)
    if not model.has_only_attention:
        return Fallback(Reason.OTHER_MIXER, "a mixer")
    sees_rows = model.restores or model.right_only or model.counts_columns or not model.skips_mask
    if sees_rows or call.has_built_mask or call.has_extra_inputs:
        return Fallback(Reason.NEEDS_WHOLE_ROWS)
    return ForwardPlan(skips_mask=True)


def _why_padding_stays(
    model: BackbonePlan | None, batch: BatchInfo, call: CallInfo, options: Options
) -> Fallback | None:
    if not options.unpad:
        return Fallback(Reason.UNPAD_OFF)
    if call.needs_whole_batch is not None:
        return call.needs_whole_batch
    if batch.pad_predicts:
        return Fallback(Reason.PAD_PREDICTS)
    if model is not None and model.right_only and not batch.padded_on_the_right:
        return Fallback(Reason.LEFT_PADDING)
    if options.unpad != "always" and call.pads_are_read is not None:
        return Fallback(call.pads_are_read)
    return None


def _parts_examples(model: BackbonePlan | None, call: CallInfo, keeps_padding: bool) -> bool:
    """Returns whether packed examples can stay in their rows, and still not see each other."""
    if model is None or not model.skips_mask or model.counts_columns:
        return False
    if model.validates_masks or call.has_extra_inputs or call.is_audited:
        return False
    return not keeps_padding or (call.has_square_masks and model.has_only_attention)
