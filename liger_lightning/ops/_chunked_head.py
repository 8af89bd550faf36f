"""This module runs a linear layer and a function of each row of its output in chunks, without full logits.

A bias that is a matrix holds the weights of the input's further columns. That is how a head with LoRA
comes, so that its weight need not be copied to widen it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from .._compat.accumulation import leaf_of
from .._compat.tensors import is_batched_gradient, is_transformed
from ._accumulation import InPlace, already_added
from ._autograd import Context, FusedFunction, Gradients
from ._precision import add_product, matmul_dtype, product, product_buffer, without_autocast
from ._tied_embedding import past_the_tie

# Each chunk rewrites the whole weight gradient, so chunks are as large as memory allows. The PyTorch
# definitions make several fp32 copies of a chunk, and so get smaller ones.
KERNEL_CHUNK_BYTES = 2**30
TORCH_CHUNK_BYTES = 2**27
CHUNK_ROWS = 4096
# A frozen head's chunks need only be large enough for the input gradient's product to fill a card.
FROZEN_ROWS, FROZEN_VALUES = 1024, 2**22
# Up to this many chunks, a half-precision weight gradient is summed in its own dtype; beyond, in fp32.
FEW_CHUNKS = 4


def most_rows(width: int, is_frozen: bool) -> int:
    """Returns the most rows that a chunk may have, whatever its bytes."""
    filling = max(FROZEN_ROWS, 1 << (FROZEN_VALUES // max(width, 1) - 1).bit_length())
    return min(CHUNK_ROWS, filling) if is_frozen else CHUNK_ROWS


def logit_buffer(like: Tensor, rows: int, classes: int) -> Tensor:
    """Returns room for logits whose rows start on a multiple of 16, so that loads stay wide.

    Gaps hold zeros.
    """
    buffer = product_buffer(like, (rows, -(-classes // 16) * 16))
    if classes % 16:
        buffer[:, classes:].zero_()
    return buffer[:, :classes]


def linear_into(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.T, out=logits)
    if bias.ndim == 2:
        torch.mm(x[:, weight.shape[1] :], bias.to(x.dtype).T, out=logits)
        return logits.addmm_(x[:, : weight.shape[1]], weight.T)
    return torch.addmm(bias.to(x.dtype), x, weight.T, out=logits)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or bias.ndim == 1:
        return F.linear(x, weight, bias)
    return F.linear(x[..., : weight.shape[1]], weight) + F.linear(x[..., weight.shape[1] :], bias)


def score_by_definition(
    definition: Callable[[Tensor], Tensor], logits: Tensor, values: Tensor, upstream: Tensor | None
) -> None:
    """Computes a job's `score` in plain PyTorch."""
    leaf = logits.detach().requires_grad_(upstream is not None)
    # A checkpoint round the caller must not see this short-lived graph.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        found = definition(leaf)
    values.copy_(found)
    if upstream is not None:
        logits.copy_(torch.autograd.grad(found, leaf, upstream)[0])


@dataclass(frozen=True)
class Job:
    """`score(logits, part, values, upstream, *constants)` fills the values of the rows in the slice `part`.

    Given the values' `upstream` gradient, it also replaces the logits by theirs.
    `definition(logits, *constants)` returns all rows' values, by operations that autograd can differentiate.
    """

    score: Callable[..., None]
    definition: Callable[..., Tensor]
    triton: bool
    reduced: bool
    row_shape: tuple[int, ...] = ()
    bytes_beside: int = 0  # What `score` itself holds for each logit.
    # Hold one chunk's logits for the backward pass, which then need not make them again.
    keeps_chunk: bool = False
    accumulates: bool = False  # The weight's `.grad` holds an earlier micro-batch's gradient.

    def weighted(self, values: Tensor, share: Tensor) -> Tensor:
        """Returns `values * share`, summed if the job is reduced."""
        if not self.reduced:
            return values * share
        total = values.sum(0) * share
        return total.sum() if self.row_shape else total

    def chunk_rows(self, rows: int, weight: Tensor, dtype: torch.dtype, is_frozen: bool) -> int:
        classes, width = weight.shape
        budget = KERNEL_CHUNK_BYTES if self.triton else TORCH_CHUNK_BYTES
        limit = most_rows(width, is_frozen and not self.keeps_chunk)
        most = max(1, min(limit, budget // (classes * (dtype.itemsize + self.bytes_beside))))
        chunks = max(1, -(-rows // most))
        # Few sizes: the allocator would keep one more buffer for each batch that sets a record.
        return min(most, 1 << max(-(-rows // chunks) - 1, 0).bit_length())


@dataclass(frozen=True)
class _Sweep:
    job: Job
    dtype: torch.dtype
    wants: tuple[bool, ...]  # Whether hidden, weight and bias need a gradient.

    def chunk_rows(self, rows: int, weight: Tensor) -> int:
        return self.job.chunk_rows(rows, weight, self.dtype, not self.wants[1])

    def waits_to_add(self, rows: int, weight: Tensor) -> bool:
        """Returns whether to hold the logits, so that the backward pass can add straight into `.grad`.

        They must be one chunk, and no larger than the gradient that would be held in their place.
        """
        if not (self.job.accumulates and self.wants[1]):
            return False
        step = self.chunk_rows(rows, weight)
        return rows <= step and step * self.dtype.itemsize <= weight.shape[1] * weight.itemsize

    def total_for(self, ctx: Context, rows: int, weight: Tensor) -> Tensor | None:
        """Returns the weight's `.grad`, if the chunks may be added into it. In 16 bits, only one may."""
        if not self.wants[1] or (weight.itemsize == 2 and rows > self.chunk_rows(rows, weight)):
            return None
        node = past_the_tie(*ctx.next_functions[2])  # The share's and the hidden states' come first.
        return InPlace(ctx, [node]).total(id(leaf_of(node)), weight.dtype)

    def __call__(
        self,
        tensors: Sequence[Any],
        upstream: Tensor | None,
        first_chunk: Tensor | None = None,
        cast: Tensor | None = None,
        dw: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor | None], Tensor]:
        """Returns the rows' values, with the inputs' gradients given `upstream`, or else the first logits.

        `cast` is the weight in the dtype of the work. The weight's gradient is added into `dw`.
        """
        hidden, weight, bias, *constants = tensors
        job, rows, classes = self.job, len(hidden), len(weight)
        wants_hidden, wants_weight, wants_bias = self.wants if upstream is not None else (False,) * 3
        step = self.chunk_rows(rows, weight)
        wide = torch.promote_types(self.dtype, torch.float32)
        summed = weight.dtype if rows <= FEW_CHUNKS * step else torch.promote_types(weight.dtype, wide)
        x, w = hidden.to(self.dtype), weight.to(self.dtype) if cast is None else cast
        values = x.new_empty((rows, *job.row_shape), dtype=wide)
        upstream = None if upstream is None else upstream.expand(values.shape)
        dx = product_buffer(x, x.shape) if wants_hidden else None
        db = x.new_zeros(bias.shape, dtype=wide) if wants_bias else None
        width = weight.shape[1]
        buffer = logit_buffer(x, step, classes) if first_chunk is None else first_chunk
        for start in range(0, max(rows, 1), step)[:: -1 if upstream is None else 1]:
            part = slice(start, start + step)
            logits = buffer[: len(x[part])]
            if start or first_chunk is None:
                linear_into(logits, x[part], w, bias)
            job.score(logits, part, values[part], None if upstream is None else upstream[part], *constants)
            if dx is not None:
                torch.mm(logits, w, out=dx[part, :width])
                if x.shape[1] > width:
                    dx[part, width:] = logits @ bias.to(self.dtype)
            if dw is not None:
                add_product(dw, logits.T, x[part, :width])
            elif wants_weight:
                dw = product(logits.T, x[part, :width], summed)
            if db is not None:
                db += logits.sum(0, dtype=wide) if db.ndim == 1 else product(logits.T, x[part, width:], wide)
        return values, [dx, dw, db], buffer

    def whole(self, tensors: Sequence[Any]) -> Tensor:
        """Returns the rows' values from the full logits, for derivatives that chunks cannot give."""
        hidden, weight, bias = (None if x is None else x.to(self.dtype) for x in tensors[:3])
        assert hidden is not None and weight is not None
        return self.job.definition(linear(hidden, weight, bias), *tensors[3:])


class _Chunked(FusedFunction):
    @staticmethod
    def forward(ctx: Context, sweep: _Sweep, share: Tensor, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        job, trains, (hidden, weight) = sweep.job, any(sweep.wants), tensors[:2]
        assert hidden is not None and weight is not None
        waits = sweep.waits_to_add(len(hidden), weight)
        ctx.cast = weight.to(sweep.dtype) if waits and weight.dtype != sweep.dtype else None
        # A reduced loss's gradients are known now up to one factor, which saves building the logits twice.
        # Not so in fp16: they would underflow without the loss scale, which only arrives in backward.
        early = job.reduced and trains and sweep.dtype != torch.float16 and not waits
        values, grads, first_chunk = sweep(tensors, share if early else None, cast=ctx.cast)
        ctx.save_for_backward(share, *tensors)
        ctx.sweep, ctx.grads = sweep, grads if early else None
        ctx.first_chunk = first_chunk if (job.keeps_chunk or waits) and trains and not early else None
        ctx.mark_non_differentiable(values)
        return job.weighted(values, share), values

    @staticmethod
    def backward(ctx: Context, upstream: Tensor, _: Tensor) -> Gradients:
        share, *tensors = ctx.saved_tensors
        # What the forward pass left is used up, so a second backward pass works it out again.
        grads, first_chunk, ctx.grads, ctx.first_chunk = ctx.grads, ctx.first_chunk, None, None
        cast, ctx.cast = ctx.cast, None
        if grads is None:
            total = ctx.sweep.total_for(ctx, len(tensors[0]), tensors[1])
            with without_autocast(upstream):
                grads = ctx.sweep(tensors, upstream * share, first_chunk, cast, total)[1]
            if total is not None:
                grads[1] = already_added(total)
        else:
            rescale = kernels.cross_entropy.rescale if ctx.sweep.job.triton else Tensor.mul_
            for grad in grads:
                if grad is not None:
                    rescale(grad, upstream)
        return None, None, *grads, *(None for _ in tensors[3:])


class _ChunkedInTorch(_Chunked):
    """On PyTorch's back end, higher derivatives come from the definition, which holds full logits."""

    has_second_derivative = True

    @staticmethod
    def backward(ctx: Context, upstream: Tensor, _: Tensor) -> Gradients:
        creates_graph = torch.is_grad_enabled()
        if not (creates_graph or is_transformed() or is_batched_gradient(upstream)):
            return _Chunked.backward(ctx, upstream, _)
        (share, *tensors), wants = ctx.saved_tensors, ctx.needs_input_grad[2:]
        sweep: _Sweep = ctx.sweep
        ctx.grads = ctx.first_chunk = ctx.cast = None
        with torch.enable_grad(), without_autocast(upstream):
            # Views keep the gradients apart where one input was made from another, as with tied weights.
            tensors = [x.view_as(x) if wanted else x for x, wanted in zip(tensors, wants, strict=True)]
            loss, inputs = sweep.job.weighted(sweep.whole(tensors), share), list(compress(tensors, wants))
            grads = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=creates_graph))
        return None, None, *(next(grads) if wanted else None for wanted in wants)


def run_in_chunks(
    job: Job, share: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, *constants: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns `values * share`, summed if the job is reduced, and the values, which carry no gradient."""
    wants = tuple(
        torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)
    )
    sweep = _Sweep(job, matmul_dtype(hidden), wants)
    with without_autocast(hidden):
        if is_transformed():
            values = sweep.whole((hidden, weight, bias, *constants))
            return job.weighted(values, share), values.detach()
        function = _Chunked if job.triton else _ChunkedInTorch
        return function.apply(sweep, share, hidden, weight, bias, *constants)


def check_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, whose: str = "") -> None:
    if bias is not None and weight.ndim == bias.ndim == 2 and hidden.shape[-1] > weight.shape[1]:
        hidden, bias = hidden[..., : -bias.shape[1]], bias[:, 0]
    if weight.ndim != 2 or weight.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"{whose}weight has shape {tuple(weight.shape)} and {whose}hidden has {tuple(hidden.shape)}. "
            "Give weight as (classes, width) and hidden as (..., width)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{whose}bias has shape {tuple(bias.shape)}. Give one value for each of {len(weight)} classes."
        )
    if matmul_dtype(hidden) != matmul_dtype(weight):
        raise TypeError(
            f"{whose}hidden is {hidden.dtype} and {whose}weight is {weight.dtype}. Cast one, or use autocast."
        )
