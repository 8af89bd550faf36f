"""Samples what the model answers to a recipe's prompts, as training goes on."""

from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..config.schema import Generate
from ..model.placed import PlacedModel
from ..objectives.objective_model import ObjectiveModel
from ..prompts import encode_prompts, generate_options


class ReplySampler:
    def __init__(
        self,
        settings: Generate,
        tokenizer: PreTrainedTokenizerBase,
        generation: GenerationConfig,
        trainee: PlacedModel,
        seed: int,
    ) -> None:
        self._settings, self._tokenizer, self._generation = settings, tokenizer, generation
        self._trainee, self._seed = trainee, seed

    def sample(self) -> list[dict[str, str]]:
        """Returns the samples. Every rank calls this if the model is sharded, and otherwise one."""
        placement = self._trainee.placement
        prompts, samples = encode_prompts(self._settings, self._tokenizer), []
        size, device = self._settings.batch_size or len(prompts), placement.ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), placement.autocast():
            torch.manual_seed(self._seed)  # So that samples of two steps differ only by what was learnt.
            for start in range(0, len(prompts), size):
                part = prompts[start : start + size]
                replies = self._trainee.at_rest(partial(self._reply, prompts=part))
                for pair in zip(part, replies, strict=True):
                    samples.append(
                        dict(zip(("prompt", "reply"), map(self._tokenizer.decode, pair), strict=True))
                    )
        return samples

    def _reply(self, module: Any, prompts: list[list[int]]) -> list[list[int]]:
        placement, width, pad = self._trainee.placement, max(map(len, prompts)), self._tokenizer.eos_token_id
        inputs = {
            "input_ids": [[pad] * (width - len(ids)) + ids for ids in prompts],
            "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts],
        }
        model = module.model if isinstance(module, ObjectiveModel) else module
        written = model.generate(
            **{name: torch.tensor(rows, device=placement.ranks.device) for name, rows in inputs.items()},
            generation_config=self._generation,
            pad_token_id=pad,
            synced_gpus=placement.is_sharded,
            **generate_options(self._settings),
        )
        ends = torch.tensor(self._generation.eos_token_id).flatten().tolist()
        replies = written[:, width:].tolist()
        return [
            ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), None)] for ids in replies
        ]
