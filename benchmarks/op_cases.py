"""The inputs of each op in the op benchmark, its floor, and how each contender computes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from liger_lightning import ops

ROWS, WIDTH, MLP, VOCABULARY, EPS = 16384, 4096, 14336, 128256, 1e-5
Tensors = tuple[list[Tensor], list[Tensor]]  # The inputs, and the outputs' gradients unless it is a loss.


class Maker:
    def __init__(self, device: torch.device, tiny: bool) -> None:
        self.device, self._tiny = device, tiny

    def size(self, n: int) -> int:
        return n // 128 if self._tiny and n > 128 else n

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty([*map(self.size, shape)], device=self.device, dtype=torch.bfloat16).normal_(0, std)

    def leaf(self, *shape: int, std: float = 1.0) -> Tensor:
        return self.random(*shape, std=std).requires_grad_()

    def targets(self, rows: int) -> Tensor:
        return torch.randint(self.size(VOCABULARY), (self.size(rows),), device=self.device)


@dataclass(frozen=True)
class Case:
    shape: str
    make: Callable[[Maker], Tensors]
    # How many times the bytes of the inputs that take a gradient must move: forward reads its inputs and
    # writes its output; backward reads the output's gradient and the inputs it needs, and writes theirs.
    passes: float
    eager: Callable[..., Any]
    ours: Callable[..., Any]
    liger: Callable[..., Any] | None = None  # Its first argument is Liger-Kernel's `functional`.
    matmul_bound: bool = False

    def tensors(self, device: torch.device, tiny: bool) -> Tensors:
        torch.manual_seed(0)
        return self.make(Maker(device, tiny))

    def work(self, inputs: list[Tensor]) -> dict[str, float]:
        flops = 6 * len(inputs[0]) * inputs[1].numel() if self.matmul_bound else 0
        return {"bytes": self.passes * sum(x.nbytes for x in inputs if x.requires_grad), "flops": flops}


def _norm_tensors(vectors: int, make: Maker) -> Tensors:
    return [make.leaf(ROWS, WIDTH), *(make.leaf(WIDTH) for _ in range(vectors))], [make.random(ROWS, WIDTH)]


def _mlp_tensors(inputs: int, make: Maker) -> Tensors:
    return [make.leaf(ROWS, MLP) for _ in range(inputs)], [make.random(ROWS, MLP)]


def _rope_tensors(make: Maker) -> Tensors:
    q, k, grad_q, grad_k = (make.random(4, 4096, heads, 128).transpose(1, 2) for heads in (32, 8, 32, 8))
    angles = make.random(1, 4096, 64).repeat(1, 1, 2)
    return [q.requires_grad_(), k.requires_grad_(), angles.cos(), angles.sin()], [grad_q, grad_k]


def _head_tensors(rows: int, make: Maker) -> Tensors:
    return [make.leaf(rows, WIDTH), make.leaf(VOCABULARY, WIDTH, std=0.02), make.targets(rows)], []


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(x * cos[:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin[:, None] for x in (q, k))


def _head(rows: int) -> Case:
    return Case(
        f"{rows} x {WIDTH} x {VOCABULARY}",
        partial(_head_tensors, rows),
        2,
        lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight).float(), target),
        ops.linear_cross_entropy,
        lambda liger, *inputs, **options: liger.liger_fused_linear_cross_entropy(*inputs, **options),
        matmul_bound=True,
    )


CASES = {
    "rms_norm": Case(
        f"{ROWS} x {WIDTH}",
        partial(_norm_tensors, 1),
        5,
        _rms_norm,
        partial(ops.rms_norm, eps=EPS),
        lambda liger, *inputs: liger.liger_rms_norm(*inputs, EPS),
    ),
    "layer_norm": Case(
        f"{ROWS} x {WIDTH}",
        partial(_norm_tensors, 2),
        5,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        partial(ops.layer_norm, eps=EPS),
        lambda liger, *inputs: liger.liger_layer_norm(*inputs, EPS),
    ),
    "rope": Case(
        f"{ROWS} x (32 + 8) x 128", _rope_tensors, 4, _rope, ops.rope, lambda liger, *x: liger.liger_rope(*x)
    ),
    "swiglu": Case(
        f"{ROWS} x {MLP}",
        partial(_mlp_tensors, 2),
        4,
        lambda gate, up: F.silu(gate) * up,
        ops.swiglu,
        lambda liger, *inputs: liger.liger_swiglu(*inputs),
    ),
    "geglu": Case(
        f"{ROWS} x {MLP}, tanh",
        partial(_mlp_tensors, 2),
        4,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        partial(ops.geglu, approximate="tanh"),
        lambda liger, *inputs: liger.liger_geglu(*inputs),
    ),
    "gelu": Case(f"{ROWS} x {MLP}, exact", partial(_mlp_tensors, 1), 5, lambda x: F.gelu(x), ops.gelu),
    "cross_entropy": Case(
        f"4096 x {VOCABULARY}",
        lambda make: ([make.leaf(4096, VOCABULARY), make.targets(4096)], []),
        3,
        lambda logits, target: F.cross_entropy(logits.float(), target),
        ops.cross_entropy,
        lambda liger, *inputs: liger.liger_cross_entropy(*inputs),
    ),
    "linear_cross_entropy_2048": _head(2048),
    "linear_cross_entropy_8192": _head(8192),
}
