"""These are reward functions for GRPO. Each is called as TRL calls one, and gives a value for each reply."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

__all__ = ["final_answer", "think_format"]

_Completion = str | Sequence[Mapping[str, str]]

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen after a word or a number is no minus sign.
_NUMBER = re.compile(rf"((?<![\w)])-)?\$?({_DECIMAL})(?:/(\d+))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MOST_DIGITS = 1000
_THOUGHT = re.compile(r"\s*<think>((?:(?!</?think>).)*)</think>((?:(?!</?think>).)*)", re.DOTALL)


def final_answer(
    completions: Sequence[_Completion],
    answer: Sequence[object] | None = None,
    solution: Sequence[object] | None = None,
    ground_truth: Sequence[object] | None = None,
    **kwargs: object,
) -> list[float | None]:
    r"""Gives 1 to a reply whose final answer is the row's, and 0 to another. A row with none gives None.

    The row's is in the first of `answer`, `solution` and `ground_truth` that it fills. In that and in a
    reply, the final answer is what `\boxed{}`, `<answer></answer>` or `####` marks last, or else the whole
    text after any `</think>`. If the row's is a number, it is compared with the last number there. Other
    answers must be equal but for case, spaces and a closing full stop.
    """
    columns = [column for column in (answer, solution, ground_truth) if column is not None]
    if not columns:
        raise ValueError("the rows need a column named `answer`, `solution` or `ground_truth`")
    rewards: list[float | None] = []
    for completion, *cells in zip(completions, *columns, strict=True):
        expected = next(filter(None, map(_cell_text, cells)), None)
        rewards.append(None if expected is None else float(_agree(_text(completion), expected)))
    return rewards


def think_format(completions: Sequence[_Completion], **kwargs: object) -> list[float]:
    """Gives 1 to a reply that is one `<think></think>` block with text in it, then text; and 0 to another.

    Where the chat template has opened the block, a reply need only close it.
    """
    texts = (text if "<think>" in text else f"<think>{text}" for text in map(_text, completions))
    found = map(_THOUGHT.fullmatch, texts)
    return [float(bool(parts and parts[1].strip() and parts[2].strip())) for parts in found]


def _text(completion: _Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _cell_text(cell: object) -> str:
    """Returns a cell as text, which is empty for None and NaN."""
    if isinstance(cell, float):
        return "" if cell != cell else f"{Decimal(repr(cell)):f}"  # With no exponent.
    if isinstance(cell, list | dict):
        raise TypeError(f"an answer is a {type(cell).__name__}, not text or a number")
    return "" if cell is None else str(cell).strip()


def _agree(reply: str, expected: str) -> bool:
    reply, expected = _final(reply), _final(expected)
    if number := _NUMBER.fullmatch(expected):
        found = list(_NUMBER.finditer(reply))
        return bool(found) and _value(found[-1]) == _value(number)
    return "".join(reply.casefold().split()) == "".join(expected.casefold().split())


def _final(text: str) -> str:
    text = text.rpartition("</think>")[2]
    if "</answer>" in text:
        text = text.rpartition("</answer>")[0].rpartition("<answer>")[2]
    _, is_boxed, text = text.rpartition("\\boxed{")
    if is_boxed:
        depth = 1
        for end, character in enumerate(text):
            if not (depth := depth + (character == "{") - (character == "}")):
                text = text[:end]
                break
    text = _LATEX_FRACTION.sub(r"\1/\2", text.rpartition("####")[2])
    return text.replace("\u2212", "-").replace("{,}", ",").strip().removesuffix(".").strip("$ ")


def _value(number: re.Match[str]) -> Fraction | str:
    """Returns the number exactly, or its text if it has no value or is too long to convert."""
    sign, digits, divisor = number.groups("")
    if len(number[0]) > _MOST_DIGITS or not int(divisor or 1):
        return number[0]
    return Fraction(sign + digits.replace(",", "")) / int(divisor or 1)
