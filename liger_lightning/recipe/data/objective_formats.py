"""Reads the rows of objectives: a pair of answers, a judged answer, or tokens with a teacher's outputs."""

import dataclasses
import os
import re

from ..config.data import Source
from ..errors import RecipeError
from .cells import as_flag
from .chat.conversation import REASONING_FIELDS, Conversation, Message, is_turns, turns_of
from .chat.image_parts import has_images
from .columns import Row
from .formats import Example, Record, answered
from .notes import RowNotes
from .stored_teachers import StoredTeachers

_PROMPTS = ("prompt", "question", "instruction")
_LAST_WORD = re.compile(r"\s+\S{0,32}\Z")


def require_columns(row: Row, objective: str, needed: tuple[str, ...], mend: str) -> None:
    if missing := [name for name in needed if row.get(name) is None]:
        unused = ", ".join(name for name in row if name not in needed)[:200] or "none"
        raise RecipeError(
            f"`objective.name: {objective}` reads {', '.join(needed)}, and the row lacks "
            f"{', '.join(missing)} (other columns: {unused}). {mend}"
        )


def _conversation_column(row: Row) -> str | None:
    return next(filter(row.get, ("messages", "conversations")), None)


def _first_given(row: Row, *names: str) -> str:
    return next((name for name in names if row.get(name) is not None), names[0])


def _answered(
    prompt: object, answer: object, names: tuple[str, str], row: Row, source: Source, notes: RowNotes
) -> Example | None:
    prompt, answer = (
        turns_of(x, name) if is_turns(x) else x for x, name in zip((prompt, answer), names, strict=True)
    )
    return answered(prompt, answer, names, row, source.chat_template, notes)


def _score_from(conversation: Conversation, start: int, notes: RowNotes) -> bool:
    """Marks the replies from turn `start` on. Returns False if the row switches off the first of them."""
    last, marks = len(conversation.messages) - 1, conversation.learned
    start = last if notes.is_legacy else min(start, last)
    if any(marks[:start]):
        notes.add("the `weight` of turns before the answer is not used: an objective scores the answer")
    conversation.learned = [n >= start and mark is not False for n, mark in enumerate(marks)]
    conversation.learned[0], conversation.is_scored = False, True
    return bool(conversation.learned[next(n for n in conversation.replies if n >= start)])


def _first_difference(chosen: Conversation, rejected: Conversation, notes: RowNotes) -> int:
    """Returns the first turn in which they differ, or else the last turn of the shorter."""
    for number, (one, other) in enumerate(zip(chosen.messages, rejected.messages, strict=False)):
        if _substance(one) != _substance(other):
            if "assistant" not in (one["role"], other["role"]):
                notes.add("a pair's sides first differ in a turn that is no reply, so their prompts differ")
            return number
    return min(len(chosen.messages), len(rejected.messages)) - 1


def _split_texts(chosen: object, rejected: object) -> Row:
    """Returns a pair of whole texts as a prompt and two answers, or nothing if they share no opening.

    The answers start with the word in which they part, and its space, so that they get their usual tokens.
    """
    if not (isinstance(chosen, str) and isinstance(rejected, str)) or is_turns(chosen) or is_turns(rejected):
        return {}
    shared = os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071 (no paths)
    start = max(len(shared) - 64, 0)
    goes_on = not all(text[len(shared) :][:1].isspace() for text in (chosen, rejected))
    word = _LAST_WORD.search(shared, start) if goes_on else None
    cut = word.start() if word else len(shared)
    if not chosen[:cut].strip():
        return {}
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def _substance(message: Message) -> tuple[object, ...]:
    """Returns what a turn says, without the ids, times and spaces in which two copies of it may differ."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), message.get(REASONING_FIELDS[0]), calls


@dataclasses.dataclass(frozen=True)
class PairReader:
    objective: str = dataclasses.field(repr=False)

    def __call__(self, row: Row, source: Source, notes: RowNotes) -> Record | None:
        whole = all(is_turns(row.get(x)) and len(turns_of(row[x], x)) > 1 for x in ("chosen", "rejected"))
        if not whole and row.get("prompt") is None and (so_far := _conversation_column(row)):
            # ShareGPT's pairs: the conversation so far, and one turn for each answer.
            row["prompt"] = turns_of(row.pop(so_far), so_far)
            row |= {x: [row[x]] for x in ("chosen", "rejected") if isinstance(row.get(x), dict)}
        if not whole and row.keys().isdisjoint(_PROMPTS):
            if has_images(row):  # They are two captions, and the images are all that is asked.
                row["prompt"] = ""
            elif not source.chat_template:
                row |= _split_texts(row.get("chosen"), row.get("rejected"))
        mend = "Mend the row, or name your columns: `columns: {prompt: NAME, chosen: NAME, rejected: NAME}`."
        asked = "prompt" if whole else _first_given(row, *_PROMPTS)
        needed = ("chosen", "rejected") if whole else (asked, "chosen", "rejected")
        require_columns(row, self.objective, needed, mend)
        prompt, better, worse = row.pop(asked, None), row.pop("chosen"), row.pop("rejected")
        if is_turns(better) != is_turns(worse):  # Both answers need the same prompt, so both are replies.
            notes.corrected = True
            better, worse = (
                x if is_turns(x) else [{"role": "assistant", "content": x}] for x in (better, worse)
            )
        chosen = _answered(prompt, better, (asked, "chosen"), dict(row), source, notes)
        rejected = _answered(prompt, worse, (asked, "rejected"), row, source, notes)
        if chosen is None or rejected is None:
            return None
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            start = _first_difference(chosen, rejected, notes)
            if not (_score_from(chosen, start, notes) and _score_from(rejected, start, notes)):
                return None
        return Record((chosen, rejected))


@dataclasses.dataclass(frozen=True)
class JudgedReader:
    def __call__(self, row: Row, source: Source, notes: RowNotes) -> Record | None:
        whole = _conversation_column(row)
        answer = _first_given(row, "completion", "response", *(() if whole else ("answer", "output")))
        if whole and row.get(answer) is None:
            turns = turns_of(row.pop(whole), whole)
            row |= {"prompt": turns[:-1], answer: turns[-1:]}
        mend = "Mend the row, or name your columns: `columns: {prompt: NAME, response: NAME, label: NAME}`."
        asked = _first_given(row, *_PROMPTS)
        require_columns(row, "kto", (asked, answer, "label"), mend)
        if (desirable := as_flag(label := row.pop("label"))) is None:
            raise RecipeError(f"`label` is {str(label)[:40]!r}. Write true or false.")
        example = _answered(row.pop(asked), row.pop(answer), (asked, answer), row, source, notes)
        if isinstance(example, Conversation) and not _score_from(example, example.answer_start, notes):
            return None
        return Record((example,), desirable=desirable) if example else None


@dataclasses.dataclass(frozen=True)
class TaughtReader:
    teachers: StoredTeachers

    def __call__(self, row: Row, source: Source, notes: RowNotes) -> Record | None:
        mend = "Name an `objective.teacher`, or store its outputs with `liger-lightning teach`."
        require_columns(row, "distill", ("input_ids", "per_step_logits", "per_step_indices"), mend)
        return self.teachers.record(row, notes)
