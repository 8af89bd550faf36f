"""This module holds the clipped policy loss of GRPO and its variants, under TRL's names and defaults."""

import math
from typing import Literal

import torch
from torch import Tensor

from ._outcome import Outcome, require_answers, require_positive


def grpo(
    logprobs: Tensor,
    mask: Tensor,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    reference_logprobs: Tensor | None = None,
    *,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo",
    importance_sampling_level: Literal["token", "sequence"] = "token",
    use_bias_correction_kl: bool = True,
    num_items_in_batch: float | None = None,
    max_completion_length: int | None = None,
) -> Outcome:
    """Returns the loss of group relative policy optimisation. Only `logprobs` gets a gradient.

    `advantages` has one value for each answer. `old_logprobs` are those of the policy that drew the answers,
    which by default is the present one. `beta` weighs the KL divergence from `reference_logprobs`.
    """
    require_answers(logprobs, mask)
    if advantages.shape != mask.shape[:1]:
        raise ValueError(f"advantages has shape {tuple(advantages.shape)}. Give one value for each answer.")
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta={beta} is out of range. Give a number from 0.")
    if beta and reference_logprobs is None:
        raise ValueError(f"beta={beta} weighs a KL term. Give reference_logprobs, or leave beta at 0.")
    epsilon_high = epsilon if epsilon_high is None else epsilon_high
    require_positive(epsilon=epsilon, epsilon_high=epsilon_high)

    own = _log_ratios(logprobs, mask, logprobs if old_logprobs is None else old_logprobs, "old_logprobs")
    if importance_sampling_level == "token":
        ratios, counted = own, mask
    elif importance_sampling_level == "sequence":
        ratios = own.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)
        counted = mask.any(1, keepdim=True)
    else:
        raise ValueError(
            f"importance_sampling_level={importance_sampling_level!r} is unknown. Use 'token' or 'sequence'."
        )

    # Clipping comes before the exponential, whose overflow would turn a clipped token's gradient into NaN.
    gains = advantages.detach()[:, None]
    lowest = math.log1p(-epsilon) if epsilon < 1 else -math.inf
    clipped = torch.where(gains >= 0, ratios.clamp(max=math.log1p(epsilon_high)), ratios.clamp(min=lowest))
    losses = (-gains * clipped.exp()).expand_as(mask)
    totals = {"clip_ratio": (((clipped != ratios) & (gains != 0)).sum(), counted.sum())}

    if reference_logprobs is not None:
        gap = -_log_ratios(logprobs, mask, reference_logprobs, "reference_logprobs")
        kl = (gap.expm1() - gap) * (own.exp() if use_bias_correction_kl else 1)
        totals["kl"] = kl.sum(), mask.sum()
        if beta:
            losses = losses + beta * kl

    divisors = _divisors(mask, loss_type, num_items_in_batch, max_completion_length)
    outcome = Outcome((losses.masked_fill(~mask, 0).sum(1) / divisors).sum())
    for name, (total, count) in totals.items():
        outcome = outcome._with_sum(name, total, count)
    return outcome


def _log_ratios(logprobs: Tensor, mask: Tensor, other: Tensor, name: str) -> Tensor:
    """Returns each token's difference, in fp32 at least. It is 0 outside the mask, whatever stands there."""
    if other.shape != logprobs.shape:
        raise ValueError(f"{name} has shape {tuple(other.shape)}. Give {tuple(logprobs.shape)}.")
    wide = logprobs.to(torch.promote_types(logprobs.dtype, torch.float32))
    return (wide - other.detach()).masked_fill(~mask, 0)


def _divisors(mask: Tensor, loss_type: str, tokens: float | None, length: int | None) -> Tensor | float:
    """Returns what divides each answer's summed loss."""
    if tokens is not None and loss_type != "dapo":
        raise ValueError(f"num_items_in_batch is for loss_type='dapo'. Leave it out for {loss_type!r}.")
    if (length is not None) != (loss_type == "dr_grpo"):
        raise ValueError("Give max_completion_length with loss_type='dr_grpo', and with no other.")
    if length is not None:
        require_positive(max_completion_length=length)
        return len(mask) * length
    if tokens is not None:
        require_positive(num_items_in_batch=tokens)
        return tokens
    if loss_type == "dapo":
        return mask.sum().clamp_min(1)
    if loss_type == "grpo":
        return len(mask) * mask.sum(1).clamp_min(1)
    raise ValueError(f"loss_type={loss_type!r} is unknown. Use 'dapo', 'grpo' or 'dr_grpo'.")
