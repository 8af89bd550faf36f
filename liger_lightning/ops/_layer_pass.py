"""A decoder layer's forward and backward pass, written out step by step, on a flat run of tokens.

    h = x + scale * post1(out(attend(rope(qk_norms(qkv(norm1(x)))))))
    y = h + scale * post2(down(f(gate(norm2(h))) * up(norm2(h))))

Any norm may be absent. In a parallel layer, norm2 takes x in place of h.
The residual stream keeps its dtype. All between is in the dtype of the matrix products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention import Segments
from ._norm import Norm
from ._projection import parameter_grads
from ._self_attention import Heads
from ._steps import Angles, KernelSteps, NormGrads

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


class Call(NamedTuple):
    architecture: Architecture
    grad_dtypes: dict[str, list[torch.dtype | None]]  # By role. None where no gradient is wanted.
    segments: Segments
    angles: Angles | None
    dtype: torch.dtype
    backend: str
    steps: type[KernelSteps]


class LayerPass:
    """Holds weights by role: a norm's two tensors, or a `Projection` in the dtype of the work."""

    def __init__(self, call: Call, weights: dict[str, Any]) -> None:
        self.call, self.architecture, self.steps = call, call.architecture, call.steps
        self.weights, self.wants = weights, call.grad_dtypes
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
        grads = self.qkv_grads(dq, dk, dv, tape)
        if heads.clip is not None:
            grads = [
                grad * (tape.pop(f"unclipped.{index}").abs() <= heads.clip)
                for index, grad in enumerate(grads)
            ]
        return grads

    def qkv_grads(self, dq: Tensor, dk: Tensor, dv: Tensor, tape: Tape) -> list[Tensor]:
        """Backward through RoPE and the heads' norms."""
        angles, heads, projections = self.call.angles, self.architecture.heads, len(self.architecture.qkv)
        if angles is not None and projections == 1 and not (heads.by_head or "q_norm" in self.weights):
            counts = [x.shape[1] for x in (dq, dk, dv)]
            joined = dq.new_empty((len(dq), sum(counts), heads.size))
            q_part, k_part, v_part = joined.split_with_sizes(counts, 1)
            self.steps.rotate(dq, dk, angles, True, (q_part, k_part))
            v_part.copy_(dv)
            return [joined.flatten(1)]
        if angles is not None:
            dq, dk = self.steps.rotate(dq, dk, angles, True)
        if "q_norm" in self.weights:
            dq = self.norm_backward("q_norm", self.qk_rows(dq), tape).dx.view(dq.shape)
            dk = self.norm_backward("k_norm", self.qk_rows(dk), tape).dx.view(dk.shape)
        return heads.join((dq, dk, dv), projections)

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
