"""This module gives each packed example its own row, for code that takes no boundaries between examples."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..core.batch_info import BatchInfo
from ..core.calls import Arguments, Result, map_output, map_tensors
from ..core.declined import Declined
from ..core.layout import Layout, lay_out
from .padding_guard import guard


def _move(x: Tensor, source: Layout, target: Layout) -> Tensor:
    taken, placed = source.to(x.device).index, target.to(x.device).index
    assert taken is not None and placed is not None
    whole = x.new_zeros((target.shape[0] * target.shape[1], *x.shape[2:]))
    return whole.index_copy(0, placed, x.flatten(0, 1).index_select(0, taken)).unflatten(0, target.shape)


def run_unpacked(
    batch: BatchInfo,
    keeps_padding: bool,
    arguments: Arguments,
    run: Callable[[Arguments, Tensor], Result],
    on_gradient: Callable[[], None],
) -> Result:
    """Returns what `run` gives for the new rows, in the batch's own shape.

    `run` also gets the new rows' mask, on the host. Padding that is kept goes with the example before it.
    """
    packed, (rows, length) = lay_out(batch, not keeps_padding), batch.real.shape
    skips_padding = packed.index is not None
    packed = packed if skips_padding else replace(packed, index=torch.arange(rows * length))
    is_used = torch.arange(packed.segments.longest) < torch.tensor(packed.segments.lengths)[:, None]
    apart = Layout((len(is_used), is_used.shape[1]), is_used.flatten().nonzero()[:, 0], packed.segments)

    def unpack(x: Tensor) -> Tensor:
        if x.shape[1:] in ((rows, length), (1, length)) and not x.is_floating_point():
            return torch.stack([unpack(axis) for axis in x])  # These are positions on several axes.
        if x.ndim < 2 or x.shape[1] != length or len(x) not in (1, rows):
            return x
        return _move(x.expand(rows, *x.shape[1:]), packed, apart)

    def unpack_item(x: Tensor) -> Tensor:
        """A list's matrices are images' features, whose shape may be the batch's by chance."""
        return x if x.ndim == 2 and x.is_floating_point() else unpack(x)

    def pack_rows(x: Tensor) -> Tensor:
        y, index = _move(x, apart, packed), packed.to(x.device).index
        return guard(y, index, rows * length, on_gradient) if skips_padding and index is not None else y

    def pack(x: Tensor) -> Tensor:
        if x.ndim > 2 and x.shape[:2] == apart.shape:
            return pack_rows(x)
        if x.ndim == 2 and len(x) == is_used.numel():
            return pack_rows(x.unflatten(0, apart.shape)).flatten(0, 1)
        if x.ndim > 2 and len(x) == apart.shape[0] and x.shape[1] % apart.shape[1] == 0:
            raise Declined("this model returns several rows for each token")
        return x

    real = _move(torch.from_numpy(batch.real), packed, apart) if keeps_padding else is_used
    given = {
        name: map_tensors(unpack_item if type(x) is list else unpack, x)
        for name, x in arguments.items()
        if name != "attention_mask"
    }
    device = next(x.device for x in given.values() if isinstance(x, Tensor))
    given["attention_mask"] = real.to(device, torch.long)
    return map_output(pack, run(arguments.changed(given), real))
