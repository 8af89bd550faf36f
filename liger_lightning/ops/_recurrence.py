"""This is the autograd function of a recurrence over segments, whose backward pass needs only its inputs."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from ._autograd import Context, FusedFunction, Gradients
from ._forks import Forks

_Settings = TypeVar("_Settings", contravariant=True)


class Recurrence(Protocol[_Settings]):
    def forward(
        self, settings: _Settings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks, /
    ) -> Tensor: ...

    def backward(
        self, dy: Tensor, settings: _Settings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks, /
    ) -> Sequence[Tensor]: ...


class FusedRecurrence(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        fused: Recurrence[_Settings],
        settings: _Settings,
        cu_seqlens: Tensor,
        forks: Forks,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(cu_seqlens, *inputs)
        ctx.settings, ctx.forks, ctx.fused = settings, forks, fused
        return fused.forward(settings, cu_seqlens, inputs, forks)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        cu_seqlens, *inputs = ctx.saved_tensors
        return None, None, None, None, *ctx.fused.backward(dy, ctx.settings, cu_seqlens, inputs, ctx.forks)
