"""A whole decoder layer as one autograd function, on a flat run of tokens.

    h = x + scale * post1(out(attend(rope(qk_norms(qkv(norm1(x)))))))
    y = h + scale * post2(down(f(gate(norm2(h))) * up(norm2(h))))

Any norm may be absent. In a parallel layer, norm2 takes x in place of h.
The residual stream keeps its dtype. All between is in the dtype of the matrix products.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention import Segments
from ._backend import use_triton
from ._norm import Norm
from ._precision import matmul_dtype, without_autocast
from ._projection import Projection, parameter_grads
from ._self_attention import Heads
from ._steps import Angles, KernelSteps, NormGrads, TorchSteps

# What the forward pass leaves for the backward pass, by name.
Tape = dict[str, Any]


class Architecture(NamedTuple):
    """`qkv` and `gate_up` name the projections that make them: one each, or one for all."""

    norms: dict[str, Norm]  # Of "norm1", "post1", "norm2", "post2", "q_norm" and "k_norm".
    qkv: tuple[str, ...]
    heads: Heads
    gate_up: tuple[str, ...]
    gated: bool
    activation: str
    wide_qk_norms: bool = False  # Over all heads together.
    branch_scale: float = 1.0
    parallel: bool = False


class _Layer:
    """One pass through the layer. Holds weights by role: a norm's two tensors, or a projection's four."""

    def __init__(self, call: "_Call", weights: dict[str, Any]) -> None:
        self.call, self.architecture, self.steps, self.wants = (
            call,
            call.architecture,
            call.steps,
            call.grad_dtypes,
        )
        self.weights = weights | {name: weights[name].cast(call.dtype) for name in call.scalings}
        self.grads: dict[str, Sequence[Tensor | None]] = {}

    def project(self, name: str, x: Tensor, tape: Tape) -> Tensor:
        y, inner = self.weights[name].forward(x)
        if inner is not None:
            tape[f"{name}.inner"] = inner
        return y

    def norm(self, name: str, x: Tensor, tape: Tape, residual: Tensor | None = None) -> Tensor:
        if name not in self.weights:
            tape[f"{name}.x"] = x if residual is None else x + residual
            return tape[f"{name}.x"].to(self.call.dtype)
        weight, bias = self.weights[name]
        y, tape[f"{name}.x"], tape[f"{name}.stats"] = self.steps.norm(
            self.architecture.norms[name], x, residual, weight, bias, self.call.dtype
        )
        return y

    def qk_rows(self, x: Tensor) -> Tensor:
        return x.flatten(1) if self.architecture.wide_qk_norms else x

    def finish(self, post: str, branch: Tensor, tape: Tape) -> Tensor:
        """What a branch adds to the residual stream."""
        branch = self.norm(post, branch, tape) if post in self.weights else branch
        return branch if self.architecture.branch_scale == 1 else branch * self.architecture.branch_scale

    def attention(self, x: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        """The MLP's normalised input, and the residual stream so far."""
        call, heads = self.call, self.architecture.heads
        tape["norm1.y"] = normed = self.norm("norm1", x, tape)
        parts = [self.project(name, normed, tape) for name in self.architecture.qkv]
        if heads.clip is not None:
            tape.update({f"unclipped.{index}": part for index, part in enumerate(parts)})
        q, k, v = heads.split(parts)
        if "q_norm" in self.weights:
            q = self.norm("q_norm", self.qk_rows(q), tape).view(q.shape)
            k = self.norm("k_norm", self.qk_rows(k), tape).view(k.shape)
        if call.angles is not None:
            q, k = self.steps.rotate(q, k, call.angles, False)
            # As a view, v would keep the unrotated q and k alive.
            v = v.contiguous()
        mixed, saved = heads.forward(q, k, v, call.segments, call.backend)
        tape.update({f"attention.{index}": value for index, value in enumerate((q, k, v, mixed, *saved))})
        branch = self.finish("post1", self.project("out", mixed.flatten(1), tape), tape)
        if self.architecture.parallel:
            return self.norm("norm2", x, tape), x + branch
        return self.norm("norm2", branch, tape, residual=x), tape["norm2.x"]

    def gate_and_up(self, normed: Tensor, tape: Tape) -> tuple[Tensor, Tensor | None]:
        tape["norm2.y"] = normed
        parts = [self.project(name, normed, tape) for name in self.architecture.gate_up]
        if len(parts) == 1 and self.architecture.gated:
            parts = list(parts[0].chunk(2, -1))
        tape["gate"], tape["up"] = parts if self.architecture.gated else (parts[0], None)
        return tape["gate"], tape["up"]

    def activate(self, normed: Tensor, tape: Tape) -> Tensor:
        tape["activation"] = self.steps.activate(
            self.architecture.activation, *self.gate_and_up(normed, tape)
        )
        return tape["activation"]

    def forward(self, x: Tensor, tape: Tape, out: Tensor) -> None:
        normed, h = self.attention(x, tape)
        activation, down = self.activate(normed, tape), self.weights["down"]
        if (
            down.bias is None
            and down.lora_a is None
            and h.dtype == activation.dtype
            and "post2" not in self.weights
        ):
            torch.addmm(h, activation, down.weight.T, alpha=self.architecture.branch_scale, out=out)
        else:
            torch.add(h, self.finish("post2", self.project("down", activation, tape), tape), out=out)

    def reads_input(self, *names: str) -> bool:
        """Whether the gradient of a weight or of an adapter's first half needs these projections' input."""
        return any(any(self.wants[name][::2]) for name in names)

    def projection_grads(self, name: str, x: Any, dy: Tensor, dinner: Tensor | None, tape: Tape) -> None:
        inner = tape.pop(f"{name}.inner", None)
        self.grads[name] = parameter_grads(self.wants[name], x, inner, dy, dinner)

    def norm_backward(
        self,
        name: str,
        dy: Tensor,
        tape: Tape,
        skip: Tensor | None = None,
        low: bool = False,
        y: bool = False,
    ) -> NormGrads:
        x, stats = tape.pop(f"{name}.x"), tape.pop(f"{name}.stats", None)
        if name not in self.weights:
            dx = skip + dy  # type: ignore[operator]
            return NormGrads(dx, None, None, dx.to(dy.dtype) if low else None, x.to(dy.dtype) if y else None)
        (weight, bias), wants = self.weights[name], self.wants[name]
        result = self.steps.norm_backward(
            self.architecture.norms[name],
            dy,
            x,
            weight,
            bias,
            stats,
            skip,
            trained=any(wants),
            wants_low=low,
            wants_y=y,
        )
        self.grads[name] = result.dweight, result.dbias
        return result

    def finish_backward(self, post: str, dy: Tensor, tape: Tape) -> Tensor:
        dy = dy if self.architecture.branch_scale == 1 else dy * self.architecture.branch_scale
        return self.norm_backward(post, dy, tape).dx if post in self.weights else dy

    def fan_in(
        self, norm: str, names: tuple[str, ...], grads: list[Tensor], skip: Tensor, tape: Tape
    ) -> NormGrads:
        """Backward through the projections that share a norm's output, and through that norm."""
        dnormed: Any = None
        dinners = []
        for name, dy in zip(names, grads, strict=True):
            dnormed, dinner = self.weights[name].input_grad(dy, dnormed)
            dinners.append(dinner)
        normed = tape.pop(f"{norm}.y", None)
        wants_y = normed is None and self.reads_input(*names)
        result = self.norm_backward(norm, dnormed, tape, skip, low=norm == "norm2", y=wants_y)
        for name, dinner in zip(names, dinners, strict=True):
            self.projection_grads(name, result.y if normed is None else normed, grads.pop(0), dinner, tape)
        return result

    def mlp_backward(self, dy: Tensor, tape: Tape) -> list[Tensor]:
        """The gradients of the outputs of the `gate_up` projections."""
        dy = self.finish_backward("post2", dy.to(self.call.dtype), tape)
        down = self.weights["down"]
        dactivation, dinner = down.input_grad(dy)
        gate, up, activation = tape.pop("gate"), tape.pop("up", None), tape.pop("activation", None)
        if up is not None and len(self.architecture.gate_up) == 1:
            grads = [gate.new_empty((len(gate), 2 * gate.shape[1]))]
            dgate, dup = grads[0].chunk(2, -1)
        else:
            dgate, dup = dactivation, None if up is None else torch.empty_like(dactivation)
            grads = [dgate] if dup is None else [dgate, dup]
        lacks_inner = down.lora_a is not None and tape.get("down.inner") is None
        wants_y = activation is None and (self.reads_input("down") or lacks_inner)
        again = self.steps.activate_backward(
            self.architecture.activation, dactivation, gate, up, dgate, dup, wants_y
        )
        del gate, up
        activation = again if activation is None else activation
        if lacks_inner:
            tape["down.inner"] = down.lora_inner(activation)
        self.projection_grads("down", activation, dy, dinner, tape)
        return grads

    def attention_backward(self, dy: Tensor, tape: Tape) -> list[Tensor]:
        """The gradients of the outputs of the `qkv` projections."""
        call, heads = self.call, self.architecture.heads
        q, k, v, mixed, *saved = (tape.pop(name) for name in list(tape) if name.startswith("attention."))
        dy = self.finish_backward("post1", dy, tape)
        dmixed, dinner = self.weights["out"].input_grad(dy)
        self.projection_grads("out", mixed.flatten(1), dy, dinner, tape)
        dq, dk, dv = heads.backward(
            dmixed.view(mixed.shape), q, k, v, mixed, tuple(saved), call.segments, call.backend
        )
        if call.angles is not None:
            dq, dk = self.steps.rotate(dq, dk, call.angles, True)
        if "q_norm" in self.weights:
            dq = self.norm_backward("q_norm", self.qk_rows(dq), tape).dx.view(dq.shape)
            dk = self.norm_backward("k_norm", self.qk_rows(dk), tape).dx.view(dk.shape)
        grads = heads.join((dq, dk, dv), len(self.architecture.qkv))
        if heads.clip is not None:
            grads = [
                grad * (tape.pop(f"unclipped.{index}").abs() <= heads.clip)
                for index, grad in enumerate(grads)
            ]
        return grads

    def backward(self, dy: Tensor, tape: Tape) -> Tensor:
        if "norm2.x" not in tape and "post2" in self.weights:
            activation = self.activate(self.attention(tape["norm1.x"], tape)[0], tape)
            self.norm("post2", self.project("down", activation, tape), tape)
            del activation
        elif "norm2.x" not in tape:
            self.gate_and_up(self.attention(tape["norm1.x"], tape)[0], tape)
        elif "gate" not in tape:
            self.gate_and_up(self.norm("norm2", tape["norm2.x"], tape), tape)
        middle = self.fan_in("norm2", self.architecture.gate_up, self.mlp_backward(dy, tape), dy, tape)
        dh, dh_low = middle.dx, dy.to(self.call.dtype) if self.architecture.parallel else middle.dx_low
        del middle
        assert dh_low is not None
        return self.fan_in("norm1", self.architecture.qkv, self.attention_backward(dh_low, tape), dh, tape).dx


_RECOMPUTED = {
    "none": (),
    "cheap": ("norm1.y", "norm2.y", "activation"),
    "mlp": ("norm1.y", "norm2.y", "activation", "gate", "up"),
    "full": (),
}


class _Call(NamedTuple):
    architecture: Architecture
    grad_dtypes: dict[str, list[torch.dtype | None]]  # By role. None where no gradient is wanted.
    scalings: dict[str, float]
    segments: Segments
    angles: Angles | None
    recompute: str
    dtype: torch.dtype
    backend: str
    steps: type[KernelSteps]


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, weights: dict[str, Any], x: Tensor, *trained: Tensor) -> Tensor:
        """`trained` repeats those of the weights that need a gradient, where autograd sees them."""
        layer, tape = _Layer(call, weights), Tape()
        y = x.new_empty(x.shape)
        layer.forward(x.flatten(0, 1), tape, y.flatten(0, 1))
        if call.recompute == "full":
            tape = {"norm1.x": tape["norm1.x"]}
        for name in _RECOMPUTED[call.recompute]:
            tape.pop(name)
        # The other levels cast the weights again, to save their memory.
        kept = layer.weights if call.recompute in ("none", "cheap") else weights
        ctx.save_for_backward(*[tensor for group in kept.values() for tensor in group[:4]], *tape.values())
        ctx.call, ctx.names = call, list(tape)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A fused block has no second derivative. Use block=False, unpad=False for create_graph."
            )
        call, saved = ctx.call, iter(ctx.saved_tensors)
        weights: dict[str, Any] = {name: [*islice(saved, 2)] for name in call.architecture.norms}
        weights |= {
            name: Projection._make([*islice(saved, 4), scaling]) for name, scaling in call.scalings.items()
        }
        with without_autocast(dy):
            layer = _Layer(call, weights)
            dx = layer.backward(dy.flatten(0, 1), dict(zip(ctx.names, saved, strict=True)))
        grads = [
            grad
            for name, wants in call.grad_dtypes.items()
            for want, grad in zip(wants, layer.grads[name], strict=True)
            if want
        ]
        return None, None, dx.view(dy.shape), *grads


def block(
    x: Tensor,
    architecture: Architecture,
    norms: dict[str, tuple[Tensor, Tensor | None]],
    projections: dict[str, Projection],
    segments: Segments,
    angles: Angles | None,
    recompute: str,
    backend: str,
) -> Tensor:
    """The output for x, (rows, length, width). `projections` has `qkv`, "out", `gate_up` and "down"."""
    weights: dict[str, Any] = norms | projections
    trained, grad_dtypes = [], {}
    for name, group in weights.items():
        wants: list[torch.dtype | None] = []
        for tensor in group[:4]:
            wants.append(tensor.dtype if tensor is not None and tensor.requires_grad else None)
            if wants[-1]:
                trained.append(tensor)
        grad_dtypes[name] = wants
    scalings = {name: projection.scaling for name, projection in projections.items()}
    steps = KernelSteps if use_triton(backend, x) else TorchSteps
    call = _Call(
        architecture, grad_dtypes, scalings, segments, angles, recompute, matmul_dtype(x), backend, steps
    )
    with without_autocast(x):
        return _Block.apply(call, weights, x, *trained)
