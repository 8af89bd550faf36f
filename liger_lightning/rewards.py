"""These are reward functions for GRPO. Each is called as TRL calls one, and gives a value for each reply."""

import itertools
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

__all__ = ["final_answer", "think_format"]

_Completion = str | Sequence[Mapping[str, str]]

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A hyphen after a word or a number is no minus sign.
_NUMBER = re.compile(rf"((?<![\w)])-)?\$?({_DECIMAL})(?:/(\d+))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"(?<![\d.])(?:(\d{1,99}) ?)?\\[dt]?frac\{(-?\d{1,99})\}\{(\d{1,99})\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\[,!()]|\*\*(?![\d(])|(?<![\w)])\*\*")  # The stars of `2**3` stay.
_MOST_DIGITS = 1000
_AS_A_SPREADSHEET_WRITES = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,2})?")  # In any script's digits.
_THOUGHT = re.compile(r"\s*<think>((?:(?!</?think>).)*)</think>((?:(?!</?think>).)*)", re.DOTALL)


def final_answer(
    completions: Sequence[_Completion],
    answer: Sequence[object] | None = None,
    solution: Sequence[object] | None = None,
    ground_truth: Sequence[object] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    r"""Gives 1 to a reply whose final answer is the row's, and 0 to another. A row with none gives None.

    The row's is in the first of `answer`, `solution` and `ground_truth` that it fills. In that and in a
    reply, the final answer is what `\boxed{}`, `<answer></answer>` or a last line's `####` marks, or else
    the whole text after any `</think>`. Answers are compared whole: numbers by value, and others but for
    case, spaces and a closing full stop. Only where a reply marks nothing does its last number count.
    """
    given = {"answer": answer, "solution": solution, "ground_truth": ground_truth}
    given |= {name: x for key, x in kwargs.items() if given.get(name := key.strip().lower(), ()) is None}
    columns = [column for column in given.values() if column is not None]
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
    (reply, is_marked), (expected, _) = _final(reply), _final(expected)
    if reply != expected and _AS_A_SPREADSHEET_WRITES.fullmatch(expected):
        expected = f"{Decimal(expected):f}"
    if number := _NUMBER.fullmatch(expected):
        found = _NUMBER.fullmatch(reply) if is_marked else [None, *_NUMBER.finditer(reply)][-1]
        return found is not None and _value(found) == _value(number)
    return bool(reply) and "".join(reply.casefold().split()) == "".join(expected.casefold().split())


def _final(text: str) -> tuple[str, bool]:
    """Returns the final answer, and whether it is marked. It is empty if a block or a box is left open."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text or "<answer>" in text.rpartition("</answer>")[2]:
        return "", True
    if is_tagged := "</answer>" in text:
        text = text.rpartition("</answer>")[0].rpartition("<answer>")[2]
    _, box, text = text.rpartition("\\boxed{")
    if box:
        depths = itertools.accumulate((x == "{") - (x == "}") for x in text)
        text = text[: next((end for end, depth in enumerate(depths) if depth < 0), 0)]
    # On an earlier line, these signs start a heading.
    if has_hashes := "####" in text.rstrip().rpartition("\n")[2]:
        text = text.rpartition("####")[2]
    return _without_markup(text), is_tagged or bool(box) or has_hashes


def _without_markup(text: str) -> str:
    text = _DECORATION.sub("", _LATEX_TEXT.sub(r"\1", text))
    text = text.replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$")
    text = _LATEX_FRACTION.sub(_with_a_slash, text).strip().removesuffix(".").strip("$ ")
    return re.sub(r"^- +(?=[\d.$]\S*$)", "-", text)


def _with_a_slash(fraction: re.Match[str]) -> str:
    """Returns a fraction or a mixed number as `a/b`."""
    whole, above, below = fraction.groups("0")
    if fraction[1] and above.startswith("-"):  # This is a product.
        return fraction[0]
    return f"{int(whole) * int(below) + int(above)}/{below}"


def _value(number: re.Match[str]) -> Fraction | str:
    """Returns the number exactly, or its text if it has no value or is too long to convert."""
    sign, digits, divisor = number.groups("")
    if len(number[0]) > _MOST_DIGITS or not int(divisor or 1):
        return number[0]
    return Fraction(sign + digits.replace(",", "")) / int(divisor or 1)
