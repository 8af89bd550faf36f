"""This is a frozen linear layer on bitsandbytes' NF4 or FP4 weights.

Each product unpacks them, and keeps nothing.
"""

import torch
from torch import Tensor

from .. import kernels
from .._compat.four_bit import QuantState
from .context import BlockContext
from .linear import Dense, Linear, grad_dtype


def definition(packed: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    scales, count, inner = state.absmax, state.shape[0] * state.shape[1], state.state2
    if inner is not None:
        outer = inner.absmax.repeat_interleave(inner.blocksize)[: len(scales)]
        scales = inner.code[scales.int()] * outer + state.offset
    pairs = torch.cartesian_prod(state.code, state.code)  # The two values of each byte.
    values = pairs.index_select(0, packed.view(torch.uint8).flatten().int()).view(-1, state.blocksize)
    return values.mul_(scales[:, None]).flatten()[:count].view(state.shape).to(state.dtype).to(dtype)


class FourBit(Linear):
    def __init__(
        self, packed: Tensor, state: QuantState, bias: Tensor | None, computes_in: torch.dtype | None
    ) -> None:
        self.packed, self.state, self.bias, self.computes_in = packed, state, bias, computes_in
        self.wants, self.on_kernels = grad_dtype(bias), False

    def takes(self, dtype: torch.dtype) -> bool:
        return self.computes_in in (None, dtype)

    def trained(self) -> list[Tensor]:
        return [self.bias] if self.bias is not None and self.bias.requires_grad else []

    def cast(self, context: BlockContext) -> "FourBit":
        bias = None if self.bias is None else self.bias.to(context.dtype)
        cast = FourBit(self.packed, self.state, bias, None)
        cast.wants, cast.on_kernels = self.wants, context.ops.uses_triton
        return cast

    def _dense(self, dtype: torch.dtype) -> Dense:
        unpack = kernels.four_bit.unpack if self.on_kernels else definition
        return Dense(unpack(self.packed, self.state, dtype), self.bias, (None, self.wants))

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self._dense(x.dtype).forward(x, onto)

    def input_grad(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        return self._dense(dy.dtype).input_grad(dy, onto)

    def parameter_grads(self, context: BlockContext, x: Tensor | None, dy: Tensor) -> list[Tensor]:
        return [] if self.wants is None else [dy.sum(0, dtype=self.wants)]
