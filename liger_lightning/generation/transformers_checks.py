"""This module finds out where transformers' `generate` would give other logits than the model's forward."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..ops._precision import matmul_dtype
from ..rewrite.core.patch import rewrite_of
from ..rewrite.runtime.backbone import FusedBackbone
from .evidence import PROBED_TOKENS, agree, distance, probe_ids, steady_positions
from .general import plain_logits, through_transformers
from .request import Request
from .sampling import Sampling

_CHOSEN, _STEPS = 11, 3
# A cached step rounds otherwise than a forward. These distances are well past that, in 32 bits and in fewer.
_PAST_FINE_ROUNDING, _PAST_COARSE_ROUNDING = 0.01, 0.1


@dataclass(frozen=True)
class _Recording(Sampling):
    """It notes the first row's logits, and always chooses the same token."""

    seen: list[Tensor] = field(default_factory=list)

    def choose(self, logits: Tensor, draws: Tensor, backend: str = "torch") -> tuple[Tensor, Tensor]:
        self.seen.append(logits[0].clone())
        return torch.full_like(draws[:, 0], _CHOSEN % logits.shape[1], dtype=torch.long), draws[:, 0]


def _first_logits(model: nn.Module, request: Request, prompts: list[Tensor], steps: int) -> Tensor:
    recording, draws = _Recording(0, 1, 0), request.draws.new_zeros((len(prompts), steps, 2))
    through_transformers(model, Request(prompts, 1, recording, draws, request.ends[:0]), in_step=False)
    return torch.stack(recording.seen[:steps])


def planned_for_left_padding(modules: list[nn.Module], request: Request) -> bool | None:
    """Returns whether it is known to be harmless, or None if only a probe can tell. It runs no forward."""
    # Llama 4 scales queries by their column, but only past thousands of them.
    if any(getattr(module, "attn_temperature_tuning", False) for module in modules):
        return False
    if max(map(len, request.prompts)) + request.steps > steady_positions(modules):
        return False  # The longest row would change the others' RoPE.
    plans = [x.watched.plan for x in map(rewrite_of, modules) if isinstance(x, FusedBackbone)]
    if len(plans) != 1 or (plan := plans[0]) is None:
        return None
    return not (plan.right_only or plan.counts_columns or plan.validates_masks)


def takes_left_padding(modules: list[nn.Module], request: Request) -> bool:
    """Returns whether a short prompt keeps its logits when it is padded as far as the longest."""
    if planned_for_left_padding(modules, request) is False:
        return False
    model, short = modules[0], request.prompts[0][: PROBED_TOKENS // 2]
    long = max(*request.prompts, short.repeat(PROBED_TOKENS)[:PROBED_TOKENS], key=len)
    try:
        return agree(model, *(_first_logits(model, request, x, 2) for x in ([short], [short, long])))
    except torch.OutOfMemoryError:
        return False


def has_wrong_cache(model: nn.Module, request: Request) -> bool:
    """Returns whether cached steps disagree with a forward. It refuses a model that no sampler can follow."""
    prompts = probe_ids(model, "cpu").view(2, -1)
    cached = _first_logits(model, request, list(prompts), _STEPS)
    reply = torch.full((_STEPS - 1,), _CHOSEN % cached.shape[1], device="cpu")
    ids = torch.cat([prompts[0], reply])[None].to(request.device)
    # Asking for a cache keeps a rewritten model on its own code and out of FP8, as the steps were.
    whole = plain_logits(model, ids, use_cache=True)[0, -_STEPS:]
    is_fine = all(matmul_dtype(weight).itemsize >= 4 for weight in model.parameters())
    limit = _PAST_FINE_ROUNDING if is_fine else _PAST_COARSE_ROUNDING
    if not distance(whole, cached) > limit:  # Logits that hold NaN get their own error later.
        return False
    ids[0, 1 - _STEPS :] = prompts[1, : _STEPS - 1]
    if distance(whole[:1], plain_logits(model, ids, use_cache=True)[0, -_STEPS:][:1]) > limit:
        raise TypeError(
            f"generate needs a causal language model, and {type(model).__name__}'s logits at a token depend "
            "on the tokens after it. Use its own `generate`."
        )
    return True
