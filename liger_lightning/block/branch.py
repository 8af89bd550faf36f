"""One branch of a layer: a norm, projections, what mixes or activates their outputs, a projection, a norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .context import BlockContext
from .linear import Dense, Linear, Siblings
from .norm import BlockNorm, NormSaved
from .record import Record


class Core(Record):
    """What lies between a branch's projections. A new mixer or feed-forward is a subclass."""

    # Whether the input projections may come as one matrix, with their outputs side by side.
    may_stack = True
    # Whether a token's result depends on other tokens, so that it cannot run in tiles.
    mixes = True

    def trained(self) -> list[Tensor]:
        return []

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: Any
    ) -> tuple[Any, Any]:
        """The output projection's input, and a record of what `backward` needs.

        `kept` is None, or what `costly` took from an earlier run on the same input.
        """
        raise NotImplementedError

    def costly(self, context: BlockContext, saved: Any) -> Any:
        """The part of its record that is worth keeping even under "full"."""
        return None

    def backward(
        self, context: BlockContext, dy: Tensor, saved: Any, wants_output: bool
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        """The gradients of `parts`, the forward's output if it is wanted, and the gradients of `trained`."""
        raise NotImplementedError


@dataclass
class BranchSaved(Record):
    """What is None is not needed, or is worked out again."""

    x: Tensor | None = None  # Where there is no norm to hold it.
    norm: NormSaved | None = None
    normed: Tensor | None = None
    inputs: Any = None
    core: Any = None
    output: Any = None
    post: NormSaved | None = None
    kept: Any = None

    @property
    def stream(self) -> Tensor:
        """The branch's input."""
        return self.x if self.norm is None else self.norm.x  # type: ignore[return-value]


@dataclass
class Projections(Record):
    inputs: Siblings
    output: Siblings


@dataclass
class Branch:
    """`scale * post(output(core(inputs(norm(x)))))`. Either norm may be absent."""

    norm: BlockNorm | None
    inputs: list[Linear]
    core: Core
    output: Linear
    post: BlockNorm | None = None
    scale: float = 1.0
    fp8 = False  # Whether its block may have FP8 projections.

    def trained(self) -> list[Tensor]:
        """In the order in which the backward pass reaches them."""
        tensors = [] if self.post is None else self.post.trained()
        tensors += self.output.trained()
        tensors += self.core.trained()
        for part in self.inputs:
            tensors += part.trained()
        return tensors if self.norm is None else tensors + self.norm.trained()

    def takes(self, dtype: torch.dtype) -> bool:
        return self.output.takes(dtype) and all(part.takes(dtype) for part in self.inputs)

    @property
    def draws(self) -> bool:
        return self.output.draws or any(part.draws for part in self.inputs)

    def cast(self, context: BlockContext, stream: int) -> Projections:
        """Dropout's masks take the streams from `stream` on."""
        leader = next((part for part in self.inputs if part.joins_others), self.inputs[0])
        return Projections(
            leader.together(self.inputs, context, self.core.may_stack, stream + 1),
            self.output.together([self.output], context, False, stream),
        )

    def begin(self, context: BlockContext, x: Tensor, residual: Tensor | None = None) -> BranchSaved:
        """Normalise `x + residual`."""
        if self.norm is None:
            total = x if residual is None else x + residual
            return BranchSaved(total, None, total.to(context.dtype))
        normed, saved = self.norm.forward(context, x, residual)
        return BranchSaved(None, saved, normed)

    def run_core(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, wants_output: bool = True
    ) -> Tensor:
        assert saved.normed is not None
        parts, saved.inputs = cast.inputs.forward(context, saved.normed)
        y, saved.core = self.core.forward(context, parts, wants_output, saved.kept)
        saved.kept = None
        return y

    def finish(self, context: BlockContext, cast: Projections, saved: BranchSaved, y: Tensor) -> Tensor:
        """What the branch adds to the residual stream, from its core's output."""
        (y,), saved.output = cast.output.forward(context, y)
        if self.post is not None:
            y, saved.post = self.post.forward(context, y)
        return y if self.scale == 1 else y * self.scale

    def finish_onto(
        self,
        context: BlockContext,
        cast: Projections,
        saved: BranchSaved,
        y: Tensor,
        stream: Tensor,
        out: Tensor,
    ) -> None:
        """Fill `out` with `stream` plus the branch, inside the last product where that can be."""
        last = cast.output.parts[0] if type(cast.output) is Siblings else None
        if type(last) is Dense and last.bias is None and self.post is None and stream.dtype == y.dtype:
            torch.addmm(stream, y, last.weight.T, alpha=self.scale, out=out)
        else:
            torch.add(stream, self.finish(context, cast, saved, y), out=out)

    def to_the_inputs(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, dy: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Back through the output projection and the core: the gradients of its parts, and of weights."""
        dcore, carried = cast.output.input_grad(context, [dy])
        lacks_saved = saved.output is None and self.output.saves
        wants_output = lacks_saved or cast.output.reads_input
        dparts, y, core_grads = self.core.backward(context, dcore, saved.core, wants_output)
        saved.core = None
        del dcore
        grads = cast.output.parameter_grads(
            context, y, [dy], cast.output.saved_for(context, y) if lacks_saved else saved.output, carried
        )
        return dparts, grads + core_grads

    def backward(
        self,
        context: BlockContext,
        cast: Projections,
        saved: BranchSaved,
        dy: Any,
        skip: Tensor | None,
        wants_low: bool,
    ) -> tuple[Tensor, Any, list[Tensor]]:
        """The input's gradient plus `skip`; that in the work's dtype; and the gradients of `trained`.

        `saved` is emptied on the way, so that what was worked out again is freed early.
        """
        dy, grads = dy if self.scale == 1 else dy * self.scale, list[Tensor]()
        if self.post is not None and saved.post is not None:
            result, grads = self.post.backward(context, dy, saved.post)
            dy, saved.post = result.dx, None
        dparts, more = self.to_the_inputs(context, cast, saved, dy)
        grads += more
        del dy
        dnormed, carried = cast.inputs.input_grad(context, dparts)
        wants_normed = saved.normed is None and cast.inputs.reads_input
        if self.norm is None or saved.norm is None:
            dx = dnormed.to(saved.stream.dtype) if skip is None else skip + dnormed
            low = dx.to(context.dtype) if wants_low else None
            normed, norm_grads = (
                saved.stream.to(context.dtype) if wants_normed else saved.normed,
                list[Tensor](),
            )
        else:
            result, norm_grads = self.norm.backward(
                context, dnormed, saved.norm, skip, wants_low, wants_normed
            )
            dx, low, normed = result.dx, result.dx_low, result.y if wants_normed else saved.normed
        saved.x = saved.norm = saved.normed = None
        del dnormed
        return (
            dx,
            low,
            grads + cast.inputs.parameter_grads(context, normed, dparts, saved.inputs, carried) + norm_grads,
        )
