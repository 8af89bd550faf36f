"""This module makes the gated delta rule a kind of mixer."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ....block.delta_rule import DeltaRuleMemory
from ....block.memory import LayerWidths
from ..leaf import LeafKind, probed_once
from ..recurrent.probes import in_plain_pytorch
from ..recurrent.strategy import RecurrentStrategy
from . import recognition
from .form import DECAY, DeltaRuleForm


@dataclass(frozen=True)
class FusedDeltaRule(RecurrentStrategy[DeltaRuleForm]):
    """Our convolution, delta rule and gated norm run between the module's own projections."""

    leaf = LeafKind(
        "delta_rule", recognition.is_candidate, probed_once(recognition.recognise), owns_children=True
    )

    @property
    def branch_form(self) -> DeltaRuleForm:
        return self.form

    @staticmethod
    def saved_widths(module: nn.Module) -> LayerWidths | None:
        heads = recognition.heads_of(module)
        if heads is None:
            return None
        convolved, values = sum(heads.widths), heads.widths[2]
        projected = convolved + values + 2 * heads.value_heads
        return LayerWidths(
            0, projected, values, 0, 0, False, mixer=DeltaRuleMemory(convolved, heads.key_size)
        )

    @staticmethod
    def as_defined(model: nn.Module, in_a_probe: bool) -> AbstractContextManager[object]:
        return in_plain_pytorch(filter(recognition.is_candidate, model.modules()), in_a_probe)

    @staticmethod
    def original_rounds_away(
        part: nn.Module, name: str, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]
    ) -> bool:
        """Returns whether a gradient of the decay differs only by the original's rounding.

        Where decays are near 0, the original takes their gradient as the difference of far larger terms.

        So that gradient may differ by one fp32 rounding of the part's largest gradient.
        """
        is_of_the_decay = any(weight in name for weight in (*DECAY, "in_proj_a"))
        if not (is_of_the_decay and any(map(recognition.is_candidate, part.modules()))):
            return False
        largest = max(x.float().norm().item() for own, x in theirs.items() if "gradient" in own)
        gap = (ours[name].float() - theirs[name].float()).norm().item()
        return gap <= torch.finfo(torch.float32).eps * largest
