"""Prepares the prompts of `callbacks.generate_callback`, and the options that go to `generate`."""

from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from .config.schema import Generate
from .data.chat.image_parts import PART_TYPES
from .errors import RecipeError, first_line

_NEW_TOKENS = 64
_KEY = "callbacks.generate_callback"


def generate_options(settings: Generate) -> dict[str, Any]:
    ours = ("prompts", "interval", "batch_size")
    given = {key: value for key, value in vars(settings).items() if value is not None and key not in ours}
    return {"max_new_tokens": None if settings.max_length else _NEW_TOKENS} | given


def encode_prompts(
    settings: Generate, tokenizer: PreTrainedTokenizerBase, positions: int = 0
) -> list[list[int]]:
    """Returns each prompt's ids. Text is taken as it is, and messages go through the chat template."""
    encoded = []
    for prompt in [settings.prompts] if isinstance(settings.prompts, str) else settings.prompts:
        text, start = prompt, _start_tokens(tokenizer)
        if not isinstance(prompt, str):
            _refuse_images(prompt)
            try:
                text, start = (
                    tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True),
                    [],
                )
            except (jinja2.TemplateError, ValueError, TypeError) as error:
                raise RecipeError(
                    f"`{_KEY}.prompts`: the chat template failed ({first_line(error)}). Give text."
                ) from None
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        encoded.append(ids if ids[: len(start)] == start else start + ids)
    longest = max(map(len, encoded))
    total = settings.max_length or longest + generate_options(settings)["max_new_tokens"]
    if total <= longest or 0 < positions < total:
        raise RecipeError(
            f"`{_KEY}`: a prompt has {longest:,} tokens, and with its reply {total:,}; the model has "
            f"{positions or 'unlimited'} positions. Set a `max_new_tokens` that fits."
        )
    return encoded


def _refuse_images(turns: list[dict[str, object]]) -> None:
    parts = (part for turn in turns if isinstance(content := turn.get("content"), list) for part in content)
    if any(isinstance(part, dict) and part.get("type") in PART_TYPES for part in parts):
        raise RecipeError(
            f"`{_KEY}.prompts` takes only text. Remove the images, and ask the export about them."
        )


def _start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokens that open any text, without the end token that some tokenizers add too."""
    framed, bare = (tokenizer("a", add_special_tokens=framing)["input_ids"] for framing in (True, False))
    return framed[: framed.index(bare[0])]
