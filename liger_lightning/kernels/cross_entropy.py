"""Each program takes one row of logits, in one pass for its cross-entropy and one for the gradient.

With z the scaled and capped logits, w the class weights, t the target, e the smoothing, V classes:

    loss = (1 - e) w[t] (lse - z[t])  +  e / V * sum(w * (lse - z))  +  z_loss * w[t] * lse^2
    push = (1 - e) w[t]  +  e / V * sum(w)  +  2 z_loss w[t] lse
    dz   = softmax(z) * push  -  e / V * w  -  (1 - e) w[t] onehot(t)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, power_of_two, program_index


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # libdevice's fails in the interpreter. The exponential form cancels near zero, unlike the series.
    s = x * x
    tail = 62 / 2835 + s * (-1382 / 155925 + s * (21844 / 6081075))
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * tail)))
    size = 1 - 2 / (tl.exp2(tl.abs(x) * 2.8853900817779268) + 1)  # The constant is 2 / ln 2.
    return tl.where(s < 0.2, series, tl.where(x < 0, -size, size))


@triton.jit
def shaped(raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    z = raw.to(tl.float32)
    if scale is not None:
        z *= scale
    if softcap is not None:
        z = softcap * tanh(tl.div_rn(z, softcap))
    return z


@triton.jit
def _class_weights(weight_ptr: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    else:
        weight = inside.to(tl.float32)
    return weight


@triton.jit(
    do_not_specialize=["ignore_index", "upstream_stride"],
    do_not_specialize_on_alignment=["target_ptr", "stats_ptr", "loss_ptr", "prediction_ptr", "upstream_ptr"],
)
def cross_entropy_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    prediction_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    logits_stride: tl.tensor,
    grad_stride: tl.tensor,
    upstream_stride: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program_index(0)
    logits_ptr += row * logits_stride
    stats_ptr += row * 3
    target = tl.load(target_ptr + row)
    lanes = tl.arange(0, BLOCK)
    # Callers refuse a target outside the classes; skipping it here as well rules out a stray read.
    if (target == ignore_index) | (target < 0) | (target >= CLASSES):
        if loss_ptr is not None:
            tl.store(loss_ptr + row, 0.0)
        if prediction_ptr is not None:
            tl.store(prediction_ptr + row, -1)
        if grad_ptr is not None:
            for start in range(0, CLASSES, BLOCK):
                tl.store(grad_ptr + row * grad_stride + start + lanes, 0.0, start + lanes < CLASSES)
        return

    target_weight = _class_weights(weight_ptr, target, target >= 0)
    pull = target_weight
    if smoothing is not None:
        pull *= 1 - smoothing

    if loss_ptr is not None:
        target_z = shaped(tl.load(logits_ptr + target), scale, softcap)
        # A finite start keeps a block of minus infinities from making NaN.
        top = tl.full((), -3e38, tl.float32)
        total = tl.zeros((), tl.float32)
        weighted_z = tl.zeros((), tl.float32)
        weight_sum = tl.zeros((), tl.float32)
        for start in range(0, CLASSES, BLOCK):
            inside = start + lanes < CLASSES
            z = shaped(tl.load(logits_ptr + start + lanes, inside, 0.0), scale, softcap)
            if smoothing is not None:
                weight = _class_weights(weight_ptr, start + lanes, inside)
                weighted_z += tl.sum(weight * z)
                weight_sum += tl.sum(weight)
            z = tl.where(inside, z, -float("inf"))
            higher = tl.maximum(top, tl.max(z))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher))
            top = higher
        log_total = tl.log(total)
        loss = pull * (top - target_z + log_total)
        if smoothing is not None:
            loss += smoothing / CLASSES * (weight_sum * (top + log_total) - weighted_z)
        if z_loss is not None:
            loss += z_loss * target_weight * (top + log_total) * (top + log_total)
        tl.store(loss_ptr + row, loss)
        tl.store(stats_ptr, top)
        tl.store(stats_ptr + 1, total)
        tl.store(stats_ptr + 2, weight_sum)
        # The gradient may overwrite the logits, and every warp must have read the target's first.
        tl.debug_barrier()
    else:
        top = tl.load(stats_ptr)
        total = tl.load(stats_ptr + 1)
        weight_sum = tl.load(stats_ptr + 2)

    if grad_ptr is not None or prediction_ptr is not None:
        if grad_ptr is not None:
            upstream = tl.load(upstream_ptr + row * upstream_stride)
            if scale is not None:
                upstream *= scale
            push = pull
            if smoothing is not None:
                push += smoothing / CLASSES * weight_sum
            if z_loss is not None:
                push += 2 * z_loss * target_weight * (top + tl.log(total))
            push /= total
        first_top = tl.full((BLOCK,), CLASSES, tl.int32)
        blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
        for block in range(blocks):
            # Last block first: it is the likeliest to be in the cache still.
            column = (blocks - 1 - block) * BLOCK + lanes
            inside = column < CLASSES
            z = shaped(tl.load(logits_ptr + column, inside, 0.0), scale, softcap)
            if prediction_ptr is not None:
                first_top = tl.where(inside & (z >= top), column, first_top)
            if grad_ptr is not None:
                grad = tl.exp(z - top) * push - tl.where(column == target.to(tl.int32), pull, 0.0)
                if smoothing is not None:
                    grad -= smoothing / CLASSES * _class_weights(weight_ptr, column, inside)
                if softcap is not None:
                    grad *= (softcap - z) * (softcap + z) / (softcap * softcap)
                tl.store(grad_ptr + row * grad_stride + column, grad * upstream, inside)
        if prediction_ptr is not None:
            tl.store(prediction_ptr + row, tl.min(first_top))


@triton.jit(do_not_specialize=["size"])
def rescale_kernel(x_ptr: tl.tensor, factor_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    factor = tl.load(factor_ptr)
    if factor != 1:
        start = program_index(0) * BLOCK
        pointers = x_ptr + start + tl.arange(0, BLOCK)
        # Whole blocks go unmasked, which lets the compiler use wide loads whatever the size.
        if start + BLOCK <= size:
            tl.store(pointers, tl.load(pointers).to(tl.float32) * factor)
        else:
            inside = start + tl.arange(0, BLOCK) < size
            tl.store(pointers, tl.load(pointers, inside).to(tl.float32) * factor, inside)


def rescale(x: Tensor, factor: Tensor) -> None:
    """Multiplies contiguous `x` in place.

    A factor of one touches no memory, and the host need not know it.
    """
    launch(rescale_kernel, (ceil_div(x.numel(), 16384),), x, factor, x.numel(), BLOCK=16384, num_warps=8)


def _tile(classes: int) -> dict[str, int]:
    # A program has at most 1,024 threads, and AMD's warps are twice as wide.
    block = min(power_of_two(classes), 8192 if torch.version.hip else 16384)
    return {"CLASSES": classes, "BLOCK": block, "num_warps": max(1, block // 512)}


def run(
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    *,
    loss: Tensor | None,
    prediction: Tensor | None,
    upstream: Tensor | None,
    grad: Tensor | None,
    class_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float | None,
) -> None:
    """Fills those of `loss`, `prediction` and `grad` that are given; `grad` may be `logits` itself.

    `stats`, (rows, 3) in fp32, is written along with `loss`, and read where `loss` is not asked for.
    """
    launch(
        cross_entropy_kernel,
        (logits.shape[0],),
        *(logits, target, class_weight, stats, loss, prediction, upstream, grad),
        *(
            logits.stride(0),
            0 if grad is None else grad.stride(0),
            0 if upstream is None else upstream.stride(0),
        ),
        *(
            ignore_index,
            label_smoothing or None,
            z_loss or None,
            None if logit_scale == 1 else logit_scale,
            softcap,
        ),
        **_tile(logits.shape[1]),
    )
