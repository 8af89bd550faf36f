"""This module holds RMSNorm and LayerNorm."""

from functools import cache
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients, pull_back, refuse_trained
from ._backend import (
    Backend,
    Implementation,
    OnTriton,
    fused_backend,
)
from ._precision import widened

RmsForm = Literal["llama", "gemma", "olmo"]
RMS_FORMS: tuple[RmsForm, ...] = ("llama", "gemma", "olmo")


class Norm(NamedTuple):
    """Says which norm is meant: one of the RMSNorm forms, or "layer"."""

    form: str
    eps: float

    @property
    def centered(self) -> bool:
        return self.form == "layer"

    @property
    def offset(self) -> float:
        return 1.0 if self.form == "gemma" else 0.0

    def result_dtype(self, x: torch.dtype, weight: Tensor) -> torch.dtype:
        if self.form == "llama":
            return torch.promote_types(x, weight.dtype)
        if self.centered and weight.is_cuda and torch.is_autocast_enabled("cuda"):
            return torch.promote_types(x, torch.float32)
        return x


@cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(width, dtype=dtype, device=device)


def no_weight(x: Tensor) -> Tensor:
    """Returns what stands for the weight of a norm that has none."""
    return _ones(x.shape[-1], x.dtype, x.device)


def definition(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    wide = widened(x)
    if norm.centered:
        bias = None if bias is None else bias.to(wide.dtype)
        y = torch.nn.functional.layer_norm(wide, weight.shape, weight.to(wide.dtype), bias, norm.eps)
        return y.to(norm.result_dtype(x.dtype, weight))
    unit = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.eps)
    if norm.form == "llama":
        return weight * unit.to(x.dtype)
    return (unit * (widened(weight) + norm.offset)).to(x.dtype)


class NormGrads(NamedTuple):
    dx: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    dx_low: Tensor | None  # This is dx in dy's dtype, if that was wanted.
    y: Tensor | None  # This is the forward pass's output, if that was wanted.


class TorchNorm(Implementation):
    def forward(
        self,
        norm: Norm,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the output in `dtype`, the sum `x + residual`, and the rows' statistics for `backward`."""
        total = x if residual is None else x + residual
        return definition(total, weight, bias, norm).to(dtype), total, None

    def backward(
        self,
        norm: Norm,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rstd: Tensor | None,
        skip: Tensor | None,
        trained: bool,
        wants_low: bool = False,
        wants_y: bool = False,
    ) -> NormGrads:
        """Returns the gradients, with `skip` added to x's. The weight and the bias need `trained`."""
        y, dx, dweight, dbias = pull_back(lambda x, w, b: definition(x, w, b, norm), dy, x, weight, bias)
        dx = dx if skip is None else dx + skip
        return NormGrads(dx, dweight, dbias, dx.to(dy.dtype) if wants_low else None, y)


class TritonNorm(OnTriton, TorchNorm):
    def forward(
        self,
        norm: Norm,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return kernels.norm.forward(x, residual, weight, bias, norm.eps, norm.centered, norm.offset, dtype)

    def backward(
        self,
        norm: Norm,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rstd: Tensor | None,
        skip: Tensor | None,
        trained: bool,
        wants_low: bool = False,
        wants_y: bool = False,
    ) -> NormGrads:
        assert rstd is not None
        needs_copy = wants_low and dy.dtype != x.dtype
        low = torch.empty_like(dy, memory_format=torch.contiguous_format) if needs_copy else None
        y = torch.empty_like(dy, memory_format=torch.contiguous_format) if wants_y else None
        dx, dweight, dbias = kernels.norm.backward(
            dy, x, weight, bias, rstd, norm.centered, norm.offset, trained, skip, low, y
        )
        return NormGrads(dx, dweight, dbias, dx if low is None else low, y)


BACKENDS = (TritonNorm(), TorchNorm())


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        norm: Norm,
        fused: TorchNorm,
    ) -> Tensor | tuple[Tensor, Tensor]:
        summed = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        y, total, rstd = fused.forward(norm, x, residual, weight, bias, norm.result_dtype(summed, weight))
        ctx.save_for_backward(total, weight, bias, rstd)
        ctx.norm, ctx.fused = norm, fused
        return y if residual is None else (y, total)

    @staticmethod
    def backward(ctx: Context, dy: Tensor, dtotal: Tensor | None = None) -> Gradients:
        (x, weight, bias, rstd), wants = ctx.saved_tensors, ctx.needs_input_grad
        fused: TorchNorm = ctx.fused
        dx, dweight, dbias, _, _ = fused.backward(
            ctx.norm, dy, x, weight, bias, rstd, dtotal, any(wants[2:4])
        )
        return dx, dx if wants[1] else None, dweight, dbias, None, None


def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm, backend: str, residual: Tensor | None = None
) -> Any:
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and (x.ndim == 0 or vector.shape != x.shape[-1:]):
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)} and x has {tuple(x.shape)}. "
                "Give one value for each column of x."
            )
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)}. Give it x's shape, {tuple(x.shape)}.")
    if (fused := fused_backend(BACKENDS, x, backend)) and x.shape[-1]:
        return _Fused.run(x, residual, weight, bias, norm, fused)
    if residual is None:
        return definition(x, weight, bias, norm)
    total = x + residual
    return definition(total, weight, bias, norm), total


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    form: RmsForm = ...,
    residual: None = ...,
    backend: Backend = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    form: RmsForm = ...,
    residual: Tensor,
    backend: Backend = ...,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    form: RmsForm = "llama",
    residual: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Applies RMSNorm over the last dimension.

    "llama" returns the wider of x's and the weight's dtypes. "olmo" returns x's. So does "gemma", which
    scales by `1 + weight`. With `residual`, returns `(rms_norm(x + residual), x + residual)`.
    """
    if form not in RMS_FORMS:
        raise ValueError(f"form={form!r} is unknown. Use one of {RMS_FORMS}.")
    refuse_trained(eps=eps)
    return normalize(x, weight, None, Norm(form, float(eps)), backend, residual)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5, *, backend: Backend = "auto"
) -> Tensor:
    """Applies LayerNorm over the last dimension. Like PyTorch's, it returns fp32 under autocast on a GPU."""
    refuse_trained(eps=eps)
    return normalize(x, weight, bias, Norm("layer", float(eps)), backend)
