"""Read a batch's padding, examples and targets, with one wait for the device."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._transfers import Readout


@dataclass(frozen=True)
class Survey:
    """Its tensors are (batch, length) booleans on the host."""

    real: Tensor
    restarts: Tensor  # Real tokens at position 0 that are not the first real token of their row.
    targets: int | None  # How many positions are scored. None without labels, or if one is no class.
    pad_predicts: bool  # Whether a target is predicted from a pad position.
    jumps: bool  # Whether an unmasked row's positions break off to anything but 0.

    @cached_property
    def packed(self) -> bool:
        return bool(self.restarts.any())

    @property
    def starts(self) -> Tensor:
        """The first token of each example."""
        return self.restarts | (self.real & (self.real.cumsum(1) == 1))

    @cached_property
    def padded_on_the_right(self) -> bool:
        """Whether no padding comes before a real token of its row."""
        return not (self.real[:, 1:] & ~self.real[:, :-1]).any()

    @cached_property
    def padded(self) -> bool:
        return not self.real.all()

    @cached_property
    def has_holes(self) -> bool:
        """Whether some row has padding between real tokens."""
        run_starts = self.real & ~F.pad(self.real[:, :-1], (1, 0))
        return bool((run_starts.sum(1) > 1).any())


class PendingSurvey:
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
    def result(self) -> Survey:
        answers = dict(zip(self._names, self._answers.tensor(), strict=True)) if self._answers else {}
        has_mask, has_positions = "real" in answers, "zero" in answers
        nothing = torch.zeros(self._shape, dtype=torch.bool, device="cpu")
        real, scored = answers.get("real", ~nothing), answers.get("scored", nothing)
        return Survey(
            real=real,
            restarts=answers["zero"] & real & (real.cumsum(1) > 1) if has_positions else nothing,
            targets=None if "bad" not in answers or answers["bad"].any() else int(scored.sum()),
            pad_predicts=bool((scored & ~real).any()),
            jumps=has_positions and not has_mask and not (answers["step"] | answers["zero"]).all(),
        )


def survey(
    shape: tuple[int, int],
    mask: Tensor | None,
    positions: Tensor | None,
    targets: Tensor | None,
    classes: int,
) -> Survey:
    return PendingSurvey(shape, mask, positions, targets, classes).result
