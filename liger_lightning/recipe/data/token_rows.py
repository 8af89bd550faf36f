"""Reads rows that are tokens already: their padding, their targets, and their packed examples."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from ..errors import RecipeError
from .cells import as_list, is_blank, parsed
from .columns import Row, take
from .notes import RowNotes

IGNORED = -100

_FIRST_MASKS = ("completion_mask", "assistant_masks")  # All that reading version 2 knew.
# Columns with a 1 for each token that is a target.
_TARGET_MASK = re.compile(
    r"(completion|assistant|assistant_tokens?|response|answer|action|loss|labels?|targets?|train)_masks?"
    r"|((loss|token|label)_)?weights?|loss_scale"
)
# The three ways in which a column says where packed examples start.
_LENGTHS = re.compile(
    r"(packed_)?((seq|sequence|doc|document|sample|example|segment)_?)?(lens?|lengths?)"
    r"|attention_mask_in_length"
)
_OFFSETS = re.compile(
    r"cu_(seq|doc)_?lens(_[qk])?|(seq|sequence|doc|document)_(start_ids?|starts|offsets|boundaries)"
)
_OWNERS = re.compile(r"(seq|sequence|doc|document|sample|example|segment)_(ids?|idx|index|indices)")
_SOUNDS_LIKE_A_MARK = re.compile(r"(?<![a-z])(loss|train|weight|mask|pack|seq|segment|boundar|cu_)")


@dataclass
class TokenRow:
    """Holds a row's tokens without its padding. In a packed row, further examples begin at `starts`."""

    ids: list[int]
    targets: np.ndarray
    starts: tuple[int, ...] = ()
    text: str = ""  # The row's `text`, if it has that too, which the tokens have to spell.

    def examples(self) -> list[tuple[list[int], np.ndarray]]:
        """Returns the ids and the targets of each example that has something to learn."""
        bounds = itertools.pairwise((0, *self.starts, len(self.ids)))
        return [(self.ids[a:b], self.targets[a:b]) for a, b in bounds if self.targets[a + 1 : b].any()]


def has_marks(row: Row) -> bool:
    """Returns whether a row has `input_ids`, and a column that may switch some off or keep them apart."""
    if is_blank(row.get("input_ids")):
        return False
    labels, patterns = parsed(row.get("labels")), (_TARGET_MASK, _LENGTHS, _OFFSETS, _OWNERS)
    named = [name for name in row if name == "position_ids" or any(x.fullmatch(name) for x in patterns)]
    return (isinstance(labels, list) and IGNORED in labels) or any(
        isinstance(parsed(row[x]), list) for x in named
    )


def read_tokens(row: Row, notes: RowNotes) -> TokenRow | None:
    """Removes `input_ids` and the columns that go with it. Returns None if no token is a target."""
    ids = _whole_numbers(take(row, "input_ids") or [], "input_ids")
    labels, attention = (_per_token(row, name, len(ids)) for name in ("labels", "attention_mask"))
    labels = ids if labels is None else labels
    attention = np.ones_like(ids) if attention is None else attention
    real, learned, starts = take_token_marks(row, attention, labels != IGNORED, notes)
    if (ids[real] < 0).any():
        raise RecipeError("`input_ids` holds a negative id. Only `labels` may hold -100.")
    if ((labels != ids) & (labels != IGNORED))[real].any():
        raise RecipeError("each of `labels` must be its own token or -100. Do not shift them: the loss does.")
    tokens = TokenRow(ids[real].tolist(), learned[real], starts)
    if starts:
        notes.add("the row is packed already, and its examples are kept apart")
    return tokens if tokens.examples() else None


def take_token_marks(
    row: Row, attention: np.ndarray, labelled: np.ndarray, notes: RowNotes
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Returns which tokens are no padding, which are targets, and where packed examples start.

    The starts count the tokens that are no padding, and leave out the first example's.
    """
    real, length = attention != 0, len(attention)
    positions = _per_token(row, "position_ids", length)
    if notes.is_legacy:
        masks = [mask for name in _FIRST_MASKS if (mask := _per_token(row, name, length)) is not None]
        return real, np.all([labelled, *masks], axis=0), ()
    cells = {name: parsed(value) for name, value in row.items()}
    lists = {name: x for name, x in cells.items() if isinstance(x, list) and x and _may_mark_tokens(name, x)}
    learned = labelled.copy()
    for name in filter(_TARGET_MASK.fullmatch, lists):
        if not all(x in (0, 1) for x in lists[name]):
            raise RecipeError(f"`{name}` holds other numbers than 0 and 1. A token is a target or is none.")
        learned &= _whole_numbers(row.pop(name), name, length) != 0
    # Each of these numbers the tokens by the example that they belong to.
    owners = [attention]
    for name in [name for name in lists if name in row]:
        if _OWNERS.fullmatch(name) and len(lists[name]) == length:
            owners.append(numbers := _whole_numbers(row.pop(name), name))
            real &= ~_is_padding(numbers)
        elif _LENGTHS.fullmatch(name) or _OFFSETS.fullmatch(name):
            owners.append(_owners(_whole_numbers(row.pop(name), name), name, real, learned))
        elif _SOUNDS_LIKE_A_MARK.search(name) and name != "special_tokens_mask":
            raise RecipeError(
                f"the column `{name[:60]}` may mark targets or packed examples, but its meaning is not "
                "known. Remove it, and mark targets in `labels` and packed examples in `seq_lengths`."
            )
    is_start = np.any([np.diff(numbers[real]) != 0 for numbers in owners], axis=0)
    if positions is not None:
        steps = np.diff(positions[real])
        if (steps[~is_start] > 1).any():
            raise RecipeError("`position_ids` skip positions, which a recipe cannot do. Remove the column.")
        is_start |= steps < 1
    return real, learned, tuple((np.flatnonzero(is_start) + 1).tolist())


def _may_mark_tokens(name: str, values: list[object]) -> bool:
    """Returns whether a list holds numbers, or has a name that is known as a mark."""
    is_known = any(pattern.fullmatch(name) for pattern in (_TARGET_MASK, _LENGTHS, _OFFSETS))
    return is_known or any(isinstance(x, int | float) for x in values)


def _is_padding(owners: np.ndarray) -> np.ndarray:
    """Returns which tokens are padding: those of example -1, or of 0 where the others count from 1."""
    return (owners < 0) | ((owners == 0) & (np.maximum.accumulate(owners) > 0))


def _owners(numbers: np.ndarray, name: str, real: np.ndarray, learned: np.ndarray) -> np.ndarray:
    """Returns the example of each token, from the examples' lengths or offsets."""
    are_lengths, numbers = bool(_LENGTHS.fullmatch(name)), numbers[numbers > 0]  # 0 or -1 fills a list up.
    ends = np.cumsum(numbers) if are_lengths else numbers
    last = int(ends.max(initial=0))
    # Lengths may leave out padding that comes first, or between the examples.
    places = np.cumsum(real) - 1 if last == real.sum() else np.arange(len(real))
    is_short = are_lengths and (real & learned & (places >= last)).any()
    if is_short or last > len(real) or (np.diff(ends) < 0).any():
        raise RecipeError(
            f"`{name}` does not divide the row's {real.sum():,} tokens into examples. Mend or remove it."
        )
    return np.searchsorted(ends, places, "right")


def _per_token(row: Row, name: str, length: int) -> np.ndarray | None:
    value = take(row, name)
    return None if value is None else _whole_numbers(value, name, length)


def _whole_numbers(value: object, name: str, length: int | None = None) -> np.ndarray:
    values = as_list(value, name, "[5, 6, 7]")
    if not all(isinstance(x, int | float) and abs(x) < 2**31 and x == int(x) for x in values):
        raise RecipeError(f"`{name}` holds something that is no token id or flag. Mend or remove the row.")
    if length not in (None, len(values)):
        raise RecipeError(f"`{name}` has {len(values)} entries for {length} `input_ids`. Give one for each.")
    return np.array(values, dtype=np.int64)
