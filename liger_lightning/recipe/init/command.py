"""Writes the recipe that `init` has chosen, once it is known to pass `check`."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..check import summary
from ..config.load import locate
from ..config.parse import Notices
from ..config.redaction import scrub
from ..errors import RecipeError
from ..memory import fitted
from ..plan import check_setting, make_plan
from ..ranks import Ranks
from .choices import choose_all
from .draft import Draft

_DEFAULT_OUTPUT = Path("recipe.yaml")
_KEYS_HINT = "`init` takes recipe keys after DATA, such as train_loader.dataset.columns.prompt=NAME."


def init(model: str, data: str, output: Path | None, overrides: Sequence[str]) -> str:
    """Returns what to tell the user."""
    path = output or _DEFAULT_OUTPUT
    if os.path.lexists(path):
        raise RecipeError(f"{path} exists. Choose another --output.")
    if not path.parent.is_dir():
        raise RecipeError(f"there is no folder {path.parent}. Make it, or choose another --output.")
    draft = Draft(overrides, Ranks.from_environment())
    name = re.sub(r"[^\w.-]+", "-", (output or Path(data)).name.partition(".")[0]).strip("-") or "run"
    has_folder = any(override.startswith("run_dir=") for override in overrides)
    draft.choose("run_name", name, "" if has_folder else f"The run's files go to runs/{name}.")
    draft.choose("model.pretrained_model_name_or_path", _as_written(model, path))
    draft.choose("train_loader.dataset.hf_name", _as_written(data, path))
    try:
        choose_all(draft)
        recipe = draft.recipe(notices := Notices())
        check_setting(recipe, draft.ranks, notices)
        plan = fitted(make_plan(recipe, Path.cwd(), draft.ranks, notices))
        plan.objective.import_code(plan.batching)
    except RecipeError as error:
        names_a_key = re.search(r"[Ss]et `|columns:|in `\w+\.", str(error))
        raise RecipeError(f"{error} {_KEYS_HINT}" if names_a_key else str(error)) from None
    text = "# Written by `liger-lightning init`. Each choice is a starting point.\n" + draft.text()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RecipeError(f"{path}: {error.strerror}. Choose another --output.") from None
    ending = f"Wrote {path}. To train it: liger-lightning train {shlex.quote(str(path))}"
    return scrub("\n".join([text, *summary(plan, notices), "", ending]))


def _as_written(name: str, recipe: Path) -> str:
    """Returns a name by which the recipe finds the same thing from any working folder."""
    return name if recipe.resolve().parent == Path.cwd().resolve() else locate(name, Path.cwd())
