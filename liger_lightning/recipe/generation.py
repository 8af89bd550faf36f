"""Generates replies to prompts: with our sampler, or through transformers for images and for streaming."""

from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

from ..generation.sampler import generate
from ..rewrite.core.patch import patch_of
from .errors import RecipeError
from .model.models import LanguageModel


def is_rewritten(model: nn.Module) -> bool:
    return any(map(patch_of, model.modules()))


def left_padded(prompts: list[list[int]], pad: int, device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, prompts))
    inputs = {
        "input_ids": [[pad] * (width - len(ids)) + ids for ids in prompts],
        "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts],
    }
    return {name: torch.tensor(rows, device=device) for name, rows in inputs.items()}


def sample_replies(model: nn.Module, inputs: dict[str, Tensor], **options: Any) -> list[list[int]]:
    """Returns each reply of our sampler, with the token that ended it."""
    try:
        tokens, mask, _ = generate(model, **inputs, **options)
    except FloatingPointError as error:
        raise RecipeError(str(error)) from None
    return [row[:length] for row, length in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True)]


class _Streamer(BaseStreamer):
    def __init__(self, on_token: Callable[[int], None], ends: Collection[int]) -> None:
        self._on_token, self._ends = on_token, ends

    def put(self, value: Tensor) -> None:
        is_prompt = value.ndim == 2
        if not is_prompt and (token := int(value[0])) not in self._ends:
            self._on_token(token)

    def end(self) -> None:
        """Does nothing, since no token is held back."""


def generate_replies(
    model: LanguageModel,
    prompts: list[list[int]],
    ends: Collection[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    on_token: Callable[[int], None] | None = None,
    image_inputs: Mapping[str, Tensor] | None = None,
) -> list[list[int]]:
    """Returns each reply without the token that ended it, so one of `max_new_tokens` was cut off.

    Temperature 0 is greedy. `on_token` gets the tokens of a single reply as they come.
    """
    pad = min(ends)
    inputs = left_padded(prompts, pad, model.device)
    limits = {"max_new_tokens": max_new_tokens, "eos_token_id": sorted(ends)}
    if on_token is None and not image_inputs and is_rewritten(model):
        replies = sample_replies(model, inputs, temperature=temperature, **limits)
    else:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        # The model's own settings, such as a repetition penalty, would fill in whatever is not given.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        model.generation_config = inner.generation_config = GenerationConfig()
        written = model.generate(
            **inputs,
            **limits,
            pad_token_id=pad,
            use_cache=True,
            streamer=on_token and _Streamer(on_token, ends),
            **sampling,
            **(image_inputs or {}),
        )
        replies = written[:, inputs["input_ids"].shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in ends, row)) for row in replies]
