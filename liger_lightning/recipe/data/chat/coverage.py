"""Finds the parts of a conversation that a template does not write."""

import re

from ..notes import RowNotes
from .conversation import REASONING_FIELDS, Message
from .replies import ReplyLocator, left_out
from .template import tag
from .tools import ToolObject

_REASONING = REASONING_FIELDS[0]
_CALL_KEYS = ("type", "id", "index", "function", "name", "arguments")
_WORDS = re.compile(r"</?\w+>|(\w+)")  # Tags such as <think> are the template's to write or not.


def shape_of(messages: list[Message], learned: set[int], tools: list[ToolObject]) -> int:
    """Returns a hash of a conversation's shape. Those of one shape lose the same parts to a template."""
    turns = [
        (x["role"], *x, bool(x["content"].strip()), *map(_keys, x.get("tool_calls", ())), number in learned)
        for number, x in enumerate(messages)
    ]
    return hash((*turns, *map(_keys, tools), any(map(_properties, tools))))


def _keys(tool_or_call: ToolObject) -> tuple[str, ...]:
    return (*tool_or_call, *tool_or_call.get("function", ()))


def _properties(tool: ToolObject) -> dict[str, object]:
    schema = tool.get("function", {}).get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def unwritten(locator: ReplyLocator, messages: list[Message], learned: set[int]) -> list[str]:
    """Returns notes on what the template leaves out, or refuses it if the replies need those parts."""
    needed: dict[str, str] = {}
    optional: dict[str, str] = {}
    notes = []

    def tagged(text: str, parts: dict[str, str], meaning: str) -> str:
        word = tag(10 + len(needed) + len(optional))
        parts[word] = meaning
        return text + word

    tools = []
    for tool in locator.tools:
        if function := dict(tool.get("function", ())):
            function["name"] = tagged(function["name"], needed, f"the tool `{function['name']}` of `tools`")
            if isinstance(description := function.get("description"), str):
                function["description"] = tagged(description, optional, "a tool's `description`")
            if properties := _properties(tool):
                added = {
                    tagged("", optional, "a tool's `parameters`"): {"type": "string", "description": "a"}
                }
                function["parameters"] = function["parameters"] | {"properties": properties | added}
        tools.append(tool | {"function": function} if function else tool)
    copies = []
    for number, message in enumerate(messages):
        copy, turn = dict(message), f"turn {number + 1}"
        for name, value in message.items():
            is_beside_reply = name == _REASONING or (name == "content" and "tool_calls" in message)
            if name == "role" or (name == "content" and not value.strip()):
                continue
            if name == "tool_calls":
                copy[name] = []
                for call in value:
                    function = dict(call["function"])
                    part = f"the tool call `{function['name']}` of {turn}"
                    function["name"] = tagged(function["name"], needed, part)
                    function["arguments"] = function["arguments"] | {"k": tagged("", needed, "its arguments")}
                    own = call | {"function": function}
                    for holder in (own, function):
                        for key in [key for key in holder if key not in _CALL_KEYS]:
                            holder[key] = tagged(str(holder[key]), optional, f"a tool call's `{key}`")
                    copy[name].append(own)
            elif is_beside_reply and message["role"] == "assistant":
                # A reply that is learned has a text of its own, which `check_reply` sees.
                if number not in learned:
                    copy[name] = tagged(value, optional, f"{_called(name)} in replies that are not learned")
            elif name == "content":
                copy[name] = tagged(value, needed, f"{turn} ({message['role']})")
            elif isinstance(value, str) and not name.endswith("id"):
                copy[name] = tagged(value, optional, f"a turn's `{name}`")
            elif not locator.template.reads(name):
                notes.append(f"the chat template leaves out a turn's `{name}`")
        copies.append(copy)
    text = ReplyLocator(locator.template, tools).last_reply(copies).text
    written = set(re.findall(tag(0).replace("0", r"\d+"), text))
    if missing := [part for word, part in needed.items() if word not in written]:
        raise left_out("; ".join(missing[:4]))
    # A built-in tool has no name to tag, so it shows only in what it changes.
    functions = [tool for tool in tools if "function" in tool]
    if functions != tools and ReplyLocator(locator.template, functions).last_reply(copies).text == text:
        raise left_out("the entries of `tools` that are no function")
    return notes + [
        f"the chat template leaves out {x}" for word, x in optional.items() if word not in written
    ]


def _called(field: str) -> str:
    return "reasoning" if field == _REASONING else "the text beside tool calls"


def check_reply(message: Message, number: int, written: str, notes: RowNotes) -> None:
    """Refuses or notes what a template cut from this reply, as some cut everything before </think>."""
    for field in ("content", _REASONING):
        text = message.get(field, "").strip()
        if text in written or all(word in written for word in set(_WORDS.findall(text))):
            continue
        if field == "content" and "tool_calls" not in message:
            raise left_out(f"part of the reply in turn {number + 1}")
        notes.add(f"the chat template leaves out {_called(field)}, so it is not learned")
