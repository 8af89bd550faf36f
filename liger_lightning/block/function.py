"""This module runs a layer's branches as one autograd function, on a flat run of tokens.

    h = x + first(x)        y = h + second(h)

In a parallel layer, the second branch takes x in place of h. A branch on its own has no residual: the layer's
own code adds it. The residual stream keeps its dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import reshaped_apart
from ..ops._accumulation import InPlace, WeightProducts, any_has_a_gradient
from ..ops._attention import Segments
from ..ops._autograd import Context, FusedFunction, Gradients, Unchanged
from ..ops._precision import matmul_dtype, product_buffer, without_autocast
from ..ops._rope import RopeTables
from . import lora_mlp, tiles
from .branch import Branch, BranchSaved, Projections
from .context import BlockContext, backends_for
from .kept_casts import Casts
from .recompute import Recompute
from .record import Operand, flatten, unflatten


@dataclass
class Pass:
    """This is one call of a block, in both directions. `weights` are its trained tensors."""

    context: BlockContext
    branches: list[Branch]
    parallel: bool
    weights: list[Tensor]

    def cast(self) -> list[Projections]:
        return [branch.cast(self.context, 16 * number) for number, branch in enumerate(self.branches)]

    def up_to_the_last_core(
        self, casts: list[Projections], x: Tensor, kept: list[Tensor] | None = None
    ) -> tuple[list[BranchSaved], Tensor]:
        """Returns what each branch has saved so far, and the residual stream that the last one adds to."""
        context, first = self.context, self.branches[0]
        saved = [first.begin(context, x)]
        saved[0].kept = kept
        if len(self.branches) == 1:
            return saved, x
        added = first.finish(context, casts[0], saved[0], first.run_core(context, casts[0], saved[0]))
        if self.parallel:
            return [*saved, self.branches[1].begin(context, x)], x + added
        saved.append(self.branches[1].begin(context, added, x))
        return saved, saved[1].stream

    def is_tiled(self, x: Tensor) -> bool:
        """Returns whether the last branch is run again anyway, and its activations would set the peak."""
        is_redone = self.context.recompute.reruns_mlp and len(self.branches) == 2
        return is_redone and not self.branches[1].core.mixes and x.shape[0] >= 2 * tiles.TILE_ROWS

    def forward(
        self, casts: list[Projections], x: Tensor, kept: list[Tensor] | None = None
    ) -> tuple[Tensor, list[BranchSaved]]:
        context, last = self.context, self.branches[-1]
        saved, stream = self.up_to_the_last_core(casts, x.flatten(0, -2), kept)
        if self.is_tiled(stream):
            y = product_buffer(x, x.shape)
            tiles.forward(context, last, casts[1], saved[1], stream, y.flatten(0, -2))
            return y, saved
        inner = last.run_core(context, casts[-1], saved[-1])
        if len(saved) == 1:
            y = last.finish(context, casts[0], saved[0], inner)
            # Not a view, so that the layer's own code may change it in place.
            return reshaped_apart(y, (*x.shape[:-1], y.shape[-1])), saved
        y = product_buffer(x, x.shape)
        last.finish_onto(context, casts[1], saved[1], inner, stream, y.flatten(0, -2))
        return y, saved

    def outputs(self, y: Tensor, saved: list[BranchSaved]) -> Tensor | tuple[Tensor, ...]:
        return y

    def thinned(self, saved: list[BranchSaved]) -> list[BranchSaved]:
        """Returns the records without what the `recompute` level works out again."""
        level = self.context.recompute
        if level.reruns_layer:
            return [
                BranchSaved(saved[0].stream, kept=self.branches[0].core.costly(self.context, saved[0].core))
            ]
        for branch, own in zip(self.branches, saved, strict=True) if not level.keeps_activations else ():
            own.normed = None
            if level.reruns_mlp and not branch.core.mixes:
                own.inputs = own.core = None
        return saved

    def whole_again(self, casts: list[Projections], saved: list[BranchSaved]) -> list[BranchSaved]:
        """Works out what `thinned` dropped.

        The last projection is not run again, unless a norm needs its output.
        """
        context, last = self.context, self.branches[-1]
        is_tiled = self.is_tiled(saved[0].stream)
        if context.recompute.reruns_layer:
            saved[:] = self.up_to_the_last_core(casts, saved[0].stream, saved[0].kept)[0]
        if is_tiled:
            return saved
        if context.recompute.reruns_layer:
            inner = last.run_core(context, casts[-1], saved[-1], last.post is not None)
            if last.post is not None:
                last.finish(context, casts[-1], saved[-1], inner)
        for branch, cast, own in zip(self.branches, casts, saved, strict=True):
            if own.core is None:
                own.normed = branch.begin(context, own.stream).normed
                branch.run_core(context, cast, own, False)
        return saved

    def backward(
        self, casts: list[Projections], saved: list[BranchSaved], dy: Tensor, *later: Tensor
    ) -> list[Tensor]:
        """Returns the input's gradient, then those of the branches' trained tensors, last branch first.

        `later` has the gradients of any further `outputs`.
        """
        context, saved, low = self.context, self.whole_again(casts, saved), dy.to(self.context.dtype)
        if len(saved) == 1:
            dx, _, grads = self.branches[0].backward(context, casts[0], saved[0], low, None, False)
            return [dx, *grads]
        first, second = self.branches
        if second.norm is not None and first.post is None and first.scale == 1:
            second.norm.passes_gradient_to(first.output)
        dh_low: Operand | None
        if self.is_tiled(dy):
            saved[0].normed = None  # The norm's backward pass makes it again.
            dh, grads = tiles.backward(context, second, casts[1], saved.pop(), low, dy)
            dh_low = dh.to(context.dtype)
        else:
            dh, dh_low, grads = second.backward(context, casts[1], saved[1], low, dy, not self.parallel)
        dh_low = low if self.parallel else dh_low
        assert dh_low is not None
        del low
        dx, _, more = first.backward(context, casts[0], saved[0], dh_low, dh, False)
        return [dx, *grads, *more]


class _Block(FusedFunction):
    @staticmethod
    def forward(ctx: Context, run: Pass, x: Tensor, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        casts = run.cast()
        y, saved = run.forward(casts, x)
        outputs, copies = run.outputs(y, saved), False
        for cast in casts:
            cast.release()
            copies = copies or cast.inputs.holds_copies() or cast.output.holds_copies()
        # The other levels cast the weights again, to save their memory. Adapters' casts are tiny.
        keeps_casts, ctx.casts = (
            copies and not run.context.recompute.saves_memory,
            None if copies else casts,
        )
        tensors: list[Tensor] = []
        ctx.run, ctx.shape = run, x.shape
        ctx.kept = flatten([run.thinned(saved), casts if keeps_casts else None], tensors)
        ctx.save_for_backward(*tensors, *run.weights)  # The weights, so that a change in place is an error.
        ctx.frozen = Unchanged([x for branch in run.branches for x in branch.frozen()])
        return outputs

    @staticmethod
    def backward(ctx: Context, dy: Tensor, *later: Tensor) -> Gradients:
        saved, casts = unflatten(ctx.kept, iter(ctx.saved_tensors))
        run: Pass = ctx.run
        ctx.frozen.check()
        if run.context.casts is not None or any_has_a_gradient(run.weights):
            products = run.context.products or InPlace(ctx)
            run = replace(run, context=run.context._replace(casts=None, products=products))
        with without_autocast(dy):
            casts, ctx.casts = casts or ctx.casts or run.cast(), None
            dx, *grads = run.backward(casts, saved, dy.flatten(0, -2), *later)
        for cast in casts:
            cast.release()
        return None, dx.view(*ctx.shape), *grads


def run_pass(run: Pass, x: Tensor, inputs: list[Tensor]) -> Any:
    """Returns the pass's outputs. `inputs` are the tensors whose gradients follow x's in its `backward`."""
    # Entering and leaving `torch.autocast` takes as long as two launches.
    device = "cuda" if x.is_cuda else x.device.type
    autocasts = torch.is_autocast_enabled(device)
    try:
        torch.set_autocast_enabled(device, False)
        return _Block.apply_with((run, x), inputs)
    finally:
        torch.set_autocast_enabled(device, autocasts)


def block(
    x: Tensor,
    branches: list[Branch],
    parallel: bool,
    segments: Segments | None,
    rope: RopeTables | None,
    recompute: Recompute,
    backend: str,
    draw_key: Callable[[torch.device], int | Tensor],
    casts: Casts | None = None,
    products: WeightProducts | None = None,
) -> Tensor:
    """Returns the output for x, (..., tokens, width)."""
    key = draw_key(x.device) if any(branch.draws for branch in branches) else 0
    context = BlockContext(
        segments, rope, matmul_dtype(x), backend, backends_for(x, backend), recompute, key, casts, products
    )
    branches = [lora_mlp.where_it_suits(branch, context) for branch in branches]
    trained = [tensor for branch in reversed(branches) for tensor in branch.trained()]
    return run_pass(Pass(context, branches, parallel, trained), x, trained)
