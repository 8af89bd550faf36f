"""Reads a row's turns and the columns that go with them, from the OpenAI, ShareGPT and Alpaca layouts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import RecipeError
from ..cells import as_list, as_object, as_text, column_name, is_blank, parsed
from ..columns import COMPANIONS, Row, take
from ..marks import lift_part_marks, take_listed_marks, take_turn_marks
from ..notes import RowNotes
from .image_parts import IMAGE, PART_TYPES, ImageSource, place_images, take_part_image
from .tools import ToolObject, calls_of, tools_of

MAX_TURNS = 2000
# Templates differ in which of these they read. A conversation holds reasoning under the first.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TURN = '{"role": "user", "content": "..."}'
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*'?\{\s*["'](role|from|content|value|tool_calls)["']\s*:""")
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}

Message = dict[str, Any]


@dataclass
class Conversation:
    """A conversation ends with a reply. `learned` has each turn's mark, or None where the row gives none."""

    messages: list[Message]
    learned: list[bool | None]
    tools: list[ToolObject]
    options: dict[str, object]
    answer_start: int = 0  # The turns before this one came as a prompt, in a column of their own.
    is_scored: bool = False  # An objective gives it one score, so it has to stay one sequence.
    images: list[ImageSource] = field(default_factory=list)  # One for each `IMAGE` in the turns' text.

    @property
    def replies(self) -> list[int]:
        """Returns the assistant's turns, apart from one that opens the conversation."""
        return [n for n, message in enumerate(self.messages) if n and message["role"] == "assistant"]


def is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or "tool_calls" in reply)


def is_turns(value: object) -> bool:
    """Returns whether a cell that may hold text or messages holds messages. A table's holds them as JSON."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_TURNS_AS_TEXT.match(value)))


def turns_of(value: object, name: str) -> list[object]:
    return as_list(value, name, f"[{_TURN}]")


def system_of(row: Row) -> str | None:
    for name in ("system", "system_prompt"):
        if (system := take(row, name)) is not None:
            return as_text(system, name)
    return None


def context_of(row: Row) -> str | None:
    """Removes a row's `context` and returns it as text. Any other kind of value stays, as unused."""
    context = row.get("context")
    if isinstance(context, list) and all(isinstance(passage, str) for passage in context):
        context = "\n\n".join(context)
    if isinstance(context, list | dict | bool):
        return None
    row.pop("context", None)
    return None if is_blank(context) else as_text(context, "context")


def conversation_of(
    turns: list[object], row: Row, notes: RowNotes, prompt_turns: int = 0
) -> Conversation | None:
    """Returns None if it has no reply. The first `prompt_turns` came in a column for the prompt."""
    if len(turns) > MAX_TURNS:
        raise _too_many()
    # Only a table gives a turn that is no reply a place for tool calls.
    with_fields = [turn for turn in turns if isinstance(turn, dict) and len(turn) > 2]
    padded = any(turn.get("role") == "user" and turn.get("tool_calls", 0) is None for turn in with_fields)
    messages = [_message(turn, f"turn {number}", padded, notes) for number, turn in enumerate(turns, 1)]
    notes.corrected |= bool(with_fields) or any("tool_calls" in message for message in messages)
    if row:
        notes.corrected |= any(not is_blank(row.get(name)) for name in (*COMPANIONS, "context"))
        if not notes.is_legacy:
            take_listed_marks(row, messages)
        messages = _with_columns(messages, row, notes)
    images = place_images(messages, row, notes) if row or any(IMAGE in x for x in messages) else []
    answer_start = prompt_turns and prompt_turns + len(messages) - len(turns)
    tools = parsed(take(row, "tools")) or parsed(take(row, "functions"))
    options = parsed(take(row, "chat_template_kwargs"))
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
        notes.add("turns after the last reply are not used")
    if len(messages) < 2 or (notes.is_legacy and is_empty(messages[-1])):
        return None
    options = as_object(options or {}, "chat_template_kwargs", '{"enable_thinking": false}')
    return Conversation(
        messages,
        [take_turn_marks(message, notes) for message in messages],
        tools_of(tools, padded) if tools else [],
        {name: value for name, value in options.items() if value is not None},
        answer_start,
        images=images and images[: sum(message["content"].count(IMAGE) for message in messages)],
    )


def _too_many() -> RecipeError:
    return RecipeError(f"the conversation has over {MAX_TURNS:,} turns, the limit. Split it.")


def _with_columns(messages: list[Message], row: Row, notes: RowNotes) -> list[Message]:
    """Returns the turns with the row's `context` in the first question, after its `system` and `history`."""
    first = next((message for message in messages if message["role"] == "user"), None)
    if first and (context := context_of(row)) and context not in first["content"]:
        first["content"] = f"{context}\n\n{first['content']}"
        notes.add("`context` is put before the first user turn, with an empty line between")
    opening = messages[:1] if messages and messages[0]["role"] in ("system", "developer") else []
    rest = messages[len(opening) :]
    if (system := system_of(row)) and not opening:
        opening = [{"role": "system", "content": system}]
    elif system and system.strip() != opening[0]["content"].strip():
        notes.add("the column `system` is not used where the conversation has a system turn of its own")
    earlier = []
    for item in as_list(parsed(take(row, "history")) or [], "history", '[["question", "answer"]]'):
        if isinstance(item, list | tuple) and len(item) == 2:
            earlier += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, Mapping):
            earlier.append(dict(item))
        else:
            raise RecipeError('`history` holds no turns. Write it like [["question", "answer"]].')
    if len(earlier) + len(messages) > MAX_TURNS:
        raise _too_many()
    history = [_message(turn, f"history turn {n}", False, notes) for n, turn in enumerate(earlier, 1)]
    return opening + history + rest


def _message(turn: object, name: str, padded: bool, notes: RowNotes) -> Message:
    if not isinstance(turn := parsed(turn), Mapping):
        raise RecipeError(f"{name} is not an object. Give it a `role` and a `content`.")
    fields = {column_name(key): value for key, value in turn.items() if value is not None}
    speaker = column_name(fields.pop("role", None) or fields.pop("from", None))
    if speaker not in _ROLES:
        found = "no `role`" if speaker == "none" else f"the role `{speaker[:40]}`"
        raise RecipeError(f"{name} has {found}. Use one of: {', '.join(_ROLES)}.")
    role, content = _ROLES[speaker], fields.pop("content" if "content" in fields else "value", None)
    if not fields and isinstance(content, str) and speaker != "function_call":
        return {"role": role, "content": as_text(content, f"{name}'s content")}

    given = [take(fields, "tool_calls"), take(fields, "function_call")]
    if speaker == "function_call" and not any(given):
        given, content = [content], None
    calls = [call for value in given if value for call in calls_of(value, f"{name}'s tool calls", padded)]
    thoughts = [value for key in REASONING_FIELDS if (value := take(fields, key)) is not None]
    if isinstance(content, list) and (role != "tool" or any(map(_is_part, content))):
        if role == "assistant" and not notes.is_legacy:
            content = lift_part_marks(content, fields)
        content = _joined_parts(content, name, thoughts, fields)
    elif role == "tool" and isinstance(content, list | dict | bool):
        content = json.dumps(content, ensure_ascii=False)
    is_null_reply = role == "assistant" and not {"content", "value"}.isdisjoint(map(column_name, turn))
    if content is None and (calls or thoughts or is_null_reply):
        content = ""
    message = {key: value for key, value in fields.items() if not is_blank(value)}
    message |= {"role": role, "content": as_text(content, f"{name}'s content")}
    if calls:
        message["tool_calls"] = calls
    if thoughts:
        texts = dict.fromkeys(as_text(thought, f"{name}'s reasoning") for thought in thoughts)
        message[REASONING_FIELDS[0]] = "\n\n".join(texts)
    return message


def _is_part(item: object) -> bool:
    kind = str(item.get("type")) if isinstance(item, Mapping) else ""
    return any(word in kind for word in ("text", "image", "audio", "video"))


def _joined_parts(parts: list[object], name: str, thoughts: list[object], fields: Message) -> str:
    """Returns the text of content in parts.

    Reasoning goes to `thoughts`. Images and other keys go to the turn's `fields`.
    """
    texts = []
    for part in parts:
        if not isinstance(part, Mapping):
            part = {"text": part}
        filled = {key: value for key, value in part.items() if value is not None}
        kind = str(filled.get("type") or ("text" if "text" in filled else next(iter(filled), "empty")))
        if kind in PART_TYPES:
            fields.setdefault(IMAGE, []).append(take_part_image(filled))
            kind, filled["text"] = "text", IMAGE
        text = next((filled.pop(key) for key in ("text", kind, "content", "value") if key in filled), None)
        fields |= {f"content.{key}": value for key, value in filled.items() if key != "type"}
        if kind in REASONING_FIELDS:
            thoughts.append(text)
        elif kind in ("text", "input_text", "output_text"):
            texts.append(as_text(text, f"{name}'s content"))
        else:
            raise RecipeError(
                f"{name} has a part of type `{kind[:40]}`, and only text and images are trained on. Remove "
                "the part or the row. A tool call goes in `tool_calls`, and its result in a `tool` turn."
            )
    return "".join(texts)
