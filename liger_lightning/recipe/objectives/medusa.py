"""Trains Medusa's heads in a recipe."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import losses
from ..config.parse import Within
from ..config.schema import Model
from ..config.values import Positive
from ..data.feed import IGNORED, Batch
from ..model.models import LanguageModel
from .base import GlobalBatch, Objective, refuse
from .objective_model import ObjectiveModel


class _Residual(nn.Module):
    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, device=device, dtype=dtype)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.linear(x))


class Medusa(Objective):
    @dataclass(kw_only=True)
    class Keys(Objective.Keys):
        decay: Positive | None = None
        heads: Annotated[int, Within("a whole number from 1 to 64", 1, 64)] = 5
        train_backbone: bool | None = None
        heads_weight: Positive | None = None

    def settle(self, model: Model, locate: Callable[[str | None], str | None]) -> None:
        keys, has_adapters = self.keys, model.peft_config is not None
        if keys.train_backbone is None:
            keys.train_backbone = has_adapters
        self.keeps_activations = keys.train_backbone
        if keys.train_backbone:
            keys.heads_weight = keys.heads_weight or 0.2
            return
        refuse(
            has_adapters or keys.heads_weight,
            "`model.peft_config` and `objective.heads_weight` do nothing on a frozen backbone. "
            "Remove them, or set `objective.train_backbone: true`.",
        )

    def hold(self, model: LanguageModel) -> nn.Module:
        holder, weight = ObjectiveModel(model), model.get_output_embeddings().weight
        # FSDP wants one dtype in all that is trained, and adapters may be wider than their base.
        dtype = next(parameter.dtype for parameter in model.parameters() if parameter.requires_grad)
        holder.medusa = heads = nn.ModuleList()
        for _ in range(self.keys.heads):  # Each starts as the model's own head.
            output = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            output.weight = nn.Parameter(weight.detach().to(dtype, copy=True))
            heads.append(nn.Sequential(_Residual(weight.shape[1], device=weight.device, dtype=dtype), output))
        if not self.keys.train_backbone:
            model.requires_grad_(False)
        return holder

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        keys, backend = self.keys, self.context.backend
        with nullcontext() if keys.train_backbone else holder.at_rest():
            inputs, target = holder.read(batch)
        heads: Any = holder.medusa
        weights = [output.weight for _, output in heads]
        hiddens = [block(inputs.hidden.to(weights[0].dtype)) for block, _ in heads]
        outcome = losses.medusa(hiddens, weights, target, backend=backend, **self.given("decay"))
        if not keys.heads_weight:
            return outcome
        total = -losses.token_logprobs(inputs.rows, inputs.head, target, backend=backend).sum()
        count = (target != IGNORED).sum()
        loss = total / count + keys.heads_weight * outcome.loss
        return losses.Outcome(loss, outcome.terms, outcome.counts)._with_sum("lm_loss", total, count)
