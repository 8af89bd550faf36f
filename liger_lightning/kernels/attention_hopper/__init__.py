"""These kernels run plain causal attention on long segments, on Hopper. They are written in Gluon.

Gluon is Triton's lower level, where a kernel places its own copies and waits. The copy engine (TMA) fills
shared memory, and the tensor cores work on one product while the warps take the exponents of another.

Backward is one pass of five products, where `kernels/attention.py` needs seven. It adds to q's gradient with
atomics, so that gradient's last bits differ from run to run.
"""

import math

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..launch import ceil_div, dense_like, launch, multiprocessors
from .backward import hopper_backward_kernel
from .forward import hopper_forward_kernel
from .sums import hopper_finish_kernel, hopper_prepare_kernel
from .tiles import ROWS, by_segment

# By head size: the warp groups that share a program's keys, and the keys in a step.
FORWARD_BLOCKS = {64: (3, 128), 128: (2, 128), 256: (2, 64)}
# By head size: a program's keys, and the queries in a step.
BACKWARD_BLOCKS = {64: (128, 128), 128: (128, 64), 256: (64, 64)}


def forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and each row's log2 of its softmax's denominator as (heads, tokens)."""
    (tokens, heads, size), segments = q.shape, cu_seqlens.shape[0] - 1
    parts, step = FORWARD_BLOCKS[size]
    out, lse = dense_like(q), q.new_empty((heads, tokens), dtype=torch.float32)
    blocks = (tokens // (parts * ROWS.value) + segments) * heads
    programs = min(blocks, multiprocessors(q.device))
    launch(
        hopper_forward_kernel,
        (programs,),
        *(out, lse, by_segment(q, ROWS.value), by_segment(k, step), by_segment(v, step), cu_seqlens),
        *(segments, tokens, ceil_div(blocks, programs), scale * math.log2(math.e)),
        *(heads, heads // k.shape[1], parts),
    )
    return out, lse


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor,
    scale: float,
) -> list[Tensor]:
    """Returns the gradients of q, k and v."""
    (tokens, heads, size), segments = q.shape, cu_seqlens.shape[0] - 1
    own, step = BACKWARD_BLOCKS[size]
    grad_out, blocks = grad_out.contiguous(), (tokens // step + segments) * heads
    statistics, sums = lse.new_empty(blocks * 2 * step), lse.new_empty(blocks * step * size)
    tensors = (out, grad_out, lse, statistics, sums, cu_seqlens)
    launch(hopper_prepare_kernel, (blocks,), *tensors, segments, tokens, heads, size, step, num_warps=8)
    grad_q, grad_k, grad_v = map(dense_like, (q, k, v))
    launch(
        hopper_backward_kernel,
        ((tokens // own + segments) * k.shape[1],),
        *(grad_k, grad_v, sums, by_segment(q, step), by_segment(k, own), by_segment(v, own)),
        by_segment(grad_out, step),
        TensorDescriptor.from_tensor(statistics, [step], NVMMASharedLayout(0, 32, 1)),
        *(cu_seqlens, segments, multiprocessors(q.device), float(scale), scale * math.log2(math.e)),
        *(heads, heads // k.shape[1]),
        num_warps=8,
    )
    arguments = (sums, grad_q, cu_seqlens, segments, float(scale), heads, size, step)
    launch(hopper_finish_kernel, (blocks,), *arguments, num_warps=8)
    return [grad_q, grad_k, grad_v]
