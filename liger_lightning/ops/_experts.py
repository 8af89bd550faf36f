"""In a mixture of experts, each token passes the MLPs that its router chose, whose outputs are weighted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from . import _activation
from ._autograd import Context, FusedFunction, Gradients
from ._backend import (
    Implementation,
    OnTriton,
    first_supported,
    triton_multiplies,
    use_triton,
)
from ._precision import matmul_dtype, without_autocast


class ExpertActivation(NamedTuple):
    """This is `f(min(gate, limit)) * (clamp(up, limit) + shift)`, or `f(gate)`.

    `alpha` scales SiLU's sigmoid.
    """

    kind: str
    gated: bool = True
    interleaved: bool = False  # Gate and up take turns, where otherwise all of gate comes first.
    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0
    caps: tuple[float, float] | None = None  # Soft ones, on gate outside SiLU's sigmoid and on up.

    def constants(self) -> tuple[object, ...]:
        """Returns the settings in the order in which the kernels take them."""
        caps = self.caps or (None, None)
        return self.gated, self.interleaved, self.kind, self.alpha, self.limit, self.shift, *caps

    def definition(self, x: Tensor) -> Tensor:
        if not self.gated:
            return _activation.definition(x, None, self.kind)
        gate, up = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        if self.caps is not None:
            first, second = (
                cap * (part / cap).tanh() for part, cap in zip((gate, up), self.caps, strict=True)
            )
            return first * gate.sigmoid() * second
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        y = (
            _activation.definition(gate, None, self.kind)
            if self.alpha == 1
            else gate * (gate * self.alpha).sigmoid()
        )
        return y * (up + self.shift if self.shift else up)


class Matrices(NamedTuple):
    """Each expert computes `x @ weight.T + bias + x @ a.T @ b.T`.

    The first dimension of all four is the expert.
    """

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None

    def cast(self, dtype: torch.dtype) -> "Matrices":
        return Matrices._make(None if x is None else x.to(dtype) for x in self)

    def transposed(self) -> "Matrices":
        """Returns the matrices that make the input's gradient from the output's."""
        if self.a is None or self.b is None:
            return Matrices(self.weight.mT)
        return Matrices(self.weight.mT, None, self.b.mT, self.a.mT)


def definition(
    x: Tensor, index: Tensor, weights: Tensor, up: Matrices, down: Matrices, gate: ExpertActivation
) -> Tensor:
    def apart(matrices: Matrices) -> list[Any]:
        count = len(matrices.weight)
        return list(zip(*([None] * count if x is None else x.unbind() for x in matrices), strict=True))

    def project(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
        y = F.linear(x, weight, bias)
        return y if a is None or b is None else y + F.linear(F.linear(x, a), b)

    total = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, (first, second) in enumerate(zip(apart(up), apart(down), strict=True)):
        tokens, choice = torch.where(index == expert)
        if len(tokens) or not expert:  # One expert always runs, so that every weight has a gradient.
            y = project(gate.definition(project(x[tokens], *first)), *second)
            total.index_add_(0, tokens, y.to(total.dtype) * weights[tokens, choice, None])
    return total.to(x.dtype)


# This is a matrix, and whether its rows are tokens. Otherwise they are choices, sorted by expert.
_Factor = tuple[Tensor | None, bool]


def _matrix_grads(
    routes: "kernels.experts.Routes",
    matrices: Matrices,
    wants: Sequence[bool],
    dy: _Factor,
    x: _Factor,
    inner: Tensor | None,
    dinner: Tensor | None,
    ones: Tensor | None,
) -> list[Tensor | None]:
    pairs = (dy, x), (dy, (ones, False)), ((dinner, False), x), (dy, (inner, False))
    grads: list[Tensor | None] = []
    for tensor, wanted, ((left, left_by_token), (right, by_token)) in zip(
        matrices, wants, pairs, strict=True
    ):
        if tensor is None or not wanted:
            grads.append(None)
            continue
        assert left is not None and right is not None
        like = tensor[..., None] if tensor.ndim == 2 else tensor
        grad = routes.outer_products(like, (left, left_by_token), (right, by_token))
        grads.append(grad[..., 0] if tensor.ndim == 2 else grad)
    return grads


class ExpertsSaved(NamedTuple):
    """The gate and up projections' outputs are kept. The activation is worked out again."""

    rows: Tensor
    weights: Tensor
    before: Tensor
    up_inner: Tensor | None
    down_inner: Tensor | None


class TritonExperts(OnTriton):
    def supports(self, x: Tensor, backend: str) -> bool:
        return use_triton(backend, x) and triton_multiplies(x.device)

    def forward(
        self,
        routes: "kernels.experts.Routes",
        rows: Tensor,
        weights: Tensor,
        up: Matrices,
        down: Matrices,
        gate: ExpertActivation,
        stream: torch.dtype,
    ) -> tuple[Tensor, ExpertsSaved]:
        """Returns the output in the dtype `stream`. The products run in the dtype of `rows`."""
        before, up_inner, activation = routes.project(rows, True, up.cast(rows.dtype), gate)
        assert activation is not None
        outputs, down_inner, _ = routes.project(activation, False, down.cast(rows.dtype))
        return routes.combine(outputs, weights, stream), ExpertsSaved(
            rows, weights, before, up_inner, down_inner
        )

    def backward(
        self,
        routes: "kernels.experts.Routes",
        dy: Tensor,
        saved: ExpertsSaved,
        up: Matrices,
        down: Matrices,
        gate: ExpertActivation,
        wants: Sequence[bool],
    ) -> Gradients:
        """Returns the gradients of x, of the routing weights, and of those eight matrices that it `wants`."""
        rows, weights, before, up_inner, down_inner = saved
        dtype, stream = rows.dtype, dy.dtype
        dy = dy.to(dtype).contiguous()
        # The routing weights wait until the activation's kernel, where the rows are narrowest.
        dactivation, dinner, _ = routes.project(dy, True, down.transposed().cast(dtype))
        dbefore, weighted, dweights = routes.gate_backward(dactivation, before, weights, gate)
        shares = None
        if down.bias is not None or down_inner is not None:
            shares = weights.flatten()[routes.order, None].to(dtype)
            down_inner = None if down_inner is None else down_inner * shares
        if down.bias is not None:
            dweights += (dy @ down.bias.to(dtype).T).gather(1, routes.index)
        down_grads = _matrix_grads(
            routes, down, wants[4:], (dy, True), (weighted, False), down_inner, dinner, shares
        )
        del weighted, dactivation
        drows, dinner, _ = routes.project(dbefore, False, up.transposed().cast(dtype))
        dx = routes.combine(drows, None, stream)
        del drows
        ones = None if up.bias is None else dbefore.new_ones((len(dbefore), 1))
        up_grads = _matrix_grads(
            routes, up, wants[:4], (dbefore, False), (rows, True), up_inner, dinner, ones
        )
        return dx, dweights.to(weights.dtype), *up_grads, *down_grads


# No block runs experts, so the definition needs no backward pass of its own.
BACKENDS = (TritonExperts(), Implementation())


class _Experts(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        fused: TritonExperts,
        gate: ExpertActivation,
        dtype: torch.dtype,
        index: Tensor,
        x: Tensor,
        weights: Tensor,
        *tensors: Tensor | None,
    ) -> Tensor:
        up, down = Matrices._make(tensors[:4]), Matrices._make(tensors[4:])
        routes = kernels.experts.Routes(index, len(up.weight))
        with torch.enable_grad():  # The saved cast stays linked to x, as `create_graph=True` needs.
            rows = x.contiguous() if x.dtype == dtype else x.to(dtype, memory_format=torch.contiguous_format)
        y, saved = fused.forward(routes, rows, weights, up, down, gate, x.dtype)
        ctx.save_for_backward(*saved, *tensors)
        ctx.routes, ctx.gate, ctx.fused = routes, gate, fused
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        tensors = ctx.saved_tensors
        saved, up, down = ExpertsSaved(*tensors[:5]), Matrices(*tensors[5:9]), Matrices(*tensors[9:])
        fused: TritonExperts = ctx.fused
        with without_autocast(dy):
            grads = fused.backward(ctx.routes, dy, saved, up, down, ctx.gate, ctx.needs_input_grad[6:])
        return None, None, None, None, *grads


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Matrices,
    down: Matrices,
    gate: ExpertActivation,
    backend: str,
) -> Tensor:
    """Returns the experts' weighted sum for x, (tokens, width).

    `index` and `weights` are (tokens, k): the experts chosen, and their weights.
    """
    fused = first_supported(BACKENDS, x, backend)
    if not (fused.is_fused and index.numel()):
        return definition(x, index, weights, up, down, gate)
    dtype = matmul_dtype(x)
    with without_autocast(x):
        return _Experts.apply(fused, gate, dtype, index, x, weights.contiguous(), *up, *down)
