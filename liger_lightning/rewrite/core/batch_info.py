"""Read a batch's padding, examples and targets, with one wait for the device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..._compat.transfers import Readout

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class BatchInfo:
    """Its arrays are (batch, length) booleans. NumPy reads them soonest, while the device idles."""

    real: Flags
    restarts: Flags  # Real tokens at position 0 that are not the first real token of their row.
    targets: int | None  # How many positions are scored. None without labels, or if one is no class.
    pad_predicts: bool  # Whether a target is predicted from a pad position.
    jumps: bool  # Whether an unmasked row's positions break off to anything but 0.

    @cached_property
    def packed(self) -> bool:
        return bool(self.restarts.any())

    @property
    def starts(self) -> Flags:
        """The first token of each example."""
        return self.restarts | _first_of_each_row(self.real)

    @cached_property
    def run_starts(self) -> Flags:
        """Real tokens that follow padding, or begin their row."""
        starts = self.real.copy()
        starts[:, 1:] &= ~self.real[:, :-1]
        return starts

    @cached_property
    def padded_on_the_right(self) -> bool:
        """Whether no padding comes before a real token of its row."""
        return not self.run_starts[:, 1:].any()

    @cached_property
    def padded(self) -> bool:
        return not self.real.all()

    @cached_property
    def has_holes(self) -> bool:
        """Whether some row has padding between real tokens."""
        return bool(np.count_nonzero(self.run_starts) > np.count_nonzero(self.real.any(1)))


def _first_of_each_row(real: Flags) -> Flags:
    first = np.zeros_like(real)
    if real.size:
        first[np.arange(len(real)), real.argmax(1)] = True
    return first & real


class PendingBatchInfo:
    """The device answers in its own time, and the host waits only when it needs the `result`.

    Python that runs until then, such as a wrapper's that builds masks, overlaps the device's earlier work.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        mask: Tensor | None,
        positions: Tensor | None,
        targets: Tensor | None,
        classes: int,
    ) -> None:
        """`targets` are the labels, shifted to the positions that predict them."""
        questions = {}
        if mask is not None:
            questions["real"] = mask != 0
        if positions is not None:
            questions["zero"] = (positions == 0).expand(shape)
            questions["step"] = F.pad(positions.diff() == 1, (1, 0), value=True).expand(shape)
        if targets is not None:
            questions["scored"] = targets != -100
            questions["bad"] = questions["scored"] & ((targets < 0) | (targets >= classes))
        self._shape, self._names, self._answers = shape, list(questions), None
        if questions:
            device = next(iter(questions.values())).device
            self._answers = Readout(torch.stack([x.to(device) for x in questions.values()]))

    @cached_property
    def result(self) -> BatchInfo:
        arrays = self._answers.tensor().numpy() if self._answers else ()
        answers = dict(zip(self._names, arrays, strict=True))
        has_mask, has_positions = "real" in answers, "zero" in answers
        nothing = np.zeros(self._shape, bool)
        real, scored = answers.get("real", ~nothing), answers.get("scored", nothing)
        return BatchInfo(
            real=real,
            restarts=answers["zero"] & real & ~_first_of_each_row(real) if has_positions else nothing,
            targets=None if "bad" not in answers or answers["bad"].any() else int(np.count_nonzero(scored)),
            pad_predicts=bool((scored & ~real).any()),
            jumps=has_positions and not has_mask and not (answers["step"] | answers["zero"]).all(),
        )


def survey(
    shape: tuple[int, int],
    mask: Tensor | None,
    positions: Tensor | None,
    targets: Tensor | None,
    classes: int,
) -> BatchInfo:
    return PendingBatchInfo(shape, mask, positions, targets, classes).result
