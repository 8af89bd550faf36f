"""This module runs a branch that takes each token on its own, a tile of tokens at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .branch import Branch, BranchSaved, Projections
from .context import TILE_ROWS as TILE_ROWS
from .context import BlockContext


def _tiles(context: BlockContext, rows: int) -> Iterator[tuple[BlockContext, slice]]:
    for first in range(0, rows, TILE_ROWS):
        yield context._replace(first_row=first, products=None), slice(first, first + TILE_ROWS)


def forward(
    context: BlockContext, branch: Branch, cast: Projections, begun: BranchSaved, stream: Tensor, out: Tensor
) -> None:
    """Fills `out` with `stream` plus the branch."""
    assert begun.normed is not None
    for own, rows in _tiles(context, len(out)):
        saved = BranchSaved(normed=begun.normed[rows])
        branch.finish_onto(own, cast, saved, branch.run_core(own, cast, saved), stream[rows], out[rows])


def backward(
    context: BlockContext, branch: Branch, cast: Projections, begun: BranchSaved, dy: Tensor, skip: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Does what `Branch.backward` does. The tiles' gradients are summed in fp32."""
    x, begun.normed = begun.stream, None
    dx, sums = torch.empty_like(x), list[Tensor]()
    for own, rows in _tiles(context, len(x)):
        saved = branch.begin(own, x[rows])
        inner = branch.run_core(own, cast, saved, branch.post is not None)
        if branch.post is not None:
            branch.finish(own, cast, saved, inner)
        del inner
        dx[rows], _, grads = branch.backward(own, cast, saved, dy[rows], skip[rows], False)
        if sums:
            sums = [total.add_(grad) for total, grad in zip(sums, grads, strict=True)]
        else:
            sums = [grad.to(torch.promote_types(grad.dtype, torch.float32)) for grad in grads]
        del grads
    return dx, sums
