"""Gives a row our column names, and recognises the layout that they make."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ..config.data import Source
from ..errors import RecipeError
from .cells import column_name, is_blank

Layout = tuple[str, ...]
Row = dict[str, Any]

_LAYOUTS = [
    ("messages",),
    ("conversations",),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),  # Alpaca
    ("instruction", "response"),  # Dolly
]
# Many sets carry these beside the columns that they were made from.
_DERIVED = [("text",), ("input_ids",)]
_MAPPINGS = (
    "prompt response",
    "messages",
    "text",
    "prompt chosen rejected",
    "chosen rejected",
    "prompt response label",
    "prompt",
)
# Columns that only an objective reads, and which.
FOR_OBJECTIVES = {
    ("chosen", "rejected"): "`objective.name` to dpo, orpo, simpo or cpo",
    ("per_step_logits", "per_step_indices"): "`objective: {name: distill}`, with no `teacher`",
}
# These go with any layout, so they are read beside the ones that `columns` names.
COMPANIONS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
IMAGE_COLUMNS = ("image", "images")


def _mapped(source: Source) -> dict[str, str]:
    """Returns the columns that every row needs. One of text alone needs none for images."""
    named = vars(source.columns) if source.columns else {}
    return {role: name for role, name in named.items() if name and role != "images"}


def check_columns(source: Source) -> None:
    if not source.columns:
        return
    roles = " ".join(_mapped(source))
    if not (roles in _MAPPINGS or (source.columns.images and roles == "response")):
        raise RecipeError(f"`columns` must name one of these sets: {'; '.join(_MAPPINGS)}; images response.")
    if source.columns.images and roles == "text":
        raise RecipeError("`columns.text` takes no images. For captions, name `images` and `response`.")


@functools.lru_cache(maxsize=64)
def _names(columns: tuple[Hashable, ...]) -> tuple[str, ...]:
    return tuple(map(column_name, columns))


@functools.lru_cache(maxsize=64)
def _layouts(names: tuple[str, ...]) -> list[Layout]:
    return [layout for layout in _LAYOUTS + _DERIVED if set(layout) <= set(names)]


def recognises(columns: Iterable[Hashable], source: Source) -> bool:
    names = _names(tuple(columns))
    if source.columns:
        return set(names).issuperset(map(column_name, _mapped(source).values()))
    return bool(_layouts(names)) or any(map(set(names).issuperset, FOR_OBJECTIVES))


def named_row(raw: object, source: Source) -> tuple[Row, Row] | None:
    """Returns the columns to read and those that `columns` passes over, or None if the row is blank."""
    if not isinstance(raw, Mapping):
        raise RecipeError('the row is not an object. Write it like {"prompt": "...", "response": "..."}.')
    row = dict(zip(_names(tuple(raw)), raw.values(), strict=True))
    if len(row) < len(raw):
        raise RecipeError("two columns differ only in case or spaces. Rename one.")
    if all(value is None for value in row.values()):
        return None
    if not source.columns:
        return row, {}
    if not recognises(row, source):
        raise _lacks(raw, " and ".join(_mapped(source).values()))
    names = {role: column_name(name) for role, name in _mapped(source).items()}
    others = {name: value for name, value in row.items() if name not in names.values()}
    companions = {name: others.pop(name) for name in COMPANIONS if name in others}
    if source.columns.images:
        companions["images"] = others.pop(column_name(source.columns.images), None)
        if list(names) == ["response"]:  # It is a caption.
            companions["prompt"] = ""
    return {role: row[name] for role, name in names.items()} | companions, others


def layout_of(row: Row) -> Layout:
    layouts = _layouts(tuple(row))
    if not layouts:
        raise _lacks(row, "prompt and response, or messages, or text")
    if len(layouts) == 1:
        return layouts[0]
    # In a table, every row has the columns of all the layouts that its rows use.
    whole = [layout for layout in layouts if not any(is_blank(row[name]) for name in layout)]
    begun = [layout for layout in layouts if not all(is_blank(row[name]) for name in layout)]
    for found in (whole, begun):
        if len(own := [layout for layout in found if layout not in _DERIVED]) > 1 and found is whole:
            raise RecipeError(
                f"the row can be read as {'/'.join(own[0])} or as {'/'.join(own[1])}. "
                "Choose with `columns`, such as `columns: {prompt: NAME, response: NAME}`."
            )
        if own:
            return own[0]
    return (whole or layouts)[0]


def has_other_layout(row: Row) -> bool:
    return any(layout not in _DERIVED for layout in _layouts(tuple(row)))


def take(row: Row, name: str) -> Any:
    """Removes a column that the row may lack. Whatever is left in a row is named as unused."""
    value = row.pop(name, None)
    return None if is_blank(value) else value


def _lacks(row: Mapping, wanted: str) -> RecipeError:
    return RecipeError(
        f"the row has the columns {', '.join(map(str, row))[:200]}; expected {wanted}. Mend the row, "
        "or name your columns: `columns: {prompt: NAME, response: NAME}`."
    )
