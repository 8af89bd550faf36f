"""This module runs a model's own forward, with its layers on our ops and on a layout of our choice.

So all that lies outside the layers is the model's own code: embeddings, positions, the last norm, the head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..block.recompute import Recompute
from ..rewrite.core.calls import Arguments, Result, parameter_names
from ..rewrite.core.declined import Declined
from ..rewrite.core.forward_context import inputs_of
from ..rewrite.core.hooks import any_watches
from ..rewrite.core.layer_context import LayerContext, blank_mask
from ..rewrite.core.layout import Layout
from ..rewrite.core.masks import GivenMasks
from ..rewrite.core.patch import Rewrite, original, patch_of, rewrite_of
from ..rewrite.core.report import Report
from ..rewrite.core.stats import Stats
from ..rewrite.runtime.backbone import FusedBackbone
from ..rewrite.runtime.backbone_call import BackboneCall
from ..rewrite.runtime.call_info import extra_arguments
from ..rewrite.runtime.model import FusedModel, FusedWrapper, is_language_model
from .held_weights import HeldWeights

HOOKED = "a hook looks at what goes on inside its layers. Remove the hook"
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Passes:
    """It serves one call of `generate`. It raises `Declined` for a model whose layers we do not run."""

    def __init__(self, model: nn.Module) -> None:
        rewrites = {module: rewrite_of(module) for module in model.modules()}
        backbones = {module: x for module, x in rewrites.items() if isinstance(x, FusedBackbone)}
        if not any(rewrites.values()):
            raise Declined("the model is not rewritten. Call liger_lightning.apply(model) first")
        if len(backbones) != 1:
            raise Declined("we do not run the model's layers. The report of `apply` says why")
        ((self.backbone, self.fused),) = backbones.items()
        self.fused.watched.refresh(self.backbone)
        if (plan := self.fused.watched.plan) is None:
            raise Declined(f"we do not run the model's layers: {self.fused.watched.declined}")
        self.model, self.plan, self._weights = model, plan, HeldWeights()
        self._outer = [module for module, x in rewrites.items() if isinstance(x, FusedModel | FusedWrapper)]
        self._takes = parameter_names(next(filter(is_language_model, rewrites), model))
        self._switches = {name: False for name in _OUTPUTS if getattr(self.backbone.config, name, False)}

    def last_logits(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """Returns the logits of each row's last column."""
        more = {"logits_to_keep": 1} if "logits_to_keep" in self._takes and ids.shape[1] > 1 else {}
        return self.logits(ids, positions, layout, **more)[:, -1]

    def logits(self, ids: Tensor, positions: Tensor, layout: Layout, **more: int) -> Tensor:
        """The model builds no mask. Only `layout` says which tokens see each other."""
        placed = {"position_ids": positions} if "position_ids" in self._takes else {}
        return self._run(layout, None, input_ids=ids, attention_mask=blank_mask(ids), **placed, **more)

    def usual_logits(self, ids: Tensor, layout: Layout, masks: GivenMasks) -> Tensor:
        """The model makes its own positions and masks, as it does in training, and the masks are obeyed."""
        return self._run(layout, masks, input_ids=ids, attention_mask=torch.ones_like(ids))

    def _run(self, layout: Layout, masks: GivenMasks | None, **inputs: object) -> Tensor:
        # Nothing is kept for a backward pass. At this level, a long prompt's MLP also runs in tiles.
        context = LayerContext(
            layout, self.fused.options, Stats(Report()), Recompute.FULL, masks, convert_linears=self._weights
        )
        rewrites: dict[nn.Module, Rewrite] = dict.fromkeys(self._outer, original)
        with _rewritten_as(rewrites | {self.backbone: partial(self._run_backbone, context)}):
            return self.model(**inputs, **self._switches, use_cache=False, return_dict=True).logits

    def _run_backbone(
        self, context: LayerContext, backbone: nn.Module, /, *args: object, **kwargs: object
    ) -> Result:
        arguments = Arguments.of(backbone, args, kwargs)
        inputs = inputs_of(arguments)
        if inputs is None or inputs.shape[:2] != context.layout.shape:
            raise Declined("the model adds tokens of its own to a prompt")
        if extras := extra_arguments(arguments):
            raise Declined(f"its layers are given {extras[0]}")
        if not context.layout.segments.replayed:  # peft puts some hooks in place for one forward only.
            self.fused.watched.refresh(backbone)
            if any_watches(self.fused.watched.hooks_in_use):
                raise Declined(HOOKED)
        if "logits_to_keep" in arguments:  # Some backbones would cut the rows short between two layers.
            arguments = arguments.changed({"logits_to_keep": 0})
        plan = self.plan if context.masks is None else replace(self.plan, skips_mask=False)
        return BackboneCall(backbone, plan, context, arguments).run()


@contextmanager
def _rewritten_as(rewrites: dict[nn.Module, Rewrite]) -> Iterator[None]:
    patches = [(patch, patch.rewrite, new) for module, new in rewrites.items() if (patch := patch_of(module))]
    try:
        for patch, _, new in patches:
            patch.rewrite = new
        yield
    finally:
        for patch, old, _ in patches:
            patch.rewrite = old
