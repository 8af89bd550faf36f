"""DPO's loss for the step benchmark. The reference is the model with its adapters off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .workloads import IGNORED, Batch

# At the usual 0.1, rounding to bf16 moves the loss by several percent, and contenders cannot be compared.
BETA = 1e-4


def _logprobs(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(hidden, weight).float()
    return -F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target)


def dpo_loss(family: str) -> Callable[[Any, Batch], Tensor]:
    """Returns the loss of a batch in which each chosen row comes before its rejected one."""
    score: Callable[..., Tensor] = torch.compile(_logprobs) if family == "compile" else _logprobs
    if family == "ours":
        from liger_lightning.losses import token_logprobs

        score = token_logprobs

    def sums(model: Any, batch: Batch) -> Tensor:
        base, inputs = model.get_base_model(), {name: x for name, x in batch.items() if name != "labels"}
        target = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        logprobs = score(base.model(**inputs).last_hidden_state, base.lm_head.weight, target)
        if "cu_seq_lens_q" not in batch:
            return logprobs.sum(1)
        owners = (batch["position_ids"][0] == 0).cumsum(0) - 1  # The rows were unpadded by hand.
        return logprobs.new_zeros(len(batch["cu_seq_lens_q"]) - 1).index_add(0, owners, logprobs[0])

    def loss(model: Any, batch: Batch) -> Tensor:
        with torch.no_grad(), model.disable_adapter():
            reference = sums(model, batch)
        rewards = BETA * (sums(model, batch) - reference)
        return -F.logsigmoid(rewards[::2] - rewards[1::2]).mean()

    return loss
