"""Reads teachers' top-k outputs from FuseLLM's columns, and combines them into one distribution."""

import hashlib
import itertools
import re
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..errors import RecipeError
from .columns import Row
from .formats import Record
from .notes import RowNotes
from .token_rows import IGNORED, TokenRow, take_token_marks

FORMAT_VERSION = 1
# The logit of a slot that holds no token. Finite, since the guard looks for infinities in a batch.
ABSENT = -1e30
_COLUMNS = re.compile(r"format_version|vocabulary|input_ids|labels|attention_mask|per_step_\w+|metric_ce\w*")
_MEND = "Mend or remove the row."


def columns(teacher: int) -> tuple[str, str, str]:
    """Returns the logits, ids and cross-entropy of the first teacher (0), or of a further one."""
    if teacher == 0:
        return "per_step_logits", "per_step_indices", "metric_ce"
    n = teacher - 1
    return f"per_step_aligned_logits_{n}", f"per_step_aligned_indices_{n}", f"metric_ce_aligned_{n}"


def vocabulary_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    return hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def _numbers(values: object, name: str) -> np.ndarray:
    try:
        numbers = np.array(values, dtype=np.float64) if isinstance(values, list) else None
    except (TypeError, ValueError, OverflowError):
        numbers = None
    if numbers is None or numbers.ndim != 1:
        raise RecipeError(f"`{name}` does not hold the numbers that it should. {_MEND}")
    if len(bad := numbers[~(np.abs(numbers) < -ABSENT)]):
        raise RecipeError(f"`{name}` holds {bad[0]}, which is no finite logit or id. {_MEND}")
    return numbers


def _table(row: Row, name: str, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a list for each real token as a matrix, and which of its slots are filled."""
    lists = row.get(name)
    if not isinstance(lists, list) or not all(isinstance(entry, list) for entry in lists):
        raise RecipeError(f"`{name}` is missing, or is not a list for each token. {_MEND}")
    lists = list(itertools.compress(lists, real)) if len(lists) == len(real) else lists
    if len(lists) != real.sum():
        raise RecipeError(f"`{name}` has {len(lists)} entries for {real.sum()} tokens. {_MEND}")
    sizes = np.array([len(entry) for entry in lists])
    filled = np.arange(max(sizes.max(), 1)) < sizes[:, None]
    table = np.zeros(filled.shape)
    table[filled] = _numbers(list(itertools.chain.from_iterable(lists)), name)
    return table, filled


@dataclass(frozen=True)
class StoredTeachers:
    classes: int
    vocabulary: str
    temperature: float
    by_lowest_ce: bool
    weights: tuple[float, ...] | None

    def record(self, whole: Row, notes: RowNotes) -> Record | None:
        """Removes the teachers' columns from a row. Returns None if no token is a target."""
        row = {name: whole.pop(name) for name in list(whole) if _COLUMNS.fullmatch(name)}
        if str(row.get("format_version") or FORMAT_VERSION) != str(FORMAT_VERSION):
            raise RecipeError(f"the row has format version {row['format_version']}. Upgrade liger-lightning.")
        if row.get("vocabulary") not in (None, self.vocabulary):
            raise RecipeError(
                "the teacher's outputs were stored for another vocabulary. Use the tokenizer that wrote them."
            )
        if row.get("vocabulary") is None:
            notes.add("the row names no `vocabulary`, so the teacher's token ids are taken to be the model's")
        ids = _numbers(row["input_ids"], "input_ids")
        labels, mask = (
            default if row.get(name) is None else _numbers(row[name], name)
            for name, default in (("labels", ids), ("attention_mask", np.ones_like(ids)))
        )
        if not len(ids) == len(labels) == len(mask) or ((labels != ids) & (labels != IGNORED)).any():
            raise RecipeError(
                "`labels` and `attention_mask` must be as long as `input_ids`, and each label its own token "
                f"or -100. {_MEND}"
            )
        real, learned, starts = mask != 0, labels != IGNORED, tuple[int, ...]()
        if not notes.is_legacy:
            real, learned, starts = take_token_marks(whole, mask, learned, notes)
        if starts:
            raise RecipeError(
                "the row is packed, so its teacher may have read across examples. Store one example a row."
            )
        targets = learned[real]
        if not targets[1:].any():
            return None
        tokens = TokenRow(self._ids(ids[real], "input_ids").tolist(), targets)
        first = self._distribution(row, 0, real)
        if (first[0][:-1, 0][targets[1:]] == ABSENT).any():
            raise RecipeError(f"`per_step_logits` is empty for a token that is a target. {_MEND}")
        logits, indices = [], []
        for teacher, weight in self._shares(row).items():
            own = self._distribution(row, teacher, real, first) if teacher else first
            logits.append(np.where(own[0] == ABSENT, ABSENT, (own[0] + np.log(weight)) * self.temperature))
            indices.append(own[1])
        return Record((tokens,), teacher=np.hstack(logits + indices).astype(np.float32))

    def _ids(self, values: np.ndarray, name: str) -> np.ndarray:
        if len(bad := values[(values < 0) | (values >= self.classes) | (values % 1 != 0)]):
            raise RecipeError(
                f"`{name}` holds the id {bad[0]:.10g}, and the model has {self.classes:,} tokens. "
                "Use a teacher with the model's vocabulary."
            )
        return values.astype(np.int64)

    def _distribution(
        self, row: Row, teacher: int, real: np.ndarray, otherwise: tuple[np.ndarray, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns log-probabilities and ids. Where a further teacher has none, the first one's stand in."""
        names = columns(teacher)
        (logits, filled), (indices, same) = _table(row, names[0], real), _table(row, names[1], real)
        if not np.array_equal(filled, same):
            raise RecipeError(f"`{names[0]}` and `{names[1]}` differ in length for some token. {_MEND}")
        cooled = np.where(filled, logits / self.temperature, ABSENT)
        logprobs = np.where(filled, cooled - np.logaddexp.reduce(cooled, 1, keepdims=True), ABSENT)
        own = logprobs, self._ids(indices, names[1])
        if otherwise is None or filled[:, 0].all():
            return own
        standing_in = np.where(filled[:, :1], ABSENT, otherwise[0])
        return np.hstack([own[0], standing_in]), np.hstack([own[1], otherwise[1]])

    def _shares(self, row: Row) -> dict[int, float]:
        """Returns the teachers that count in this row, and by how much."""
        further = (re.fullmatch(r"per_step_aligned_(?:logits|indices)_(\d+)", name) for name in row)
        teachers = [0, *sorted({int(match[1]) + 1 for match in further if match})]
        if self.by_lowest_ce:
            names = [columns(teacher)[2] for teacher in teachers]
            if missing := [name for name in names if row.get(name) is None]:
                raise RecipeError(
                    f"`objective.combine: lowest_ce` needs {', '.join(missing)}, which the row lacks. "
                    "Add each teacher's cross-entropy, or use `combine: weighted`."
                )
            return {teachers[int(np.argmin([_numbers([row[name]], name)[0] for name in names]))]: 1.0}
        weights = self.weights or (1.0,) * len(teachers)
        if len(weights) != len(teachers):
            raise RecipeError(
                f"`objective.teacher_weights` has {len(weights)} numbers, and the row has the teachers "
                f"{', '.join(columns(teacher)[0] for teacher in teachers)}. Give one for each."
            )
        return {teacher: w / sum(weights) for teacher, w in zip(teachers, weights, strict=True) if w}
