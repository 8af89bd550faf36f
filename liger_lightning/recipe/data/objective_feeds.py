"""Builds the batches of objectives. Their rows are never packed, so a row is one example."""

from collections.abc import Sequence

import numpy as np
import torch

from .feed import Batch, Feed, RowNumbers, StoredSequence
from .images.workers import Numbers
from .stored_teachers import ABSENT


class AnswerFeed(Feed):
    """Serves rows that have two sequences and count once, however long they are."""

    def row_weights(self, rows: RowNumbers) -> np.ndarray:
        return np.ones(len(rows), dtype=np.int64)

    def sequence(self, row: int, second: bool) -> StoredSequence:
        tokenised, index = self.place(row)
        return tokenised.sequence(index, second)

    def sequences(self, rows: RowNumbers, second: bool) -> Batch:
        return self.pad([[self.sequence(row, second)] for row in rows]) | self.name_images(rows, second)

    def collate(self, rows: RowNumbers) -> Batch:
        return super().collate(rows) | {"row": torch.tensor(list(rows) or [0])}


class PairFeed(AnswerFeed):
    """Serves each row's chosen answer, then its rejected one."""

    def chosen_targets(self, rows: RowNumbers) -> int:
        return sum(tokenised.first_supervised[index] for tokenised, index in map(self.place, rows))

    def token_ids(self, row: int) -> list[np.ndarray]:
        return [self.sequence(row, second)[0] for second in (False, True)]

    def scored_together(self, rows: RowNumbers) -> Numbers:
        return self.image_numbers(rows) + self.image_numbers(rows, True)

    def collate(self, rows: RowNumbers) -> Batch:
        rejected = {f"rejected_{name}": values for name, values in self.sequences(rows, True).items()}
        return super().collate(rows) | rejected


class JudgedFeed(AnswerFeed):
    """Serves an answer that is desirable or not, then its prompt with another answer for KTO's baseline."""

    _partners: np.ndarray | None = None

    def sequence(self, row: int, second: bool) -> StoredSequence:
        ids, targets = super().sequence(row, False)
        if not second:
            return ids, targets
        if self._partners is None:
            # Not the next row, which often has the same prompt.
            order = np.random.RandomState(self.seed).permutation(len(self))
            self._partners = np.roll(order, -1)[np.argsort(order)]
        other_ids, other_targets = super().sequence(self._partners[row], False)
        end, start = targets.argmax(), other_targets.argmax()
        return (
            np.concatenate([ids[:end], other_ids[start:]])[: self.longest],
            np.concatenate([targets[:end], other_targets[start:]])[: self.longest],
        )

    def collate(self, rows: RowNumbers) -> Batch:
        desirable = [bool(tokenised.desirable[index]) for tokenised, index in map(self.place, rows)]
        return super().collate(rows) | {"desirable": torch.tensor(desirable or [True])}


class TaughtFeed(Feed):
    """Serves rows with their stored logits and ids, at the positions that predict a target."""

    def collate(self, rows: RowNumbers) -> Batch:
        batch = super().collate(rows)
        stored: Sequence[np.ndarray] = [
            tokenised.teacher(index) for tokenised, index in map(self.place, rows)
        ]
        shape = (*batch["labels"].shape, max((table.shape[1] // 2 for table in stored), default=1))
        logits, indices = np.full(shape, ABSENT, dtype=np.float32), np.zeros(shape, dtype=np.int64)
        for number, table in enumerate(stored):
            place = number, np.flatnonzero(batch["labels"][number, 1:] >= 0), slice(table.shape[1] // 2)
            logits[place], indices[place] = np.hsplit(table, 2)
        return batch | {
            "teacher_logits": torch.from_numpy(logits),
            "teacher_indices": torch.from_numpy(indices),
        }
