"""This module holds SwiGLU, GeGLU and GELU."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients, pull_back
from ._backend import (
    Backend,
    Implementation,
    OnTriton,
    fused_backend,
)

KINDS = ("silu", "gelu", "gelu_tanh", "relu2")


def definition(gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
    if kind == "silu":
        y = F.silu(gate)
    elif kind == "relu2":
        y = F.relu(gate).square().to(gate.dtype)  # Autocast would square in fp32.
    else:
        y = F.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none")
    return y if up is None else y * up


class TorchActivation(Implementation):
    def forward(self, gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
        return definition(gate, up, kind)

    def backward(
        self,
        dy: Tensor,
        gate: Tensor,
        up: Tensor | None,
        kind: str,
        dgate: Tensor,
        dup: Tensor | None,
        wants_y: bool,
    ) -> Tensor | None:
        """Fills `dgate` and `dup`, and returns the forward pass's output if that is wanted."""
        y, *grads = pull_back(lambda gate, up: definition(gate, up, kind), dy, gate, up)
        for out, grad in zip((dgate, dup), grads, strict=True):
            if out is not None:
                out.copy_(grad)
        return y


class TritonActivation(OnTriton, TorchActivation):
    def forward(self, gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
        return kernels.activation.forward(gate, up, kind)

    def backward(
        self,
        dy: Tensor,
        gate: Tensor,
        up: Tensor | None,
        kind: str,
        dgate: Tensor,
        dup: Tensor | None,
        wants_y: bool,
    ) -> Tensor | None:
        y = torch.empty_like(dy, memory_format=torch.contiguous_format) if wants_y else None
        kernels.activation.backward(dy, gate, up, kind, dgate, dup, y)
        return y


BACKENDS = (TritonActivation(), TorchActivation())


class _Fused(FusedFunction):
    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor | None, kind: str, fused: TorchActivation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kind, ctx.fused = kind, fused
        return fused.forward(gate, up, kind)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        gate, up = ctx.saved_tensors
        fused: TorchActivation = ctx.fused
        dgate, dup = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        fused.backward(dy, gate, up, ctx.kind, dgate, dup, False)
        return dgate, dup, None, None


def activate(gate: Tensor, up: Tensor | None, kind: str, backend: str) -> Tensor:
    if up is not None and up.shape != gate.shape:
        raise ValueError(
            f"gate has shape {tuple(gate.shape)} and up has {tuple(up.shape)}. Give them one shape."
        )
    if up is not None and up.dtype != gate.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    if (fused := fused_backend(BACKENDS, gate, backend)) and gate.ndim and gate.shape[-1]:
        return _Fused.run(gate, up, kind, fused)
    return definition(gate, up, kind)


def _gelu_kind(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate={approximate!r} is unknown. Use 'none' or 'tanh'.")
    return "gelu" if approximate == "none" else "gelu_tanh"


def swiglu(gate: Tensor, up: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Returns `silu(gate) * up`."""
    return activate(gate, up, "silu", backend)


def geglu(
    gate: Tensor, up: Tensor, *, approximate: Literal["none", "tanh"] = "none", backend: Backend = "auto"
) -> Tensor:
    """Returns `gelu(gate) * up`. Gemma's is `approximate="tanh"`."""
    return activate(gate, up, _gelu_kind(approximate), backend)


def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none", backend: Backend = "auto") -> Tensor:
    """Returns GELU, exact or by its tanh approximation."""
    return activate(x, None, _gelu_kind(approximate), backend)
