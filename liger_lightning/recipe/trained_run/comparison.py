"""Shows what `eval` measured, as a table and as a JSON file."""

import json
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..data.notes import printable
from ..errors import RecipeError
from ..export.finding import SavedModel
from .answers import Answer, Question, spell

FORMAT_VERSION = 1
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 3, 300


@dataclass(frozen=True)
class Scores:
    means: dict[str, float]  # These are the loss and the objective's own terms.
    answers: list[Answer]

    @property
    def figures(self) -> dict[str, float]:
        figures = {"loss": self.means["loss"]} | self.means
        if self.answers:
            figures["exact_match"] = sum(answer.matches for answer in self.answers) / len(self.answers)
        return figures


@dataclass(frozen=True)
class Comparison:
    saved: SavedModel
    data: list[str]
    examples: int
    questions: list[Question]
    base: Scores | None
    trained: Scores
    tokenizer: PreTrainedTokenizerBase

    @property
    def _sides(self) -> dict[str, Scores]:
        return ({"base": self.base} if self.base else {}) | {"trained": self.trained}

    def lines(self) -> list[str]:
        step = "" if self.saved.step is None else f", after step {self.saved.step}"
        examples = "1 example" if self.examples == 1 else f"{self.examples:,} examples"
        answered = f"; {len(self.questions):,} answered" if self.questions else ""
        width = max(18, *(len(name) + 1 for name in self.trained.figures))
        lines = [
            f"Model: {self.saved.path}{step}",
            f"Data: {examples} of {', '.join(self.data)}{answered}",
            "",
            " " * width + "".join(f"{name:>10}" for name in self._sides),
        ]
        for name in self.trained.figures:
            form = "10.1%" if name == "exact_match" else "10.4f"
            cells = (f"{side.figures.get(name, math.nan):{form}}" for side in self._sides.values())
            lines.append(f"{name:{width}}{''.join(cells)}")
        if self.questions:
            lines += ["", "exact_match counts an answer only if the whole of it equals the expected one."]
        for name, side in self._sides.items():
            if count := sum(answer.is_cut_off for answer in side.answers):
                lines.append(
                    f"Cut off, and so counted as wrong: {count:,} of the {name} model's answers. "
                    "--max-new-tokens sets their length."
                )
        for number, texts in enumerate(self._answers()[:_SHOWN_ANSWERS]):
            # A prompt's end holds the question, and a template's opening words are alike in all.
            prompt = texts["prompt"]
            lines += [
                "",
                f"prompt    {'...' if prompt[_SHOWN_CHARACTERS:] else ''}{prompt[-_SHOWN_CHARACTERS:]}",
            ]
            lines.append(f"expected  {_shortened(texts['expected'], False)}")
            for name, side in self._sides.items():
                lines.append(f"{name:10}{_shortened(texts[name], side.answers[number].is_cut_off)}")
        return list(map(printable, lines))

    def _answers(self) -> list[dict[str, str]]:
        return [
            {"prompt": spell(self.tokenizer, x.prompt), "expected": spell(self.tokenizer, x.answer).strip()}
            | {name: side.answers[number].text for name, side in self._sides.items()}
            for number, x in enumerate(self.questions)
        ]

    def write(self, path: Path) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "model": str(self.saved.path),
            "step": self.saved.step,
            "data": self.data,
            "examples": self.examples,
            **_finite(self.trained.figures),
            "base": self.base and _finite(self.base.figures),
            "answers": [
                texts | {"cut_off": [x for x, side in self._sides.items() if side.answers[number].is_cut_off]}
                for number, texts in enumerate(self._answers())
            ],
        }
        try:
            path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise RecipeError(f"{path}: {error.strerror}. Choose another --output.") from None


def check_output(path: Path) -> None:
    """Refuses a place that cannot be written, and any file but an earlier result."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise RecipeError(f"{path.parent} is no folder that can be written to. Choose another --output.")
    if not os.path.lexists(path):
        return
    with suppress(OSError, ValueError, TypeError):
        if path.is_file() and {"format_version", "base", "answers"} <= set(json.loads(path.read_bytes())):
            return
    raise RecipeError(f"{path} exists, and `eval` did not write it. Choose another --output.")


def _shortened(text: str, is_cut_off: bool) -> str:
    return text[:_SHOWN_CHARACTERS] + ("..." if is_cut_off or text[_SHOWN_CHARACTERS:] else "")


def _finite(figures: dict[str, float]) -> dict[str, float | None]:
    """Returns the figures with None for NaN and infinity, which JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
