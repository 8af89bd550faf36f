"""These preference, policy, distillation and multi-head losses never hold full logits."""

from ..ops._head import Head, TopK
from ._distillation import distill, divergence
from ._grpo import grpo
from ._logprobs import token_logprobs
from ._medusa import medusa
from ._outcome import Outcome
from ._preference import cpo, dpo, kto, orpo, simpo

__all__ = [
    "Head",
    "Outcome",
    "TopK",
    "cpo",
    "distill",
    "divergence",
    "dpo",
    "grpo",
    "kto",
    "medusa",
    "orpo",
    "simpo",
    "token_logprobs",
]
