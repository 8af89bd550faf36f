"""Puts tool lists and tool calls into the one form that chat templates are written for."""

import json
from typing import Any

from ...errors import RecipeError, first_line
from ..cells import as_list, as_object, is_blank, parsed

_TOOL = '{"type": "function", "function": {"name": "...", "parameters": {...}}}'
_CALL = '{"type": "function", "function": {"name": "...", "arguments": {...}}}'
# In a JSON schema, only these can be null.
_NULLABLE = ("default", "const")

ToolObject = dict[str, Any]  # This is the JSON object of a tool, of a call to one, or of its function.


def tools_of(value: object, padded: bool) -> list[ToolObject]:
    """Returns a row's tools. `padded` says that a table has given the row the keys of other rows."""
    tools = []
    for item in _several(value, "tools", _TOOL):
        tool = _without_nulls(as_object(item, "tools", f"[{_TOOL}]"), () if padded else _NULLABLE)
        if "function" not in tool and "name" in tool:
            tool = {"type": tool.pop("type", "function"), "function": tool}
        if "function" in tool:
            function = tool["function"] = _function(tool, "tools", _TOOL)
            if "parameters" in function:
                function["parameters"] = _schema(function["parameters"])
        tools.append(tool)
    return tools


def _schema(value: object) -> object:
    """Returns a schema with its JSON text parsed. Tables hold it so wherever its shape differs by row."""
    if not isinstance(schema := parsed(value), dict):
        return value
    if "items" in schema:
        schema = schema | {"items": _schema(schema["items"])}
    if isinstance(properties := parsed(schema.get("properties")), dict):
        schema = schema | {"properties": {name: _schema(item) for name, item in properties.items()}}
    return schema


def calls_of(value: object, name: str, padded: bool) -> list[ToolObject]:
    calls = []
    for item in _several(value, name, _CALL):
        call = {key: x for key, x in as_object(item, name, f"[{_CALL}]").items() if x is not None}
        if "function" not in call:
            beside = {key: call.pop(key) for key in ("id", "type") if key in call}
            call = beside | {"function": call}
        function = _function(call, name, _CALL)
        arguments = function.pop("arguments", None)
        if arguments is None:
            arguments = function.pop("parameters", None)
        if padded and not isinstance(arguments, str):
            arguments = _without_nulls(arguments, ())
        if is_blank(arguments):
            arguments = {}
        # Text that was quoted twice is common in exports.
        arguments = as_object(parsed(arguments), f"the arguments of {function['name']}", '{"port": "Oban"}')
        try:
            json.dumps(arguments, allow_nan=False)
        except (ValueError, TypeError) as error:
            problem = f"the arguments of {function['name']} are not JSON ({first_line(error)})"
            raise RecipeError(f"{problem}. Mend or remove the row.") from None
        calls.append({"type": "function"} | call | {"function": function | {"arguments": arguments}})
    return calls


def _several(value: object, name: str, example: str) -> list[object]:
    value = parsed(value)
    return [value] if isinstance(value, dict) else as_list(value, name, f"[{example}]")


def _function(holder: ToolObject, name: str, example: str) -> ToolObject:
    function = {key: x for key, x in as_object(holder["function"], name, example).items() if x is not None}
    if not isinstance(function.get("name"), str) or is_blank(function["name"]):
        raise RecipeError(f"a function in `{name}` has no `name`. Write it like {example}.")
    return function


def _without_nulls(value: object, kept: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(x, kept) for key, x in value.items() if x is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value
