"""Writes what an export holds beside its weights: the tokenizer, how to generate, and the processor."""

import json
from pathlib import Path

from huggingface_hub import constants
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..config.redaction import redact
from ..data.feed import Feed
from ..model.adapter_start import adapter_file
from ..model.models import find_file
from ..model.spec import ModelSpec
from . import transformers4

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def write(folder: Path, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, feed: Feed) -> None:
    if feed.processor:  # It has the recipe's settings. Its copy of the tokenizer is replaced next.
        feed.processor.processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    drop_secrets(folder / "tokenizer_config.json")
    transformers4.extend_tokenizer_config(folder, tokenizer)
    generation_config(spec, tokenizer, feed).save_pretrained(folder)
    for name, path in _files_to_copy(spec, tokenizer).items():
        (folder / name).write_bytes(path.read_bytes())


def drop_secrets(path: Path) -> None:
    """Takes secret keys out of a JSON config. transformers saves any that the base's own config had."""
    values = json.loads(path.read_bytes())
    public = {key: values[key] for key in redact(values, ("tokenizer",))}
    if len(public) < len(values):
        path.write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")


def generation_config(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, feed: Feed) -> GenerationConfig:
    """Returns the model's own, which also stops on each token that it was taught to end a reply with."""
    settings, end_tokens = spec.settings, [*feed.reply_ends, tokenizer.eos_token_id]
    name = "generation_config.json"
    if settings.pretrained and (path := adapter_file(settings, name) or find_file(settings, name)):
        generation = GenerationConfig.from_pretrained(path.parent)
    else:
        generation = GenerationConfig.from_model_config(spec.base_skeleton.config)
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if not set(end_tokens) <= set(ends):
        generation.eos_token_id = [end for end in dict.fromkeys([*end_tokens, *ends]) if end is not None]
    # transformers loads sampling settings beside `do_sample: false`, but refuses to save them.
    if not generation.do_sample:
        plain = type(generation)()
        for name in ("temperature", "top_p", "top_k", "min_p", "typical_p"):
            setattr(generation, name, getattr(plain, name))
    return generation


def _files_to_copy(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> dict[str, Path]:
    """Finds the processor's files. Building a processor would need packages that training text does not."""
    settings, config = spec.settings, spec.config
    if settings.sees_images or not (source := settings.pretrained_model_name_or_path):
        return {}
    is_wrapper = config.get_text_config() is not config
    names = list(_PROCESSOR_FILES) if is_wrapper or config.sub_configs else []
    if names and not tokenizer.chat_template:  # A processor would prefer it to the one that was trained.
        names.append("chat_template.json")
    found = {name: path for name in names if (path := find_file(settings, name))}
    if is_wrapper and not found and constants.HF_HUB_OFFLINE and not Path(source).is_dir():
        print(f"Notice: the Hub is switched off, and its cache has no processor for {source}", flush=True)
    return found
