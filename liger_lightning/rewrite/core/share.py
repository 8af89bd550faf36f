"""Under sequence parallelism, ranks get the same batch. This module cuts one rank's share out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._compat.host_copies import on_host, send_batch
from ..._compat.transfers import send
from ...ops._attention import Shares
from .batch_info import BatchInfo, start_reading
from .calls import Arguments
from .layout import Layout, SteadyShapes, lay_out
from .reasons import Reason

_CUT = ("input_ids", "labels", "attention_mask", "position_ids")
_PASSED_ON = ("return_dict", "num_items_in_batch")


class CannotShareRows(ValueError):
    """Sequence parallelism has no slow path, so this is raised where other features would fall back."""

    def __init__(self, why: str) -> None:
        super().__init__(f"Ranks cannot share each row, because {why}.")
        self.why = why


@dataclass(frozen=True)
class Share:
    """It is a run of the batch's real tokens, as one row that ends in one pad position.

    That position holds the last token's label. It also has the whole batch's largest position, by which
    some kinds of RoPE choose their frequencies.

    Attributes:
        inputs: The model's arguments.
        positions: Those of the backbone's arguments that place the tokens, where it takes them.
        weight: The share's part in the whole batch's loss.
        slots: Its part of the padded batch's size.
    """

    inputs: dict[str, Tensor]
    positions: dict[str, Tensor]
    layout: Layout
    weight: float
    slots: int


class SequenceGroup:
    """These are the ranks that share each row."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self._steady, self._has_compared = group, SteadyShapes(), False

    def share_of(self, arguments: Arguments) -> Share:
        for name, value in arguments.items():
            if not (name in _CUT or name in _PASSED_ON or value is None or value is False):
                raise CannotShareRows(Reason.ARGUMENT.words(name))
        tokens, labels, *optional = on_host(*map(arguments.get, _CUT))
        mask, positions = (x if x is None else x.cpu() for x in optional)
        device, tokens = arguments["input_ids"].device, tokens.cpu()
        targets = F.pad(labels.cpu()[..., 1:], (0, 1), value=-100)
        batch = _read(tokens, mask, positions, targets)
        self._compare_first_batch([*tokens.shape, int(batch.real.sum()), int(tokens.sum())], device)
        ranks, (rows, length) = self.group.size(), tokens.shape
        filled = _filled_to_divide(batch, ranks)
        whole = lay_out(filled, True, self._steady)
        places = torch.arange(rows * length) if whole.index is None else whole.index
        own = places.chunk(ranks)[self.group.rank()]

        def cut(x: Tensor, filler: int) -> Tensor:
            return F.pad(x.expand(rows, length), (0, 0, 0, len(filled.real) - rows), value=filler).take(own)

        def with_largest(x: Tensor) -> Tensor:
            return F.pad(cut(x, 0), (0, 1), value=int(x.max()))

        real, columns = torch.arange(len(own) + 1)[None] < len(own), torch.arange(length)
        inputs = {
            "input_ids": F.pad(cut(tokens, 0), (0, 1))[None],
            "attention_mask": real.long(),
            "labels": F.pad(cut(targets, -100), (1, 0), value=-100)[None],
        }
        placing = {
            "position_ids": send(with_largest(columns if positions is None else positions)[None], device),
            "cache_position": send(with_largest(columns), device),
        }
        layout = lay_out(BatchInfo.of_rows(real.numpy()), True).to(device)
        shares = Shares(self.group, replace(whole, index=None).to(device).segments)
        layout = replace(layout, segments=replace(layout.segments, shares=shares))
        weight = int((inputs["labels"] != -100).sum()) / max(int((targets != -100).sum()), 1)
        if arguments.get("num_items_in_batch") is not None:  # The model divides its sum by that itself.
            weight = 1.0
        return Share(send_batch(inputs, device), placing, layout, weight, -(-rows * length // ranks))

    def whole_loss(self, loss: Tensor, share: Share) -> Tensor:
        """Returns the whole batch's loss. The mean of its gradients over the ranks is the whole batch's."""
        part = (loss if share.weight else loss.nan_to_num()) * share.weight  # A mean of nothing may be NaN.
        total = part.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (part - part.detach()) * self.group.size()

    def _compare_first_batch(self, facts: list[int], device: torch.device) -> None:
        both_ways = [*facts, *(-x for x in facts)]
        if not self._has_compared and least(both_ways, self.group, device) != both_ways:
            raise CannotShareRows(Reason.BATCHES_DIFFER.words())
        self._has_compared = True


def least(values: Sequence[int], group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """Returns each value's minimum over the ranks. It waits for them."""
    sent = torch.tensor(values, device=device)
    dist.all_reduce(sent, dist.ReduceOp.MIN, group)
    return sent.tolist()


def _read(tokens: Tensor, mask: Tensor | None, positions: Tensor | None, targets: Tensor) -> BatchInfo:
    pending = start_reading((tokens.shape[0], tokens.shape[1]), mask, positions, targets)
    if pending is None or (positions is not None and positions.ndim != 2):
        raise CannotShareRows(Reason.NOT_FLAT.words())
    batch = pending.result
    obstacles = {
        Reason.LABELS_DO_NOT_FIT: batch.targets is None,
        Reason.POSITIONS_JUMP: batch.jumps,
        Reason.PAD_PREDICTS: batch.pad_predicts,
        Reason.POSITIONS_UNKNOWN: positions is None and not batch.padded_on_the_right,
    }
    for reason, holds in obstacles.items():
        if holds:
            raise CannotShareRows(reason.words())
    return batch


def _filled_to_divide(batch: BatchInfo, ranks: int) -> BatchInfo:
    """Adds rows of one token, which nothing reads, until each rank gets as many tokens and at least one."""
    tokens = int(batch.real.sum())
    added = np.zeros((-tokens % ranks if tokens else ranks, batch.real.shape[1]), bool)
    restarts = np.vstack([batch.restarts, added])
    added[:, 0] = True
    return replace(batch, real=np.vstack([batch.real, added]), restarts=restarts)
