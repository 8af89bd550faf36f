"""Puts back the spelling of text that YAML takes for a number, such as 2024_01_15, 1e3 and 007."""

import dataclasses
import os
import re
import typing
from typing import Any

import yaml

from .parse import Notices
from .schema import Recipe

_ORDINARY_NUMBER = re.compile(
    r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)?(\.\d*)?(e[-+]?\d+)?|[-+]?\.(inf|nan)", re.I
)
# Keys that hold text, though the schema lets them be a number or does not know them.
_TEXT_KEYS = ("run_name", "name", "revision", "data_dir", "data_files", "subfolder", "tags", "id")
_PLACES = ("run_name", "run_dir", "save_folder")


class _Verbatim(yaml.SafeLoader):
    """Gives every value but null as it is written."""


for _kind in ("int", "float", "bool", "timestamp"):
    _Verbatim.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def verbatim(text: str) -> Any:
    return yaml.load(text, _Verbatim)


def respelled(values: dict[str, object], spelled: dict[str, object], notices: Notices) -> dict[str, object]:
    """Returns `values` with their text as it was typed. `spelled` is the same recipe, read by `verbatim`."""
    kept = _respelled(Recipe, values, spelled)
    as_numbers = _run_folder(values)
    if values.get("autoresume") and not os.path.exists(_run_folder(kept)) and os.path.isdir(as_numbers):
        notices.add(
            "run_name", f"an earlier version spelled this run's folder {as_numbers}; it goes on there"
        )
        kept |= {key: str(values[key]) for key in _PLACES if values.get(key) is not None}
    return kept


def _run_folder(values: dict[str, object]) -> str:
    folder = str(values.get("run_dir") or "runs/{run_name}")
    return os.path.expanduser(folder.replace("{run_name}", str(values.get("run_name"))))


def _respelled(kind: object, value: object, spelled: object) -> Any:
    options = [x for x in typing.get_args(kind) if x is not type(None)] if _is_union(kind) else [kind]
    inner = next((typing.get_args(x)[-1] for x in options if typing.get_origin(x) in (list, dict)), object)
    is_untyped = options in ([Any], [object])
    inner = str if kind is str else inner
    if isinstance(value, dict) and isinstance(spelled, dict) and len(value) == len(spelled):
        section = next(filter(dataclasses.is_dataclass, options), None)
        kinds = typing.get_type_hints(section) if section else {}
        if section is Recipe or not section:
            kinds |= dict.fromkeys(_TEXT_KEYS, str)
        others = dict(zip(value, spelled.values(), strict=True)) | spelled
        return {key: _respelled(kinds.get(key, inner), x, others[key]) for key, x in value.items()}
    if isinstance(value, list) and isinstance(spelled, list) and len(value) == len(spelled):
        return [_respelled(inner, *pair) for pair in zip(value, spelled, strict=True)]
    if not isinstance(spelled, str) or value is None:
        return value
    if is_untyped and type(value) in (int, float):
        return value if _ORDINARY_NUMBER.fullmatch(spelled) else spelled
    return spelled if options == [str] or (is_untyped and isinstance(value, str)) else value


def _is_union(kind: object) -> bool:
    return typing.get_origin(kind) in (typing.Union, type(int | str))
