"""Turns a row into a pair, a conversation, segments, plain text or tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..config.data import Source
from ..errors import RecipeError
from .cells import as_flag, as_text, is_blank
from .chat.conversation import (
    Conversation,
    Message,
    context_of,
    conversation_of,
    is_turns,
    system_of,
    turns_of,
)
from .chat.image_parts import has_images
from .columns import FOR_OBJECTIVES, Row, has_other_layout, layout_of, take
from .notes import RowNotes
from .segments import Segments, are_segments, read_segments
from .token_rows import TokenRow, has_marks, read_tokens

ALPACA_NOTE = (
    "`instruction` rows get the ### sections alone, where llm-foundry's Alpaca and Dolly prompts put "
    "a sentence before them; a `preprocessing_fn` can write any other prompt"
)
_MEDIA = ("audio", "audios", "video", "videos")


class PromptResponse(NamedTuple):
    prompt: str
    response: str
    question: str  # The prompt without the sections that the Alpaca layout adds.


class Prompt(NamedTuple):
    """This is a row whose replies are sampled. The reply in `example` only stands in for them."""

    example: PromptResponse | Conversation
    given: str | list[object]  # As the row has it, with any `input` or `context` that was joined to it.


Example = PromptResponse | Conversation | Segments | TokenRow | Prompt | str


class Record(NamedTuple):
    """This is what is kept of a row: one sequence or a pair, and what an objective needs beside it."""

    sequences: tuple[Example, ...]
    desirable: bool | None = None
    teacher: np.ndarray | None = None  # For each token: k logits, then their k ids.
    columns: dict[str, object] | None = None  # Beside a `Prompt`: the row's other cells, by their own names.

    @property
    def is_prompt(self) -> bool:
        return isinstance(self.sequences[0], Prompt)

    @property
    def is_packed(self) -> bool:
        """Returns whether another tool packed several examples into it."""
        return isinstance(first := self.sequences[0], TokenRow) and bool(first.starts)

    @property
    def has_images(self) -> bool:
        return any(isinstance(x, Conversation) and x.images for x in self.sequences)

    @property
    def is_plain_text(self) -> bool:
        """Returns whether it is a document, as text or as tokens, of which all is learned."""
        first = self.sequences[0]
        if isinstance(first, TokenRow) and self.teacher is None:
            return all(targets[1:].all() for _, targets in first.examples())
        return isinstance(first, str)


# Removes from the row what it reads, and gives None where there is nothing to learn from. Its messages leave
# the row's place to the caller, and its repr is part of the token cache's key.
Reader = Callable[[Row, Source, RowNotes], Record | None]


@dataclass(frozen=True)
class TextReader:
    def __call__(self, row: Row, source: Source, notes: RowNotes) -> Record | None:
        for names, setting in FOR_OBJECTIVES.items():
            if names[0] in row and not any(is_blank(row.get(name)) for name in names):
                raise _unused(" and ".join(names), setting)
        if not (notes.is_legacy or has_other_layout(row)) and are_segments(row.get("segments")):
            segments = read_segments(row.pop("segments"))
            return Record((segments,)) if segments else None
        layout = layout_of(row)
        if layout == ("text",):  # Version 1 took a blank layout beside it, and left the row out.
            notes.corrected |= has_other_layout(row)
        if "label" in row and layout != ("text",):
            # Finetuning on these would teach the undesirable answers too.
            desirable = as_flag(row["label"])
            if "prompt" in row and (source.columns or desirable is not None):
                raise _unused("label", "`objective.name` to kto")
            if desirable is not None:
                del row["label"]
            if desirable is False:
                notes.corrected = True
                notes.add("a row whose `label` is false is left out; `columns` would keep it")
                return None
        example = _example(row, layout, source, notes)
        return None if example is None else Record((example,))


def _unused(names: str, setting: str) -> RecipeError:
    return RecipeError(
        f"the row's {names} would go unused. Set {setting}, or name the columns to train on: "
        "`columns: {prompt: NAME, response: NAME}`."
    )


def _example(row: Row, layout: tuple[str, ...], source: Source, notes: RowNotes) -> Example | None:
    if layout == ("input_ids",):
        return read_tokens(row, notes)
    if layout == ("text",):
        text = as_text(row.pop("text"), "text")
        if not notes.is_legacy and has_marks(row):
            tokens = read_tokens(row, notes)
            if tokens is None or tokens.starts or not tokens.targets[1:].all():
                return tokens and replace(tokens, text=text)
        return text if text.strip() else None
    if len(layout) == 1:
        refuse_media(row)
        return conversation_of(turns_of(row.pop(layout[0]), layout[0]), row, notes)
    prompt, answer = row.pop(layout[0]), row.pop(layout[1])
    example = answered(prompt, answer, layout, row, source.chat_template, notes)
    if isinstance(example, Conversation) and not is_turns(prompt):
        example.answer_start = 0  # A prompt that is text holds no replies, so `history` is learned.
    return example


def refuse_media(row: Row) -> None:
    for name in _MEDIA:
        if name in row and not is_blank(row[name]):
            raise RecipeError(
                f"the row has `{name}`, and only text and images are trained on. Remove such rows, or "
                "train without it by naming the other `columns`."
            )


def answered(
    prompt: object, answer: object, names: tuple[str, ...], row: Row, chat_template: bool, notes: RowNotes
) -> Example | None:
    """Returns a prompt and its answer, each text or messages, with the columns of `row` that go with them."""
    if row:
        refuse_media(row)
    if isinstance(prompt, list) or isinstance(answer, list) or (is_turns(prompt) and is_turns(answer)):
        notes.corrected |= not (isinstance(prompt, list) and isinstance(answer, list) and len(answer) == 1)
        turns, prompt_turns = _joined_turns(prompt, answer, names)
        conversation = conversation_of(turns, row, notes, prompt_turns)
        asked = prompt.strip() if isinstance(prompt, str) and not is_turns(prompt) else ""
        if conversation and not any(asked in message["content"] for message in conversation.messages):
            notes.add(f"`{names[0]}` is not used where the answer is a conversation with another question")
        return conversation
    prompt, answer = as_text(prompt, names[0]), as_text(answer, names[1])
    if not answer.strip():
        return None
    shows_images = bool(row) and has_images(row)
    if shows_images and not chat_template:
        notes.add("a row with images goes through the chat template, which says where they stand")
    if not (prompt.strip() or shows_images):
        notes.add(f"`{names[0]}` is empty, so the response is learned with nothing asked")
    given = ""
    if names[0] == "instruction":
        notes.corrected |= not isinstance(row.get("input", ""), str) or {"input", "context"} <= row.keys()
        parts = (take(row, "input"), context_of(row))
        given = "\n\n".join(dict.fromkeys(as_text(part, "input") for part in parts if part is not None))
    elif row and (context := context_of(row)) and context not in prompt:
        prompt, notes.corrected = f"{context}\n\n{prompt}", True
        notes.add(f"`context` is put before `{names[0]}`, with an empty line between")
    request = f"{prompt}\n\n{given}" if given else prompt
    if chat_template or shows_images:
        return conversation_of([_turn("user", request), _turn("assistant", answer)], row, notes, 1)
    if names[0] == "instruction":
        notes.add(ALPACA_NOTE)
        given = f"### Input:\n{given}\n\n" if given else ""
        prompt = f"### Instruction:\n{prompt}\n\n{given}### Response:\n"
    if row and (system := system_of(row)):
        prompt, request, notes.corrected = f"{system}\n\n{prompt}", f"{system}\n\n{request}", True
        notes.add("`system` is put before the prompt, with an empty line between; see `chat_template`")
    return PromptResponse(prompt, answer, request)


def _turn(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def _joined_turns(prompt: object, answer: object, names: tuple[str, ...]) -> tuple[list[object], int]:
    """Returns the turns of both, and how many of them are the prompt."""
    reply: list[object] = turns_of(answer, names[1]) if is_turns(answer) else [_turn("assistant", answer)]
    asked: list[object] = turns_of(prompt, names[0]) if is_turns(prompt) else [_turn("user", prompt)]
    # Many sets repeat the prompt at the start of each answer's conversation.
    repeats = reply[: len(asked)] == asked if is_turns(prompt) else len(reply) > 1 and _is_asked(reply[0])
    if repeats and len(reply) > 1:
        return reply, len(asked) if is_turns(prompt) and len(asked) < len(reply) else len(reply) - 1
    return asked + reply, len(asked)


def _is_asked(turn: object) -> bool:
    speaker = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    return speaker not in ("assistant", "gpt", "function_call")
