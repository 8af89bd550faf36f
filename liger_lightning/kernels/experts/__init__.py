"""This module launches the experts' kernels.

Tokens are sorted by expert on the device, and the host never waits.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from ..._compat.tensors import HAS_GROUPED_MM, grouped_mm
from ..launch import ceil_div, is_hopper, launch, power_of_two
from .gate import experts_combine_kernel, experts_gate_backward_kernel, experts_gate_kernel
from .products import experts_outer_kernel, experts_product_kernel

# (ROWS, COLUMNS, STEP, warps, stages). The small ones fit the 64 KiB of shared memory that any card has.
HOPPER_PRODUCT, HOPPER_OUTER = (128, 256, 64, 8, 4), (128, 128, 32, 4, 5)
SMALL, SMALL_IN_FP32 = (64, 128, 32, 4, 3), (32, 64, 32, 4, 2)
_WIDE = 2048
_NO_GATE = dict.fromkeys(("GATED", "INTERLEAVED", "KIND", "ALPHA", "LIMIT", "SHIFT", "GATE_CAP", "UP_CAP"))


class Activation(Protocol):
    """This is what the kernels ask of `ops._experts.ExpertActivation`."""

    @property
    def gated(self) -> bool: ...

    def constants(self) -> tuple[object, ...]: ...


def _gate_constants(gate: Activation | None) -> Mapping[str, object]:
    if gate is None:
        return _NO_GATE
    return dict(zip(_NO_GATE, gate.constants(), strict=True))


def _tile(x: Tensor, on_hopper: tuple[int, ...], height: int, width: int) -> dict[str, int]:
    rows, columns, step, warps, stages = (
        SMALL_IN_FP32 if x.itemsize == 4 else on_hopper if is_hopper(x.device) else SMALL
    )
    rows, columns = min(rows, max(power_of_two(height), 16)), min(columns, max(power_of_two(width), 32))
    warps = warps if rows * columns >= 128 * 128 else 4
    return {"ROWS": rows, "COLUMNS": columns, "STEP": step, "num_warps": warps, "num_stages": stages}


def _suits_torch(x: Tensor, weight: Tensor) -> bool:
    """torch's products are faster on wide experts. On narrow ones, its gathers and epilogues cost more."""
    return (
        HAS_GROUPED_MM
        and x.dtype == weight.dtype == torch.bfloat16
        and is_hopper(x.device)
        and min(weight.shape[1:]) >= _WIDE
        and (weight.shape[1] | weight.shape[2] | weight.data_ptr() // 2) % 8 == 0
        and (weight.is_contiguous() or weight.mT.is_contiguous())
    )


class Routes:
    """Holds the choices of one call, `index`, sorted by expert.

    A choice that names no expert adds nothing.
    """

    def __init__(self, index: Tensor, experts: int) -> None:
        self.index, self.experts, self.count = index, experts, index.numel()
        narrow = torch.int16 if experts < 2**15 else torch.int32  # A radix sort takes a pass for each byte.
        # The mask sends negative choices to the end.
        keys, self.order = (index.flatten().to(narrow) & torch.iinfo(narrow).max).sort(stable=True)
        self.keys = keys
        edges = torch.arange(experts + 1, dtype=narrow, device=index.device)
        self.offsets = torch.searchsorted(keys, edges, out_int32=True)
        self.tokens = (self.order // index.shape[1]).int()
        self.places = torch.empty_like(self.order).scatter_(
            0, self.order, torch.arange(self.count, device=index.device)
        )

    def _product(
        self,
        x: Tensor,
        by_token: bool,
        weight: Tensor,
        extras: tuple[Tensor | None, ...] = (None,) * 3,
        gate: Activation | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        _, outputs, inputs = weight.shape
        out = x.new_empty((self.count, outputs))
        activation = (
            None if gate is None else x.new_empty((self.count, outputs // 2 if gate.gated else outputs))
        )
        tile = _tile(x, HOPPER_PRODUCT, 2**30, outputs)
        launch(
            experts_product_kernel,
            ((self.count // tile["ROWS"] + self.experts) * ceil_div(outputs, tile["COLUMNS"]),),
            *(x, self.tokens if by_token else None, self.offsets, weight, *extras, out, activation),
            *(
                self.experts,
                outputs,
                inputs,
                0 if extras[1] is None else extras[1].shape[1],
                *weight.stride(),
            ),
            **_gate_constants(gate),
            **tile,
        )
        return out, activation

    def project(
        self,
        x: Tensor,
        by_token: bool,
        matrices: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
        gate: Activation | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns each sorted row's output, its adapter's inner values and, given `gate`, its activation."""
        weight, bias, a, b = matrices
        if a is None and _suits_torch(x, weight):
            out = grouped_mm(self._sorted(x, by_token), weight.mT, self.offsets[1:])
            return out, None, self._finish(out, bias, gate) if bias is not None or gate is not None else None
        inner = None if a is None else self._product(x, by_token, a.contiguous())[0]
        extras = tuple(None if t is None else t.contiguous() for t in (bias, inner, b))
        out, activation = self._product(x, by_token, weight, extras, gate)
        return out, inner, activation

    def _sorted(self, x: Tensor, by_token: bool) -> Tensor:
        return x.index_select(0, self.tokens) if by_token else x

    def _finish(self, out: Tensor, bias: Tensor | None, gate: Activation | None) -> Tensor | None:
        """Adds the bias to a product that torch has made, and returns its activation."""
        width = out.shape[1] // (2 if gate is not None and gate.gated else 1)
        activation = None if gate is None else out.new_empty((self.count, width))
        launch(
            experts_gate_kernel,
            (self.count * ceil_div(width, 1024),),
            *(out, None if bias is None else bias.contiguous(), self.keys, activation, self.experts, width),
            **_gate_constants(gate),
            BLOCK=1024,
        )
        return activation

    def outer_products(self, like: Tensor, left: tuple[Tensor, bool], right: tuple[Tensor, bool]) -> Tensor:
        """Returns each expert's `left.T @ right` over its rows.

        Each comes with whether its rows are tokens.
        """
        if like.stride(1) == 1 and like.stride(2) != 1:
            return self.outer_products(like.mT, right, left).mT
        if _suits_torch(left[0], like):
            return grouped_mm(self._sorted(*left).T, self._sorted(*right), self.offsets[1:])
        self._sum_outer_products(out := like.new_empty(like.shape), *left, *right)
        return out

    def _sum_outer_products(
        self, out: Tensor, left: Tensor, left_by_token: bool, right: Tensor, by_token: bool
    ) -> None:
        _, height, width = out.shape
        tile = _tile(left, HOPPER_OUTER, height, width)
        launch(
            experts_outer_kernel,
            (self.experts * ceil_div(height, tile["ROWS"]) * ceil_div(width, tile["COLUMNS"]),),
            *(left, self.tokens if left_by_token else None, right, self.tokens if by_token else None),
            *(self.offsets, out, height, width, *out.stride()),
            **tile,
        )

    def gate_backward(
        self, dy: Tensor, before: Tensor, weights: Tensor, gate: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradient of `before`, the weighted activation in `dy`'s place, and the weights'."""
        dbefore, dweights = torch.empty_like(before), torch.empty_like(weights, dtype=torch.float32)
        block = min(power_of_two(dy.shape[1]), 256)
        launch(
            experts_gate_backward_kernel,
            (ceil_div(self.count, 1024 // block),),
            *(dy, before, weights, self.order, dbefore, dweights, self.count, dy.shape[1]),
            **_gate_constants(gate),
            ROWS=1024 // block,
            BLOCK=block,
        )
        return dbefore, dy, dweights.masked_fill_((self.index < 0) | (self.index >= self.experts), 0)

    def combine(self, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        (tokens, choices), width = self.index.shape, rows.shape[1]
        out, block = rows.new_empty((tokens, width), dtype=dtype), min(power_of_two(width), 1024)
        arguments = (rows, self.places, weights, self.offsets, out, self.experts, choices, width, block)
        launch(experts_combine_kernel, (tokens * ceil_div(width, block),), *arguments)
        return out
