"""Turns plain YAML values into the schema's dataclasses, strictly: `true` is never a number."""

import contextlib
import dataclasses
import math
import types
import typing
from typing import Annotated, Any, ClassVar, Literal, Union

from ..errors import RecipeError, unknown_key
from .redaction import scrub


class Section:
    """This is a mapping in a recipe. Its dataclass fields are the keys that take effect."""

    # Keys with no meaning here, and why. Each gets a notice.
    IDLE: ClassVar[dict[str, str]] = {}
    # Features that we lack, as `key` or `key: value`, and the way forward. Switched off, they pass.
    LACKING: ClassVar[dict[str, str]] = {}
    # Other trainers' names for our keys, each with an example of ours.
    FOREIGN: ClassVar[dict[str, str]] = {}


@dataclasses.dataclass(frozen=True)
class Within:
    words: str
    low: float
    high: float = math.inf


class Notices:
    """Collects what a user is told: one line for each reason, with every key that it covers."""

    def __init__(self) -> None:
        self._keys: dict[str, list[str]] = {}

    def add(self, key: str, reason: str) -> None:
        keys = self._keys.setdefault(reason, [])
        if key not in keys:
            keys.append(key)

    def lines(self) -> list[str]:
        return [f"{', '.join(keys)}: {reason}" for reason, keys in self._keys.items()]


class _Mismatch(Exception):
    pass


def parse(kind: Any, value: object, path: str, notices: Notices) -> Any:
    try:
        return _convert(kind, value, path, notices)
    except _Mismatch:
        found = _describe(type(value)) if isinstance(value, dict | list) else f"`{scrub(_spell(value))[:80]}`"
        raise RecipeError(f"`{path}` is {found}. Set it to {_describe(kind)}.") from None


def _convert(kind: Any, value: object, path: str, notices: Notices) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (int, float, bool):
        value = unquote(value)
    if kind in (Any, object):
        return value
    if origin in (Union, types.UnionType):
        for option in arguments:
            try:
                return _convert(option, value, path, notices)
            except _Mismatch:
                continue
    elif origin is Annotated:
        number = _convert(arguments[0], value, path, notices)
        if arguments[1].low <= number <= arguments[1].high:
            return number
    elif origin is Literal:
        for option in arguments:
            if type(option) is type(value) and str(option).lower() == str(value).lower():
                return option
    elif origin is list and isinstance(value, list):
        return [parse(arguments[0], item, f"{path}.{index}", notices) for index, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {str(key): parse(arguments[1], item, f"{path}.{key}", notices) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind) and (isinstance(value, dict) or value is True):
        return _section(kind, {} if value is True else value, path, notices)
    elif kind in (int, float) and isinstance(value, int | float) and not isinstance(value, bool):
        if math.isfinite(value) and (kind is float or value == int(value)):
            return kind(value)
    elif kind in (bool, str) and type(value) is kind:
        return value
    raise _Mismatch


def unquote(value: object) -> object:
    """Returns the number or flag that a text spells. All that `${oc.env:NAME}` gives is text."""
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _section(cls: Any, given: dict[str, object], path: str, notices: Notices) -> object:
    prefix = f"{path}." if path else ""
    kinds = typing.get_type_hints(cls, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for key, value in given.items():
        setting = f"{key}: {_spell(value)}"
        if setting in cls.LACKING:
            raise RecipeError(f"`{prefix}{setting}` is not supported. {cls.LACKING[setting]}")
    for key, value in given.items():
        if key in cls.LACKING:
            if value is not None and value is not False and value != []:
                raise RecipeError(f"`{prefix}{key}` is not supported. {cls.LACKING[key]}")
        elif key in cls.IDLE:
            notices.add(f"{prefix}{key}", f"no effect: {cls.IDLE[key]}")
        elif key in cls.FOREIGN:
            raise RecipeError(f"unknown key `{prefix}{key}`. Here it is written like {cls.FOREIGN[key]}")
        elif key not in fields:
            raise unknown_key(f"{prefix}{key}", [*fields, *cls.IDLE])
    values = {}
    for name, field in fields.items():
        if given.get(name) is not None:
            values[name] = parse(kinds[name], given[name], prefix + name, notices)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise RecipeError(f"`{prefix}{name}` is missing. Set it to {_describe(kinds[name])}.")
    return cls(**values)


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe(kind: object) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(_describe(option) for option in arguments if option is not type(None))
    if origin is Annotated:
        return arguments[1].words
    if origin is Literal:
        return " or ".join(f"`{_spell(option)}`" for option in arguments)
    words: dict[object, str] = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        list: "a list",
    }
    return words.get(origin or kind, "a mapping")
