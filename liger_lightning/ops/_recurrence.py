"""This is the autograd function of a recurrence over segments, whose backward pass needs only its inputs."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ._autograd import Context, FusedFunction, Gradients

_Settings = TypeVar("_Settings", contravariant=True)


class Recurrence(Protocol[_Settings]):
    def forward(self, settings: _Settings, cu_seqlens: Tensor, inputs: Sequence[Tensor], /) -> Tensor: ...

    def backward(
        self, dy: Tensor, settings: _Settings, cu_seqlens: Tensor, inputs: Sequence[Tensor], /
    ) -> Sequence[Tensor]: ...


class FusedRecurrence(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context, fused: Recurrence[_Settings], settings: _Settings, cu_seqlens: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(cu_seqlens, *inputs)
        ctx.settings, ctx.fused = settings, fused
        return fused.forward(settings, cu_seqlens, inputs)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        cu_seqlens, *inputs = ctx.saved_tensors
        return None, None, None, *ctx.fused.backward(dy, ctx.settings, cu_seqlens, inputs)
