"""This module runs a model's own forward, with its layers on our ops and on a layout of our choice.

So all that lies outside the layers is the model's own code: embeddings, positions, the last norm, the head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..block.recompute import Recompute
from ..ops._attention import Segments
from ..rewrite.core.batch_info import BatchInfo
from ..rewrite.core.calls import Arguments, Result, map_output, parameter_names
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

    def __init__(self, modules: list[nn.Module]) -> None:
        """`modules` are all those of the model, which is the first."""
        model, rewrites = modules[0], {module: rewrite_of(module) for module in modules}
        backbones = {module: x for module, x in rewrites.items() if isinstance(x, FusedBackbone)}
        if not any(rewrites.values()):
            raise Declined("the model is not rewritten. Call liger_lightning.apply(model) first")
        if len(backbones) != 1:
            raise Declined("we do not run the model's layers. The report of `apply` says why")
        ((self.backbone, self.fused),) = backbones.items()
        self.fused.watched.refresh(self.backbone)
        if (plan := self.fused.watched.plan) is None:
            raise Declined(f"we do not run the model's layers: {self.fused.watched.declined}")
        self.model, self.modules, self.plan, self.weights = model, modules, plan, HeldWeights()
        self._outer = [module for module, x in rewrites.items() if isinstance(x, FusedModel | FusedWrapper)]
        self._takes_positions = "position_ids" in parameter_names(
            next(filter(is_language_model, rewrites), model)
        )
        self._switches = {name: False for name in _OUTPUTS if getattr(self.backbone.config, name, False)}

    def logits(
        self, ids: Tensor, positions: Tensor, segments: Segments, wanted: Tensor | None = None
    ) -> Tensor:
        """Returns the logits of a flat run of tokens, or of the `wanted` places in it.

        The model's own code gets each token as a row, and builds no mask. Only our ops know the `segments`.
        """
        context = self._context(Layout((len(ids), 1), None, segments), None)
        inputs = {"input_ids": ids[:, None], "attention_mask": blank_mask(ids)}
        inputs |= {"position_ids": positions[:, None]} if self._takes_positions else {}
        return self._run(context, inputs, wanted)[:, 0]

    def usual_logits(self, ids: Tensor, segments: Segments) -> Tensor:
        """Returns the logits of one sequence, for which the model makes its own positions and masks."""
        masks = GivenMasks(BatchInfo.of_rows(np.ones((1, len(ids)), bool)), ids.device)
        context = self._context(Layout((1, len(ids)), None, segments), masks)
        return self._run(
            context, {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}, None
        )[0]

    def _context(self, layout: Layout, masks: GivenMasks | None) -> LayerContext:
        # Nothing is kept for a backward pass. At this level, the MLP of many tokens also runs in tiles.
        options, stats = self.fused.options, Stats(Report())
        return LayerContext(layout, options, stats, Recompute.FULL, masks, convert_linears=self.weights)

    def _run(self, context: LayerContext, inputs: dict[str, Tensor], wanted: Tensor | None) -> Tensor:
        rewrites: dict[nn.Module, Rewrite] = dict.fromkeys(self._outer, original)
        with _rewritten_as(rewrites | {self.backbone: partial(self._run_backbone, context, wanted)}):
            return self.model(**inputs, **self._switches, use_cache=False, return_dict=True).logits

    def _run_backbone(
        self,
        context: LayerContext,
        wanted: Tensor | None,
        backbone: nn.Module,
        /,
        *args: object,
        **kwargs: object,
    ) -> Result:
        arguments, shape = Arguments.of(backbone, args, kwargs), context.layout.shape
        inputs = inputs_of(arguments)
        if inputs is None or inputs.shape[:2] != shape:
            raise Declined("the model adds tokens of its own to a prompt")
        if extras := extra_arguments(arguments):
            raise Declined(f"its layers are given {extras[0]}")
        if not context.layout.segments.replayed:  # peft puts some hooks in place for one forward only.
            self.fused.watched.refresh(backbone)
            if any_watches(self.fused.watched.hooks_in_use):
                raise Declined(HOOKED)
        plan = self.plan if context.masks is None else replace(self.plan, skips_mask=False)
        output = BackboneCall(backbone, plan, context, arguments).run()
        return (
            output
            if wanted is None
            else map_output(lambda x: x[wanted] if x.shape[:2] == shape else x, output)
        )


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
