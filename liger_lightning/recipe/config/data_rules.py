"""Checks a recipe's data keys against its other sections, and reads a chat template from its path."""

import json
from collections.abc import Callable
from pathlib import Path

from ..errors import RecipeError, first_line
from .document import MAX_RECIPE_BYTES
from .schema import Recipe


def settle_data(recipe: Recipe, locate: Callable[[str], str]) -> None:
    if recipe.eval_loader and recipe.eval_loader.dataset.eval_fraction:
        raise RecipeError("`eval_fraction` holds rows out of training. Move it to `train_loader.dataset`.")
    if recipe.eval_loader and recipe.train_loader.dataset.eval_fraction:
        raise RecipeError(
            "`train_loader.dataset.eval_fraction` and `eval_loader` both give rows to evaluate. "
            "Remove one: eval_loader=null"
        )
    template = recipe.tokenizer.kwargs.get("chat_template")
    if isinstance(template, str) and "{{" not in template and "{%" not in template:
        # The run's stored recipe then has the template itself, whatever becomes of the file.
        recipe.tokenizer.kwargs["chat_template"] = _template_in(Path(locate(template)))


def _template_in(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
        if len(raw) > MAX_RECIPE_BYTES:
            raise ValueError("it is over 1 MiB, the limit")
        text = raw.decode(json.detect_encoding(raw))
        template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
        if not isinstance(template, str) or ("{{" not in template and "{%" not in template):
            raise ValueError("it holds no template")
    except (OSError, ValueError, AttributeError) as error:
        problem = error.strerror if isinstance(error, OSError) else first_line(error)
        raise RecipeError(
            f"`tokenizer.kwargs.chat_template`: {str(path)[:200]} cannot be read ({problem}). "
            "Give a Jinja template, or the path of a file that holds one."
        ) from None
    return template
