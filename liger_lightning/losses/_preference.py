"""These preference losses start from the output of `token_logprobs`.

`logprobs` and `mask` are (answers, length), and the mask marks each answer's own tokens. Where answers come
in pairs, all the chosen ones are first, then the rejected ones in the same order. `reference_logprobs` has
the same shape, or holds each answer's sum; it gets no gradient.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ._outcome import Outcome, require_answers, require_positive


def _sums(logprobs: Tensor, mask: Tensor) -> Tensor:
    require_answers(logprobs, mask)
    return logprobs.masked_fill(~mask, 0).sum(1, dtype=torch.promote_types(logprobs.dtype, torch.float32))


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(1).clamp_min(1)


def _log_ratios(logprobs: Tensor, mask: Tensor, reference: Tensor) -> Tensor:
    if reference.shape == logprobs.shape:
        return _sums(logprobs - reference.detach(), mask)
    sums = _sums(logprobs, mask)
    if reference.shape != sums.shape:
        raise ValueError(
            f"reference_logprobs has shape {tuple(reference.shape)}. Give {tuple(logprobs.shape)}, "
            "or one sum for each answer."
        )
    return sums - reference.detach()


def _pairs(values: Tensor) -> tuple[Tensor, ...]:
    if len(values) % 2:
        raise ValueError(f"There are {len(values)} answers. Give the chosen ones, then as many rejected.")
    return values.chunk(2)


def _margins(rewards: Tensor) -> Tensor:
    return torch.sub(*_pairs(rewards))


def _outcome(loss: Tensor, rewards: Tensor) -> Outcome:
    (chosen, rejected), margins = _pairs(rewards), _margins(rewards)
    return Outcome(loss)._with_means(
        chosen_reward=chosen, rejected_reward=rejected, margin=margins, accuracy=margins > 0
    )


def _with_lm_loss(
    outcome: Outcome, weight: float, logprobs: Tensor, mask: Tensor, tokens: float | None
) -> Outcome:
    total, count = -_pairs(_sums(logprobs, mask))[0].sum(), _pairs(mask)[0].sum()
    if tokens is not None:
        require_positive(lm_tokens=tokens)
    loss = outcome.loss + weight * total / (count.clamp_min(1) if tokens is None else tokens)
    return Outcome(loss, outcome.terms, outcome.counts)._with_sum("lm_loss", total, count)


def dpo(
    logprobs: Tensor,
    mask: Tensor,
    reference_logprobs: Tensor,
    *,
    beta: float = 0.1,
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid",
) -> Outcome:
    """Returns the loss of direct preference optimisation.

    "ipo" takes each answer's mean over its tokens, as TRL's does.
    """
    require_positive(beta=beta)
    ratios = _log_ratios(logprobs, mask, reference_logprobs)
    if loss_type == "sigmoid":
        losses = -F.logsigmoid(beta * _margins(ratios))
    elif loss_type == "hinge":
        losses = F.relu(1 - beta * _margins(ratios))
    elif loss_type == "ipo":
        losses = (_margins(ratios / _lengths(mask)) - 1 / (2 * beta)).square()
    else:
        raise ValueError(f"loss_type={loss_type!r} is unknown. Use 'sigmoid', 'ipo' or 'hinge'.")
    return _outcome(losses.mean(), beta * ratios)


def simpo(logprobs: Tensor, mask: Tensor, *, beta: float = 2.0, gamma: float = 0.5) -> Outcome:
    """Returns SimPO's loss: `beta` times the chosen answer's mean log-probability should lead by `gamma`."""
    require_positive(beta=beta)
    rewards = beta * _sums(logprobs, mask) / _lengths(mask)
    return _outcome(-F.logsigmoid(_margins(rewards) - gamma).mean(), rewards)


def cpo(
    logprobs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    lm_loss_weight: float = 1.0,
    lm_tokens: float | None = None,
) -> Outcome:
    """Returns DPO with no reference, plus the chosen answers' cross-entropy over `lm_tokens` if given."""
    require_positive(beta=beta)
    rewards = beta * _sums(logprobs, mask)
    outcome = _outcome(-F.logsigmoid(_margins(rewards)).mean(), rewards)
    return _with_lm_loss(outcome, lm_loss_weight, logprobs, mask, lm_tokens)


def orpo(
    logprobs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    lm_mask: Tensor | None = None,
    lm_tokens: float | None = None,
) -> Outcome:
    """Returns `beta` times the odds-ratio loss, plus cross-entropy as in `cpo`.

    `lm_mask` may add the prompts.
    """
    require_positive(beta=beta)
    means = _sums(logprobs, mask) / _lengths(mask)
    # An answer that is certain, to the dtype's precision, would have infinite odds.
    log_odds = means - (-torch.expm1(means.clamp(max=-torch.finfo(means.dtype).eps))).log()
    outcome = _outcome(-beta * F.logsigmoid(_margins(log_odds)).mean(), beta * means)
    return _with_lm_loss(outcome, 1.0, logprobs, mask if lm_mask is None else lm_mask, lm_tokens)


def kto(
    logprobs: Tensor,
    mask: Tensor,
    reference_logprobs: Tensor,
    desirable: Tensor,
    kl: Tensor | float,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Outcome:
    """Returns the loss of Kahneman-Tversky optimisation, for single answers that are each `desirable` or not.

    `kl` is the mean log-ratio of answers that were put after another row's prompt. It gets no gradient.
    """
    require_positive(beta=beta, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
    ratios = _log_ratios(logprobs, mask, reference_logprobs)
    if desirable.shape != ratios.shape or desirable.dtype != torch.bool:
        raise ValueError(
            f"`desirable` is {desirable.dtype} {tuple(desirable.shape)}. Give one boolean a row."
        )
    kl = kl.detach() if isinstance(kl, Tensor) else ratios.new_full((), kl)
    if kl.ndim:
        raise ValueError(f"kl has shape {tuple(kl.shape)}. Give its mean.")
    kl = kl.clamp_min(0)
    gains = beta * (ratios - kl)
    losses = torch.where(
        desirable, desirable_weight * (-gains).sigmoid(), undesirable_weight * gains.sigmoid()
    )
    outcome = Outcome(losses.mean())._with_means(kl=kl.expand(len(ratios)))
    for name, rows in (("chosen_reward", desirable), ("rejected_reward", ~desirable)):
        outcome = outcome._with_sum(name, beta * (ratios * rows).sum(), rows.sum())
    return outcome
