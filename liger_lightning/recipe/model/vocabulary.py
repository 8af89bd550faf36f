"""Gives embeddings, and LoRA on them, to the tokenizer's tokens that the model was not trained with."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config.data import Tokenizer
from ..config.parse import Notices
from ..config.schema import Model
from . import models

_KEY = "model.allow_embedding_resizing"


def plan_new_tokens(
    base: PreTrainedModel,
    model: Model,
    settings: Tokenizer,
    tokenizer: PreTrainedTokenizerBase,
    notices: Notices,
) -> int:
    """Fits `base` and `model.peft_config` to the tokenizer. Returns the size to `grow` to, or 0."""
    if not model.allow_embedding_resizing and model.peft_config is None:
        return 0
    rows, needed = base.get_input_embeddings().num_embeddings, max(tokenizer.get_vocab().values()) + 1
    new = sorted({*range(rows, needed), *_added_ids(model, settings, tokenizer)})
    if not model.allow_embedding_resizing:
        if any(index < rows for index in new) and not _trained_already(base, model.peft_config or {}):
            notices.add(
                _KEY, "not set, so LoRA leaves the embeddings of the tokenizer's new tokens untrained"
            )
        return 0
    if not new:
        notices.add(_KEY, "no effect: the tokenizer has no token that the model lacks")
        return 0
    grow(base, needed)
    model.new_tokens = frozenset(new)
    if model.peft_config is not None:
        model.peft_config = model.peft_config | trainable_tokens(base, model.peft_config, new)
    how = (
        f"the embeddings grow from {rows:,} to {needed:,}" if needed > rows else "they take spare embeddings"
    )
    notices.add(_KEY, f"{len(new):,} new tokens are trained; {how}")
    return needed if needed > rows else 0


def grow(base: PreTrainedModel, size: int) -> None:
    """Adds embeddings up to `size`. They start as the mean of the others, so predictions barely move."""
    rows = base.get_input_embeddings().num_embeddings
    if size <= rows:
        return
    with torch.device(base.device):
        base.resize_token_embeddings(size, mean_resizing=False)
    head = base.get_output_embeddings()
    with torch.no_grad():
        for values in (base.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)):
            if values is not None:
                values[rows:] = values[:rows].mean(0, dtype=torch.float32)


def _added_ids(model: Model, settings: Tokenizer, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Returns the ids that the base's own tokenizer lacks. With spare embeddings, they may have a row."""
    if settings.kwargs or settings.name != model.pretrained_model_name_or_path:
        for name in filter(None, (model.pretrained_model_name_or_path, settings.name)):
            if (known := models.find_tokenizer(name, model)) is not None:
                return set(tokenizer.get_vocab().values()) - set(known.get_vocab().values())
    return set()


def table_names(base: PreTrainedModel) -> list[str]:
    """Returns the names of the embedding and of the head."""
    names = {module: name for name, module in base.named_modules()}
    return [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]


def _names(name: str, patterns: str | list[str] | None) -> bool:
    if isinstance(patterns, str):
        return bool(re.fullmatch(patterns, name))
    return any(f".{name}".endswith(f".{pattern}") for pattern in patterns or ())


def _is_adapted(name: str, peft_config: dict[str, Any]) -> bool:
    return any(_names(name, peft_config.get(key)) for key in ("modules_to_save", "target_modules"))


def _trained_already(base: PreTrainedModel, peft_config: dict[str, Any]) -> bool:
    is_adapted = any(_is_adapted(name, peft_config) for name in table_names(base))
    return is_adapted or bool(peft_config.get("trainable_token_indices"))


def trainable_tokens(base: PreTrainedModel, peft_config: dict[str, Any], new: list[int]) -> dict[str, Any]:
    """Returns peft's setting that trains these rows of the embedding and the head, and the recipe's."""
    layers, given = table_names(base), peft_config.get("trainable_token_indices") or []
    frozen = [name for name in layers if not _is_adapted(name, peft_config)]
    if base.get_input_embeddings().weight is base.get_output_embeddings().weight and frozen == layers:
        frozen = layers[:1]  # peft ties the head to it.
    indices = dict(given) if isinstance(given, dict) else {layers[0]: given} if given else {}
    for name in frozen:
        key = next((key for key in indices if _names(name, [key])), name)
        indices[key] = sorted({*indices.get(key, ()), *new})
    return {"trainable_token_indices": indices} if indices else {}
