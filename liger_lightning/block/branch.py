"""A layer's branch is a norm, projections, what mixes or activates their outputs, a projection and a norm."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .context import BlockContext
from .linear import Dense, Linear, Siblings
from .norm import BlockNorm, NormSaved
from .record import Operand, Record, plain

_Saved = TypeVar("_Saved", bound=Record)
_draws = attrgetter("draws")


class Core(Record, Generic[_Saved]):
    """This is what lies between a branch's projections. A new mixer or feed-forward is a subclass."""

    # Whether the input projections may come as one matrix, with their outputs side by side.
    may_stack = True
    # Whether a token's result depends on other tokens, so that it cannot run in tiles.
    mixes = True

    def trained(self) -> list[Tensor]:
        return []

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Operand | None, _Saved]:
        """Returns the output projection's input, and a record of what `backward` needs.

        `kept` is None, or what `costly` took from an earlier run on the same input.
        """
        raise NotImplementedError

    def costly(self, context: BlockContext, saved: _Saved) -> list[Tensor] | None:
        """Returns the part of its record that is worth keeping even where the whole layer runs again."""
        return None

    def backward(
        self, context: BlockContext, dy: Tensor, saved: _Saved, wants_output: bool
    ) -> tuple[list[Operand], Operand | None, list[Tensor]]:
        """Returns the gradients of `parts`, the output if it is wanted, and the gradients of `trained`."""
        raise NotImplementedError


@dataclass
class BranchSaved(Record):
    """A branch saves this for its backward pass. What is None is not needed, or is worked out again."""

    x: Tensor | None = None  # This is the input, where there is no norm to hold it.
    norm: NormSaved | None = None
    normed: Operand | None = None
    inputs: list[Tensor] | None = None
    core: Record | None = None
    output: list[Tensor] | None = None
    post: NormSaved | None = None
    kept: list[Tensor] | None = None

    @property
    def stream(self) -> Tensor:
        """Returns the branch's input."""
        return self.x if self.norm is None else self.norm.x  # type: ignore[return-value]


@dataclass
class Projections(Record):
    inputs: Siblings
    output: Siblings

    def release(self) -> None:
        self.inputs.release()
        self.output.release()


@dataclass
class Branch:
    """Computes `scale * post(output(core(inputs(norm(x)))))`. Either norm may be absent.

    `given` are tensors from outside the layer, which the core takes after the projections' outputs.
    """

    norm: BlockNorm | None
    inputs: list[Linear]
    core: Core[Any]
    output: Linear
    post: BlockNorm | None = None
    scale: float = 1.0
    given: Sequence[Tensor] = ()

    def trained(self) -> list[Tensor]:
        """Returns the trained tensors, in the order in which the backward pass reaches them."""
        tensors = [] if self.post is None else self.post.trained()
        tensors += self.output.trained()
        tensors += self.core.trained()
        for part in self.inputs:
            tensors += part.trained()
        return tensors if self.norm is None else tensors + self.norm.trained()

    def frozen(self) -> list[Tensor]:
        return [x for part in (*self.inputs, self.output) for x in part.frozen()]

    def takes(self, dtype: torch.dtype) -> bool:
        return self.output.takes(dtype) and all(part.takes(dtype) for part in self.inputs)

    @property
    def draws(self) -> bool:
        return self.output.draws or any(map(_draws, self.inputs))

    def cast(self, context: BlockContext, stream: int) -> Projections:
        """Dropout's masks take the streams from `stream` on."""
        leader = next((part for part in self.inputs if part.joins_others), self.inputs[0])
        return Projections(
            leader.together(self.inputs, context, self.core.may_stack, stream + 1),
            self.output.together([self.output], context, False, stream),
        )

    def begin(self, context: BlockContext, x: Tensor, residual: Tensor | None = None) -> BranchSaved:
        """Starts the branch's record, with the norm of `x + residual`."""
        if self.norm is None:
            total = x if residual is None else x + residual
            return BranchSaved(total, None, total.to(context.dtype))
        normed, saved = self.norm.forward(context, x, residual)
        return BranchSaved(None, saved, normed)

    def run_core(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, wants_output: bool = True
    ) -> Operand | None:
        assert saved.normed is not None
        parts, saved.inputs = cast.inputs.forward(context, saved.normed)
        if self.given:
            parts = [*parts, *self.given]
        y, saved.core = self.core.forward(context, parts, wants_output, saved.kept)
        saved.kept = None
        return y

    def finish(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, inner: Operand | None
    ) -> Tensor:
        """Returns what the branch adds to the residual stream, from its core's output."""
        assert inner is not None
        (y,), saved.output = cast.output.forward(context, inner)
        if self.post is not None:
            normed, saved.post = self.post.forward(context, y)
            y = plain(normed)
        return y if self.scale == 1 else y * self.scale

    def finish_onto(
        self,
        context: BlockContext,
        cast: Projections,
        saved: BranchSaved,
        inner: Operand | None,
        stream: Tensor,
        out: Tensor,
    ) -> None:
        """Fills `out` with `stream` plus the branch, inside the last product where that can be."""
        last = cast.output.parts[0] if type(cast.output) is Siblings else None
        if type(last) is Dense and last.bias is None and self.post is None and stream.dtype == context.dtype:
            torch.addmm(stream, plain(inner), last.weight.T, alpha=self.scale, out=out)
        else:
            torch.add(stream, self.finish(context, cast, saved, inner), out=out)

    def to_the_inputs(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, dy: Operand
    ) -> tuple[list[Operand], list[Tensor]]:
        """Runs back through the output projection and the core, for its parts' and weights' gradients."""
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
        dy: Operand,
        skip: Tensor | None,
        wants_low: bool,
    ) -> tuple[Tensor, Operand | None, list[Tensor]]:
        """Returns the input's gradient plus `skip`, that in the work's dtype, and `trained`'s gradients.

        Those of `given` follow. `saved` is emptied on the way, so that what was made again is freed early.
        """
        grads: list[Tensor] = []
        dy = dy if self.scale == 1 else plain(dy) * self.scale
        if self.post is not None and saved.post is not None:
            dy, _, _, grads = self.post.backward(context, plain(dy), saved.post)
            saved.post = None
        dparts, more = self.to_the_inputs(context, cast, saved, dy)
        grads += more
        del dy
        dgiven = [plain(dparts.pop()) for _ in self.given][::-1] if self.given else []
        dnormed, carried = cast.inputs.input_grad(context, dparts)
        wants_normed = saved.normed is None and cast.inputs.reads_input
        if self.norm is not None and saved.norm is not None:
            dx, low, normed, norm_grads = self.norm.backward(
                context, dnormed, saved.norm, skip, wants_low, wants_normed
            )
        else:
            dx = dnormed.to(saved.stream.dtype) if skip is None else skip + dnormed
            low = dx.to(context.dtype) if wants_low else None
            normed, norm_grads = saved.stream.to(context.dtype) if wants_normed else None, []
        normed = normed if wants_normed else saved.normed
        saved.x = saved.norm = saved.normed = None
        del dnormed
        grads += cast.inputs.parameter_grads(context, normed, dparts, saved.inputs, carried)
        return dx, low, grads + norm_grads + dgiven
