"""Reads Axolotl's template-free rows, whose `segments` each say whether their text is learned."""

from typing import NamedTuple

from ..errors import RecipeError
from .cells import as_flag, as_text, parsed


class Segments(NamedTuple):
    texts: list[str]
    learned: list[bool]


def are_segments(value: object) -> bool:
    """Returns whether a cell holds texts that are labelled true or false, which a transcript's are not."""
    parts = parsed(value)
    return isinstance(parts, list) and any(
        isinstance(part, dict) and "text" in part and as_flag(part.get("label")) is not None for part in parts
    )


def read_segments(value: object) -> Segments | None:
    """Returns None if they have no text to learn."""
    segments, parts = Segments([], []), parsed(value)
    for number, part in enumerate(parts if isinstance(parts, list) else (), 1):
        if not isinstance(part, dict) or (is_learned := as_flag(part.get("label"))) is None:
            raise RecipeError(
                f'segment {number} has no label. Write it like {{"label": true, "text": "..."}}.'
            )
        if text := as_text(part.get("text"), f"segment {number}'s text"):
            segments.texts.append(text)
            segments.learned.append(is_learned)
    return segments if any(segments.learned) else None
