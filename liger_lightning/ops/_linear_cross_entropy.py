"""A linear layer and its cross-entropy, a chunk of rows at a time, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import Backend, kernels, use_triton
from ._criterion import Criterion, count_targets
from ._precision import add_product, matmul_dtype, product, without_autocast
from ._rows import take_rows

# Each chunk rewrites the whole weight gradient, so chunks are as large as memory allows. The PyTorch
# definition makes several fp32 copies of a chunk, and so gets smaller ones.
KERNEL_CHUNK_BYTES = 2**30
TORCH_CHUNK_BYTES = 2**27
CHUNK_ROWS = 4096
# Up to this many chunks, a half-precision weight gradient is summed in its own dtype; beyond, in fp32.
FEW_CHUNKS = 4


class Scores(NamedTuple):
    """The reduced loss and, with no gradient, each row's loss and argmax (0 and -1 where ignored)."""

    loss: Tensor
    row_loss: Tensor
    prediction: Tensor | None


@dataclass(frozen=True)
class _Job:
    criterion: Criterion
    dtype: torch.dtype
    triton: bool
    predict: bool
    wants: tuple[bool, ...]  # Whether hidden, weight and bias need a gradient.

    def chunk_rows(self, rows: int, classes: int) -> int:
        budget = KERNEL_CHUNK_BYTES if self.triton else TORCH_CHUNK_BYTES
        most = max(1, min(CHUNK_ROWS, budget // (classes * self.dtype.itemsize)))
        chunks = max(1, -(-rows // most))
        return max(1, -(-rows // chunks))

    def score(
        self, logits: Tensor, target: Tensor, loss: Tensor, prediction: Tensor | None, upstream: Tensor | None
    ) -> None:
        """Fill `loss` and `prediction`. Given `upstream`, replace the logits by their gradient."""
        if self.triton:
            stats, grad = loss.new_empty((len(loss), 3)), None if upstream is None else logits
            self.criterion.run_kernel(logits, target, stats, loss, prediction, upstream, grad)
            return
        if prediction is not None:
            best = self.criterion.shaped(logits).argmax(-1)
            prediction.copy_(best.masked_fill_(target == self.criterion.ignore_index, -1))
        leaf = logits.detach().requires_grad_(upstream is not None)
        with torch.enable_grad():
            row_loss = self.criterion.definition(leaf, target)
        loss.copy_(row_loss)
        if upstream is not None:
            logits.copy_(torch.autograd.grad(row_loss, leaf, upstream)[0])

    def sweep(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, upstream: Tensor | None
    ) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        """Each row's loss and argmax and, given an `upstream` gradient by row, the inputs' gradients."""
        rows, classes = len(hidden), len(weight)
        wants_hidden, wants_weight, wants_bias = self.wants if upstream is not None else (False,) * 3
        step, wide = self.chunk_rows(rows, classes), torch.promote_types(self.dtype, torch.float32)
        summed = weight.dtype if rows <= FEW_CHUNKS * step else torch.promote_types(weight.dtype, wide)
        x, w = hidden.to(self.dtype), weight.to(self.dtype)
        loss = x.new_empty(rows, dtype=wide)
        prediction = torch.empty_like(target) if self.predict else None
        dx = x.new_empty(x.shape) if wants_hidden else None
        dw = None
        db = x.new_zeros(classes, dtype=wide) if wants_bias else None
        # Rows that start on a multiple of 16 keep cuBLAS and our kernel on wide loads with an odd vocabulary.
        buffer = x.new_empty((step, -(-classes // 16) * 16))
        for start in range(0, max(rows, 1), step):
            part = slice(start, start + step)
            logits = buffer[: len(x[part]), :classes]
            if bias is None:
                torch.mm(x[part], w.T, out=logits)
            else:
                torch.addmm(bias.to(self.dtype), x[part], w.T, out=logits)
            self.score(
                logits,
                target[part],
                loss[part],
                None if prediction is None else prediction[part],
                None if upstream is None else upstream[part],
            )
            if dx is not None:
                torch.mm(logits, w, out=dx[part])
            if dw is not None:
                add_product(dw, logits.T, x[part])
            elif wants_weight:
                dw = product(logits.T, x[part], summed)
            if db is not None:
                db += logits.sum(0, dtype=wide)
        return loss, prediction, [dx, dw, db]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, job: _Job
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        reduced = job.criterion.reduction != "none"
        share = job.criterion.share(target, torch.promote_types(job.dtype, torch.float32))
        # A reduced loss's gradients are known now up to one factor, which saves building the logits twice.
        # Not so in fp16: they would underflow without the loss scale, which only arrives in backward.
        early = reduced and any(job.wants) and job.dtype != torch.float16
        row_loss, prediction, grads = job.sweep(
            hidden, weight, bias, target, share.expand(len(target)) if early else None
        )
        ctx.save_for_backward(hidden, weight, bias, target, share)
        ctx.job, ctx.grads = job, grads if early else None
        ctx.mark_non_differentiable(*(x for x in (row_loss, prediction) if x is not None))
        return row_loss.sum() * share if reduced else row_loss.clone(), row_loss, prediction

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, target, share = ctx.saved_tensors
        # The early gradients are given away, so a second backward pass works them out again.
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            with without_autocast(hidden):
                grads = ctx.job.sweep(hidden, weight, bias, target, (upstream * share).expand(len(target)))[2]
        else:
            rescale = kernels("cross_entropy").rescale if ctx.job.triton else Tensor.mul_
            for grad in grads:
                if grad is not None:
                    rescale(grad, upstream)
        return *grads, None, None


def score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    criterion: Criterion,
    backend: str,
    predict: bool,
    count: int | None = None,
) -> Scores:
    """A caller that has checked the targets gives their `count`, which spares a wait for the device."""
    _check(hidden, weight, bias)
    criterion.check_shapes(hidden.shape[:-1], len(weight), target)
    wants = tuple(
        torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)
    )
    job = _Job(criterion, matmul_dtype(hidden), use_triton(backend, hidden), predict, wants)
    rows, flat = hidden.reshape(target.numel(), hidden.shape[-1]), target.contiguous().view(-1)
    if count is None:
        count = count_targets(flat, len(weight), criterion.ignore_index)
    kept = None
    if count < len(flat):
        kept = (flat == criterion.ignore_index).to(torch.uint8).argsort(stable=True)[:count]
        rows, flat = take_rows(rows, kept), flat[kept]
    with without_autocast(hidden):
        loss, row_loss, prediction = _Chunked.apply(rows, weight, bias, flat, job)

    def spread(values: Tensor, blank: int) -> Tensor:
        if kept is not None:
            values = values.new_full((target.numel(),), blank).index_copy(0, kept, values)
        return values.view(target.shape)

    if criterion.reduction == "none":
        loss = spread(loss, 0)
    return Scores(loss, spread(row_loss, 0), None if prediction is None else spread(prediction, -1))


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or weight.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)} and hidden has {tuple(hidden.shape)}. "
            "Give weight as (classes, width) and hidden as (..., width)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}. Give one value for each of {len(weight)} classes."
        )
    if matmul_dtype(hidden) != matmul_dtype(weight):
        raise TypeError(f"hidden is {hidden.dtype} and weight is {weight.dtype}. Cast one, or use autocast.")


@torch._disable_dynamo  # The number of chunks depends on the data. This form imports Dynamo only when called.
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_accuracy: bool = False,
    backend: Backend = "auto",
) -> Any:
    """`cross_entropy(F.linear(hidden, weight, bias), target)` without the full logits.

    Rows whose target is ignored cost no matrix product. The keywords are `cross_entropy`'s, with
    `class_weight` for its `weight`.
    """
    criterion = Criterion(
        class_weight, ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap
    )
    loss, _, prediction = score(hidden, weight, bias, target, criterion, backend, return_accuracy)
    return loss if prediction is None else (loss, criterion.accuracy(prediction, target))
