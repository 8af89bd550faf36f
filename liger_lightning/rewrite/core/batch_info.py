"""This module reads a batch's padding, examples and targets, with one wait for the device."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..._compat.host_copies import on_host
from ..._compat.transfers import Readout
from .prefixes import SHORTEST, Integers, Prefixes, find_prefixes

Flags = NDArray[np.bool_]
# M-RoPE gives a token its time, row and column. A fourth axis, which comes first, is its place in the text.
_IMAGE_AXES = 3


@dataclass(frozen=True)
class BatchInfo:
    """It says where a batch's padding and examples are.

    Its arrays are (batch, length) booleans, which NumPy reads soonest, while the device idles.
    """

    real: Flags
    restarts: Flags  # These real tokens are at position 0, but are not the first real token of their row.
    targets: int | None  # This many positions are scored. It is None without labels, or if one is no class.
    pad_predicts: bool  # A target is predicted from a pad position.
    jumps: bool  # An unmasked row's positions break off to anything but 0.
    # These two are read only to look for common openings. The positions may have one row for all.
    tokens: Integers | None = None
    positions: Integers | None = None

    @classmethod
    def of_rows(cls, real: Flags, pad_predicts: bool = False) -> "BatchInfo":
        """Returns a batch that has one example in each row."""
        return cls(real, np.zeros_like(real), 0, pad_predicts, False)

    @cached_property
    def packed(self) -> bool:
        return bool(self.restarts.any())

    @property
    def starts(self) -> Flags:
        """Returns flags for the first token of each example."""
        return self.restarts | _first_of_each_row(self.real)

    @cached_property
    def run_starts(self) -> Flags:
        """Returns flags for the real tokens that follow padding, or begin their row."""
        starts = self.real.copy()
        starts[:, 1:] &= ~self.real[:, :-1]
        return starts

    @cached_property
    def padded_on_the_right(self) -> bool:
        """Returns whether no padding comes before a real token of its row."""
        return not self.run_starts[:, 1:].any()

    @cached_property
    def padded(self) -> bool:
        return not self.real.all()

    @cached_property
    def has_holes(self) -> bool:
        """Returns whether some row has padding between real tokens."""
        return bool(np.count_nonzero(self.run_starts) > np.count_nonzero(self.real.any(1)))

    def prefixes(self, by_column: bool, shortest: int = SHORTEST) -> Prefixes:
        """Returns what the examples have in common, in tokens and positions. No row may have holes.

        With `by_column`, only examples that start in the same column share anything.
        """
        assert self.tokens is not None
        values = self.tokens if self.positions is None else self.tokens + (self.positions << 32)
        starts = self.starts
        columns = starts.nonzero()[1].tolist()
        values, bounds = values[self.real], np.flatnonzero(starts[self.real]).tolist()
        examples = [values[start:end] for start, end in pairwise([*bounds, len(values)])]
        return find_prefixes(examples, columns if by_column else None, shortest)


def _first_of_each_row(real: Flags) -> Flags:
    first = np.zeros_like(real)
    if real.size:
        first[np.arange(len(real)), real.argmax(1)] = True
    return first & real


class PendingBatchInfo:
    """It reads a batch while the device takes its time. The host waits only when it needs the `result`.

    Python that runs until then, such as a wrapper's that builds masks, overlaps the device's earlier work.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        mask: Tensor | None,
        positions: Tensor | None,
        targets: Tensor | None,
        classes: int | None,
        tokens: Tensor | None = None,
    ) -> None:
        """`targets` are the labels, shifted to the positions that predict them.

        `tokens` are read too if that adds no wait.
        """
        questions = {}
        if mask is not None:
            questions["real"] = mask != 0
        if positions is not None and positions.ndim == 3 and len(positions) == _IMAGE_AXES:
            # They may jump, as they do at an image.
            questions["zero"] = (positions == 0).all(0).expand(shape)
        elif positions is not None:
            in_text = positions[0] if positions.ndim == 3 else positions
            questions["zero"] = (in_text == 0).expand(shape)
            questions["step"] = F.pad(in_text.diff() == 1, (1, 0), value=True).expand(shape)
        if targets is not None:
            questions["scored"] = targets != -100
            questions["bad"] = questions["scored"] & ((targets < 0) | (targets >= (classes or 2**62)))
        self._shape, self._names, self._answers = shape, list(questions), None
        self._values: list[Readout] = []
        if tokens is not None and (shape[0] > 1 or positions is not None):
            wanted = [tokens] if positions is None or positions.ndim == 3 else [tokens, positions]
            values = [on_host(x)[0] for x in wanted]
            waits_on = {x.device for x in questions.values()}
            # These copies are queued first, so they have arrived when the answers have.
            if all((x.is_cpu or waits_on == {x.device}) and not x.is_floating_point() for x in values):
                self._values = [Readout(x) for x in values]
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
        tokens, positions = [*(x.arrived().long().numpy() for x in self._values), None, None][:2]
        return BatchInfo(
            real=real,
            restarts=answers["zero"] & real & ~_first_of_each_row(real) if has_positions else nothing,
            targets=None if "bad" not in answers or answers["bad"].any() else int(np.count_nonzero(scored)),
            pad_predicts=bool((scored & ~real).any()),
            jumps="step" in answers and not has_mask and not (answers["step"] | answers["zero"]).all(),
            tokens=tokens,
            positions=positions,
        )


def start_reading(
    shape: tuple[int, int],
    mask: object,
    positions: object,
    targets: Tensor | None,
    classes: int | None = None,
    tokens: object = None,
) -> PendingBatchInfo | None:
    """Starts to read a batch.

    Returns None unless the mask and the positions have one value for each token.
    """
    if not (mask is None or (isinstance(mask, Tensor) and mask.shape == shape)):
        return None
    if not (positions is None or (isinstance(positions, Tensor) and _fit(positions, shape))):
        return None
    fitting = targets if targets is not None and targets.shape == shape else None
    ids = tokens if isinstance(tokens, Tensor) and tokens.shape == shape else None
    return PendingBatchInfo(shape, mask, positions, fitting, classes, ids)


def _fit(positions: Tensor, shape: tuple[int, int]) -> bool:
    has_its_axes = positions.shape[:-2] in ((), (1,), (_IMAGE_AXES,), (_IMAGE_AXES + 1,))
    return has_its_axes and positions.shape[-2:] in (shape, (1, shape[1]))
