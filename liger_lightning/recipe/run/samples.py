"""Samples what the model answers to a recipe's prompts, as training goes on."""

from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..config.schema import Generate
from ..generation import is_rewritten, left_padded, sample_replies
from ..model.placed import PlacedModel
from ..objectives.objective_model import ObjectiveModel
from ..prompts import encode_prompts, generate_options

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # These are transformers' defaults.
_SERVED = {"do_sample", "max_new_tokens", "max_length", "bos_token_id", "eos_token_id", "pad_token_id"}
_SERVED |= {"cache_implementation", "transformers_version", "_from_model_config"}
_NEUTRAL = {"repetition_penalty": 1, "num_beams": 1, "use_cache": True}
_NEUTRAL |= {"output_attentions": False, "output_hidden_states": False}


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
        placement, pad = self._trainee.placement, self._tokenizer.eos_token_id
        inputs, width = left_padded(prompts, pad, placement.ranks.device), max(map(len, prompts))
        model = module.model if isinstance(module, ObjectiveModel) else module
        ends = torch.tensor(self._generation.eos_token_id).flatten().tolist()
        options = generate_options(self._settings)
        sampling = _for_our_sampler(self._generation, options)
        if sampling is not None and is_rewritten(model) and not placement.is_sharded:
            count = options["max_new_tokens"] or options["max_length"] - width
            return sample_replies(model, inputs, max_new_tokens=count, eos_token_id=ends, **sampling)
        written = model.generate(
            **inputs,
            generation_config=self._generation,
            pad_token_id=pad,
            synced_gpus=placement.is_sharded,
            **options,
        )
        replies = written[:, width:].tolist()
        return [
            ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), None)] for ids in replies
        ]


def _for_our_sampler(generation: GenerationConfig, options: dict[str, Any]) -> dict[str, float] | None:
    """Returns the arguments that sample as transformers would, or None if only it has one of the settings."""
    own = {key: x for key, x in generation.to_diff_dict().items() if x is not None and key != "use_cache"}
    settings = own | options
    if any(key not in (*_SAMPLING, *_SERVED) and _NEUTRAL.get(key) != x for key, x in settings.items()):
        return None
    if not settings.get("do_sample"):
        return {"temperature": 0}
    return {key: settings.get(key, default) for key, default in _SAMPLING.items()}
