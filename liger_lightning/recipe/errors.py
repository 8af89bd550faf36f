"""Defines the one error that stands for a user's mistake, and the helpers that word it."""

import difflib
import importlib.util
from collections.abc import Iterable


class RecipeError(Exception):
    """A recipe, its data or its surroundings have a mistake.

    It is shown as one message, with no traceback.
    """


class Terminated(Exception):
    """The run was told to stop, and has saved. Its arguments are a message and an exit status."""


def unknown_key(path: str, known: Iterable[str]) -> RecipeError:
    parent, dot, key = path.rpartition(".")
    names = sorted(known)
    nearest = difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.6)
    if nearest:
        return RecipeError(f"unknown key `{path}`. Did you mean `{parent}{dot}{nearest[0]}`?")
    return RecipeError(f"unknown key `{path}`. Remove it, or use one of: {', '.join(names) or '(none)'}.")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def require(module: str, asked_by: str, command: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise RecipeError(f"{asked_by} needs `{module}`, which is not installed. Run: {command}")
