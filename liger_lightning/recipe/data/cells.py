"""Reads a cell's value as text, a list or an object, whichever format it was stored in."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from ..errors import RecipeError

MAX_ROW_CHARACTERS = 8 << 20
TOO_LONG = "the row is over 8 MiB, the limit. Split it into shorter rows."
_VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class SpelledNumber(float):
    """This is a JSON decimal. As a tool's argument it is a number; as text, 1.50 keeps its spelling."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def column_name(name: object) -> str:
    return str(name).strip().strip('"').lower()


def is_blank(value: object) -> bool:
    """Returns whether a cell stands for nothing: Arrow has null for that, CSV no text, and pandas NaN."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | dict):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_flag(label: object) -> bool | None:
    return _VERDICTS.get(str(label).strip().lower())


def as_text(value: object, name: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RecipeError(f"`{name}` holds half of a \\u escape pair. Mend or remove the row.") from None
        return value
    if isinstance(value, SpelledNumber):
        return value.spelling
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value).removesuffix(".0")  # A column with one decimal in it holds 4 as 4.0.
    found = "null" if value is None or isinstance(value, float) else f"a {type(value).__name__}"
    raise RecipeError(f"`{name}` is {found}, not text. Mend or remove the row.")


def as_list(value: object, name: str, example: str) -> list[object]:
    if not isinstance(value := parsed(value), list):
        raise RecipeError(f"`{name}` is not a list. Write it like {example}.")
    return value


def as_object(value: object, name: str, example: str) -> dict[str, Any]:
    if not isinstance(value := parsed(value), Mapping):
        raise RecipeError(f"`{name}` is not an object. Write it like {example}.")
    return dict(value)


def parsed(value: object) -> object:
    """Returns the list or object that a cell holds as JSON, or as pandas prints it. Other text stays."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=SpelledNumber)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # numpy puts no comma between an array's items, be they objects or JSON text.
            gap = r"(?<=\}')\s+(?='\{)" if value.startswith("['{") else r"(?<=\})\n (?=\{)"
            tree = ast.parse(re.sub(gap, ", ", value.strip()), mode="eval")
        printed = ast.literal_eval(_Lists().visit(tree))
        json.dumps(printed)  # Refuses the `...` of a shortened array.
        return printed
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


class _Lists(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node
