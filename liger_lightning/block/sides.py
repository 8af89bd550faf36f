"""This module runs a block that takes or gives tensors beside the residual stream.

    h = the block of x        y = (h + third(h, a per-layer input)) * factor

Its attention may borrow an earlier layer's keys and values, or lend its own to later layers. Lent ones are
outputs of the autograd function, so autograd sums what the borrowers send back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..ops._accumulation import WeightProducts
from ..ops._attention import Segments
from ..ops._precision import matmul_dtype, product_buffer
from ..ops._rope import RopeTables
from . import lora_mlp
from .attention import Attention, AttentionSaved
from .branch import Branch, BranchSaved, Projections
from .context import BlockContext, backends_for
from .function import Pass, run_pass
from .kept_casts import Casts
from .recompute import Recompute


class Sides(NamedTuple):
    """These are a block's other inputs and outputs. All but `factor` are (..., tokens, width).

    Attributes:
        borrowed: The keys and values for its attention, or nothing.
        lends: Its keys and values follow its output, as (tokens, heads, size).
        per_layer_input: What multiplies the activation of its third branch, if it has one.
        factor: One value that multiplies its output, and is not trained.
    """

    borrowed: Sequence[Tensor]
    lends: bool
    per_layer_input: Tensor | None
    factor: Tensor | None


@dataclass
class _SavedSides(BranchSaved):
    """This record follows the branches', so that hooks see these tensors as they see all that is saved."""

    given: list[list[Tensor]] | None = None
    factor: Tensor | None = None


@dataclass
class _SidedPass(Pass):
    third: Branch | None
    lends: bool
    factor: Tensor | None

    def cast(self) -> list[Projections]:
        casts = super().cast()
        return casts if self.third is None else [*casts, self.third.cast(self.context, 16 * len(casts))]

    def _every_branch(self) -> list[Branch]:
        return self.branches if self.third is None else [*self.branches, self.third]

    def forward(
        self, casts: list[Projections], x: Tensor, kept: list[Tensor] | None = None
    ) -> tuple[Tensor, list[BranchSaved]]:
        y, saved = super().forward(casts[: len(self.branches)], x, kept)
        if self.third is not None:
            stream, y = y.flatten(0, -2), product_buffer(x, x.shape)
            saved.append(own := self.third.begin(self.context, stream))
            inner = self.third.run_core(self.context, casts[-1], own)
            self.third.finish_onto(self.context, casts[-1], own, inner, stream, y.flatten(0, -2))
        return y if self.factor is None else y.mul_(self.factor), saved

    def outputs(self, y: Tensor, saved: list[BranchSaved]) -> tuple[Tensor, ...]:
        return (y, *cast(AttentionSaved, saved[0].core).qkv[1:]) if self.lends else (y,)

    def thinned(self, saved: list[BranchSaved]) -> list[BranchSaved]:
        """The third branch is narrow, so its activations stay unless the whole layer runs again."""
        count, level = len(self.branches), self.context.recompute
        thirds = [] if level.reruns_layer else saved[count:]
        for own in thirds if not level.keeps_activations else ():
            own.normed = None
        sides = _SavedSides(given=[list(x.given) for x in self._every_branch()], factor=self.factor)
        self._let_go()
        return [*super().thinned(saved[:count]), *thirds, sides]

    def _let_go(self) -> None:
        for branch in self._every_branch():
            branch.given = ()
        if self.lends:
            cast(Attention, self.branches[0].core).later_grads = ()

    def backward(
        self, casts: list[Projections], saved: list[BranchSaved], dy: Tensor, *later: Tensor
    ) -> list[Tensor]:
        sides = cast(_SavedSides, saved.pop())
        for branch, given in zip(self._every_branch(), sides.given or (), strict=True):
            branch.given = given
        if self.lends:
            cast(Attention, self.branches[0].core).later_grads = later
        if sides.factor is not None:
            dy = torch.mul(dy, sides.factor, out=dy.new_empty(dy.shape))
        main, grads = Pass(self.context, self.branches, self.parallel, []), list[Tensor]()
        if self.third is not None:
            if self.context.recompute.reruns_layer:
                self._run_again(main, self.third, casts, saved)
            low = dy.to(self.context.dtype)
            dy, _, grads = self.third.backward(main.context, casts[-1], saved.pop(), low, dy, False)
            del low
        dx, *more = main.backward(casts[: len(self.branches)], saved, dy)
        self._let_go()
        return [dx, *grads, *more]

    @staticmethod
    def _run_again(main: Pass, third: Branch, casts: list[Projections], saved: list[BranchSaved]) -> None:
        """The third branch needs the second's output. So `main` runs to its end, and keeps what it makes."""
        x, kept = saved[0].stream, saved[0].kept
        main.context = main.context._replace(recompute=Recompute.MLP if main.is_tiled(x) else Recompute.CHEAP)
        y, saved[:] = main.forward(casts[:-1], x, kept)
        saved[:] = main.thinned(saved)
        saved.append(own := third.begin(main.context, y))
        third.finish(main.context, casts[-1], own, third.run_core(main.context, casts[-1], own))


def block_with_sides(
    x: Tensor,
    sides: Sides,
    branches: list[Branch],
    parallel: bool,
    segments: Segments | None,
    rope: RopeTables | None,
    recompute: Recompute,
    backend: str,
    draw_key: Callable[[torch.device], int | Tensor],
    casts: Casts | None = None,
    products: WeightProducts | None = None,
) -> tuple[Tensor, ...]:
    """Returns the output, and then what is lent. With a per-layer input, the last branch is the third."""
    key = draw_key(x.device) if any(branch.draws for branch in branches) else 0
    context = BlockContext(
        segments, rope, matmul_dtype(x), backend, backends_for(x, backend), recompute, key, casts, products
    )
    branches = [lora_mlp.where_it_suits(branch, context) for branch in branches]

    def as_rows(given: Tensor) -> Tensor:
        return given.flatten(0, -2).to(x.device, context.dtype)

    branches[0].given = list(map(as_rows, sides.borrowed))
    if sides.per_layer_input is not None:
        branches[-1].given = [as_rows(sides.per_layer_input)]
    weights, inputs = list[Tensor](), list[Tensor]()
    for branch in reversed(branches):
        trained = branch.trained()
        weights += trained
        inputs += [*trained, *branch.given]
    third = None if sides.per_layer_input is None else branches.pop()
    run = _SidedPass(context, branches, parallel, weights, third, sides.lends, sides.factor)
    return run_pass(run, x, inputs)
