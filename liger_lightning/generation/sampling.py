"""This module turns logits into tokens, on their device and with no wait for it.

The random numbers are drawn ahead, two for each token. So a row's tokens do not depend on the rows that run
beside it, and a CUDA graph needs no generator.
"""

from dataclasses import dataclass
from numbers import Integral, Real

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..ops._backend import use_triton

# A draw picks a run of this many tokens, and then one of them. Both running sums are short and in float64.
_RUN = 512
# Logits are divided in fp32, where a temperature far outside these would be 0 or infinite, and give NaN.
_COLDEST, _HOTTEST = 1e-30, 1e30


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name}={value!r} is out of range. Give a whole number from {least}.")


@dataclass(frozen=True)
class Sampling:
    """The temperature applies first, then `top_k`, then `top_p`. Tokens that tie with one that stays stay."""

    temperature: float
    top_p: float
    top_k: int

    def __post_init__(self) -> None:
        given = self.temperature
        if not (isinstance(given, Real) and (given == 0 or _COLDEST <= given <= _HOTTEST)):
            raise ValueError(
                f"temperature={given!r} is out of range. Give a number from {_COLDEST} to {_HOTTEST}, "
                "or 0 for greedy."
            )
        if not (isinstance(self.top_p, Real) and 0 <= self.top_p <= 1):
            raise ValueError(f"top_p={self.top_p!r} is out of range. Give a number from 0 to 1.")
        require_count("top_k", self.top_k, 0)

    def draw(self, rows: int, steps: int, generator: torch.Generator | None) -> Tensor:
        """Returns the random numbers for each row's tokens. Greedy decoding takes none from the generator."""
        if not self.temperature:
            return torch.zeros((rows, steps, 2), dtype=torch.float64, device="cpu")
        device = "cpu" if generator is None else generator.device
        return torch.rand((rows, steps, 2), dtype=torch.float64, device=device, generator=generator)

    def choose(self, logits: Tensor, draws: Tensor, backend: str = "torch") -> tuple[Tensor, Tensor]:
        """Returns each row's token, and its log-probability before `top_k` and `top_p` cut any off."""
        if self.temperature and self.top_p == 1 and not self.top_k and use_triton(backend, logits):
            return kernels.sampling.choose(logits, draws, self.temperature, _RUN)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scores = logits - logits.amax(1, keepdim=True)
        if self.temperature not in (0, 1):
            scores /= self.temperature
        weights = scores.exp()
        total = weights.sum(1)
        if self.temperature:
            runs = F.pad(self._cut(weights), (0, -weights.shape[1] % _RUN)).unflatten(1, (-1, _RUN))
            run = _pick(runs.sum(2), draws[:, 0])
            inside = _pick(runs.gather(1, run[:, None, None].expand(-1, 1, _RUN))[:, 0], draws[:, 1])
            tokens = (run * _RUN + inside).clamp_max(weights.shape[1] - 1)
        else:
            tokens = logits.argmax(1)
        return tokens, (scores.gather(1, tokens[:, None])[:, 0] - total.log()).float()

    def _cut(self, weights: Tensor) -> Tensor:
        has_top_k = 0 < self.top_k < weights.shape[1]
        if not has_top_k and self.top_p == 1:
            return weights
        falling = (weights.topk(self.top_k) if has_top_k else weights.sort(descending=True)).values
        least = falling[:, -1:]
        if self.top_p < 1:
            total = weights.masked_fill(weights < least, 0).sum(1, keepdim=True, dtype=torch.float64)
            short = (falling.cumsum(1, dtype=torch.float64) < self.top_p * total).sum(1, keepdim=True)
            least = falling.gather(1, short.clamp_max(falling.shape[1] - 1))
        return weights.masked_fill(weights < least, 0)


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    """Returns a column of each row, with a chance in proportion to its weight. NaN gives column 0."""
    sums = weights.cumsum(1, dtype=torch.float64)
    return (sums <= draws[:, None] * sums[:, -1:]).sum(1).clamp_max(weights.shape[1] - 1)
