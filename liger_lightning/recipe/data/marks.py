"""Reads the fields with which other tools' files say whether a reply or a row is learned."""

import functools
import re
from collections.abc import Mapping

from ..errors import RecipeError
from .cells import as_flag, is_blank, parsed
from .columns import Row
from .notes import RowNotes

_FIRST_MARKS = ("weight", "train", "training", "loss")  # All that reading version 2 knew.
_ROW_LEARNS = (
    *("weight", "loss_weight", "sample_weight", "train_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "trainable", "train_on", "train_on_turn", "learn", "supervise", "supervised"),
    *("has_loss", "use_loss", "compute_loss", "calculate_loss"),
)
_ROW_SKIPS = ("ignore", "ignored", "ignore_loss", "skip", "skip_loss", "exclude", "no_loss", "do_not_train")
_SOUNDS_LIKE_A_MARK = re.compile(r"(?<![a-z])(loss|train|weight|mask|learn|ignor|skip|exclud|supervis)")


@functools.lru_cache(maxsize=256)
def _stem(name: str) -> str:
    """Returns what `is_masked`, `isMasked` and `content.masked` have in common."""
    return re.sub(r"[^a-z]", "", name.lower().removeprefix("content.")).removeprefix("is")


# For each mark, the value that means "learn this". As columns, the last three often mean something else.
_ON_ROWS = dict.fromkeys(map(_stem, _ROW_LEARNS), True) | dict.fromkeys(map(_stem, _ROW_SKIPS), False)
_ON_TURNS = _ON_ROWS | {"training": True, "loss": True, "masked": False}


def take_turn_marks(message: Row, notes: RowNotes) -> bool | None:
    """Removes a turn's marks, so that no template sees them. Returns whether it is learned, if they say."""
    is_reply = message["role"] == "assistant"
    if notes.is_legacy:
        names = [name for name in _FIRST_MARKS if name in message]
    else:
        names = [name for name in message if _stem(name) in _ON_TURNS]
    said = [_says_learn(name, message.pop(name)) for name in names]
    if not is_reply:
        for name in names:
            notes.add(f"`{name}` is not used on turns that are no reply; `target_prompts` decides there")
        return None
    if notes.is_legacy:
        said = said[-1:]
    else:
        _refuse_unclear_marks(message)
    if as_flag(message.get("label")) is not None and not as_flag(message.pop("label")):
        return False
    return all(said) if said else None


def _says_learn(name: str, value: object) -> bool:
    learns = _ON_TURNS[_stem(name)]
    if (is_set := as_flag(value)) is None:
        raise RecipeError(
            f"a turn's `{name}` is {str(value)[:40]!r}. "
            f"Write {learns:d} to learn it, or {not learns:d} not to."
        )
    return is_set == learns


def _refuse_unclear_marks(reply: Row) -> None:
    """Refuses marks on whose meaning tools disagree, such as `mask: true` or ranges of characters."""
    for name, value in reply.items():
        if isinstance(value, Mapping):
            is_unclear = any(
                _stem(str(key)) in _ON_TURNS and as_flag(item) is not None for key, item in value.items()
            )
        elif isinstance(value, list):
            is_unclear = bool(_SOUNDS_LIKE_A_MARK.search(name)) and not isinstance(value[0], str)
        else:
            is_unclear = bool(_SOUNDS_LIKE_A_MARK.search(name)) and as_flag(value) is not None
        if is_unclear:
            raise _unclear(f"a reply's `{name[:60]}`")


def _unclear(field: str) -> RecipeError:
    return RecipeError(
        f"{field} may say what is learned, but its meaning is not known. Remove it, or have a "
        "`preprocessing_fn` give each reply `weight: 1` to learn it or `weight: 0` not to."
    )


def lift_part_marks(parts: list[object], turn: Row) -> list[object]:
    """Moves the marks of a reply's content parts to the turn, and returns the parts without them."""
    said, bare = set[bool | None](), list[object]()
    for part in parts:
        marks = {}
        if isinstance(part, Mapping):
            marks = {key: x for key, x in part.items() if _stem(str(key)) in _ON_TURNS and not is_blank(x)}
            part = {key: x for key, x in part.items() if key not in marks}
        said.add(all(_says_learn(key, x) for key, x in marks.items()) if marks else None)
        bare.append(part)
    if False in said and len(said) > 1:
        raise RecipeError(
            "only some parts of a reply are switched off, and a reply is learned whole or not at all. "
            "Mark all of its parts alike, or give the row as `input_ids` and `labels`."
        )
    if said - {None}:
        turn["content.learn"] = False not in said
    return bare


def take_listed_marks(row: Row, messages: list[Row]) -> None:
    """Moves a column that has a mark for each turn, or for each reply, to those turns."""
    if "input_ids" in row:  # Such columns then go with the tokens.
        return
    replies = [message for message in messages if message["role"] == "assistant"]
    for name in [name for name in row if _SOUNDS_LIKE_A_MARK.search(name)]:
        values = parsed(row[name])
        if not (
            isinstance(values, list)
            and any(isinstance(x, int | float) or as_flag(x) is not None for x in values)
        ):
            continue
        stem = _stem(name) if _stem(name) in _ON_TURNS else _stem(name).removesuffix("s")
        if stem not in _ON_TURNS or len(values) not in (len(messages), len(replies)):
            raise _unclear(f"the column `{name[:60]}`")
        del row[name]
        for message, value in zip(messages if len(values) > len(replies) else replies, values, strict=True):
            if message["role"] != "assistant" or is_blank(value):
                continue
            if _says_learn(stem, message.get(stem, _ON_TURNS[stem])):
                message[stem] = value


def is_switched_off(row: Row, notes: RowNotes) -> bool:
    """Removes the marks that are about a whole row, and returns whether one of them leaves it out."""
    for name in [name for name in row if _stem(name) in _ON_ROWS]:
        if (is_set := as_flag(row[name])) is None:
            continue
        del row[name]
        if is_set != _ON_ROWS[_stem(name)]:
            notes.add(f"a row that its `{name}` switches off is left out; `columns` would keep it")
            return True
    return False
