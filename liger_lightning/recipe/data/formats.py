"""Recognises the layout of a row and turns it into a pair, a conversation or plain text."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import RecipeError
from ..schema import Source

MAX_TURNS = 2000
_LAYOUTS = [
    ("messages",),
    ("conversations",),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),  # Alpaca
    ("instruction", "response"),  # Dolly
]
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


class Pair(NamedTuple):
    prompt: str
    response: str


Conversation = list[dict[str, Any]]
Example = Pair | Conversation | str


def column_name(name: Any) -> str:
    return str(name).strip().strip('"').lower()


def _mapped(source: Source) -> dict[str, str]:
    return {role: name for role, name in vars(source.columns).items() if name} if source.columns else {}


def check_columns(source: Source) -> None:
    if source.columns and set(_mapped(source)) not in ({"prompt", "response"}, {"messages"}, {"text"}):
        raise RecipeError("`columns` must name `prompt` and `response`, or `messages`, or `text`.")


@functools.lru_cache(maxsize=64)
def _layouts(names: frozenset[str]) -> list[tuple[str, ...]]:
    found = [layout for layout in _LAYOUTS if names.issuperset(layout)]
    # Many sets carry a rendered `text` beside their real columns.
    return found or ([("text",)] if "text" in names else [])


def recognises(columns: Iterable[Any], source: Source) -> bool:
    names = frozenset(map(column_name, columns))
    if source.columns:
        return names.issuperset(map(column_name, _mapped(source).values()))
    return bool(_layouts(names))


def to_example(raw: Any, source: Source) -> Example | None:
    """None where the row has nothing to learn from. Messages leave the row's place to the caller."""
    if not isinstance(raw, Mapping):
        raise RecipeError('the row is not an object. Write it like {"prompt": "...", "response": "..."}.')
    row = {column_name(name): value for name, value in raw.items()}
    if len(row) < len(raw):
        raise RecipeError("two columns differ only in case or spaces. Rename one.")
    if all(value is None for value in row.values()):
        return None
    if not recognises(row, source):
        wanted = " and ".join(_mapped(source).values()) or "prompt and response, or messages, or text"
        raise RecipeError(
            f"the row has the columns {', '.join(map(str, raw))[:200]}; expected {wanted}. Mend the row, "
            "or name your columns: `columns: {prompt: NAME, response: NAME}`."
        )
    if source.columns:
        row = {role: row[column_name(name)] for role, name in _mapped(source).items()}
    layout, *others = _layouts(frozenset(row))
    if others:
        raise RecipeError(
            f"the row can be read as {'/'.join(layout)} or as {'/'.join(others[0])}. "
            "Choose with `columns`, such as `columns: {prompt: NAME, response: NAME}`."
        )
    if layout == ("text",):
        text = _text(row["text"], "text")
        return text if text.strip() else None
    if len(layout) == 1:
        return _conversation(_turns(row[layout[0]], layout[0]))
    if all(isinstance(row[name], list) for name in layout):
        return _conversation(row[layout[0]] + row[layout[1]])
    return _pair(row, layout, source.chat_template)


def _text(value: Any, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise RecipeError(f"`{name}` is {found}, not text. Mend or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RecipeError(f"`{name}` holds half of a \\u escape pair. Mend or remove the row.") from None
    return value


def _pair(row: dict[str, Any], layout: tuple[str, ...], chat_template: bool) -> Example | None:
    prompt, response = (_text(row[name], name) for name in layout)
    if not response.strip():
        return None
    context = ""
    if layout[0] == "instruction":
        context = _text(row.get("input") or row.get("context") or "", "input")
    if chat_template:
        request = f"{prompt}\n\n{context}" if context.strip() else prompt
        return [{"role": "user", "content": request}, {"role": "assistant", "content": response}]
    if layout[0] == "instruction":
        given = f"### Input:\n{context}\n\n" if context.strip() else ""
        prompt = f"### Instruction:\n{prompt}\n\n{given}### Response:\n"
    return Pair(prompt, response)


def _turns(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # A table's cell holds the list as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list):
        raise RecipeError(f'`{name}` is not a list. Write it like [{{"role": "user", "content": "..."}}].')
    return value


def _conversation(turns: list[Any]) -> Conversation | None:
    if len(turns) > MAX_TURNS:
        raise RecipeError(f"the conversation has over {MAX_TURNS:,} turns, the limit. Split it.")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2 or not (messages[-1]["content"].strip() or "tool_calls" in messages[-1]):
        return None
    return messages


def _message(turn: Any, number: int) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise RecipeError(f"turn {number} is not an object. Give it a `role` and a `content`.")
    fields = {column_name(name): value for name, value in turn.items() if value is not None}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if column_name(speaker) not in _ROLES:
        raise RecipeError(f"turn {number} has the role `{speaker}`. Use one of: {', '.join(_ROLES)}.")
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    return fields | {
        "role": _ROLES[column_name(speaker)],
        "content": _text(content, f"turn {number}'s content"),
    }
