"""Generates replies to prompts, through transformers' `generate`."""

from collections.abc import Callable, Collection, Mapping
from itertools import takewhile

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

from .model.models import LanguageModel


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
    width, pad = max(map(len, prompts)), min(ends)
    inputs = {
        "input_ids": [[pad] * (width - len(ids)) + ids for ids in prompts],
        "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts],
    }
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    # The model's own settings, such as a repetition penalty, would fill in whatever is not given.
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    model.generation_config = inner.generation_config = GenerationConfig()
    written = model.generate(
        **{name: torch.tensor(rows, device=model.device) for name, rows in inputs.items()},
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(ends),
        pad_token_id=pad,
        use_cache=True,
        streamer=on_token and _Streamer(on_token, ends),
        **sampling,
        **(image_inputs or {}),
    )
    return [list(takewhile(lambda token: token not in ends, row)) for row in written[:, width:].tolist()]
