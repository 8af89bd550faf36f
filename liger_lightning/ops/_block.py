"""A whole decoder layer as one autograd function: which weights it takes, and what it keeps for backward."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention import Segments
from ._backend import use_triton
from ._layer_pass import Architecture, Call, LayerPass, Tape
from ._precision import matmul_dtype, without_autocast
from ._projection import Projection, stacked
from ._steps import Angles, KernelSteps, TorchSteps

_RECOMPUTED = {
    "none": (),
    "cheap": ("norm1.y", "norm2.y", "activation"),
    "mlp": ("norm1.y", "norm2.y", "activation", "gate", "up"),
    "full": (),
}


class _Plan(NamedTuple):
    call: Call
    recompute: str
    # Projections that run as one, under the name of the first, each with its number of outputs.
    stacks: list[dict[str, int]]

    def cast(self, weights: dict[str, Any]) -> dict[str, Any]:
        weights, dtype = dict(weights), self.call.dtype
        for stack in self.stacks:
            weights[next(iter(stack))] = stacked([weights.pop(name) for name in stack], dtype)
        return {name: x.cast(dtype) if type(x) is Projection else x for name, x in weights.items()}

    def unstack(self, grads: dict[str, Any]) -> None:
        for stack in self.stacks:
            sizes = list(stack.values())
            parts = [x if x is None else x.split_with_sizes(sizes) for x in grads[next(iter(stack))]]
            for index, name in enumerate(stack):
                grads[name] = [x if x is None else x[index] for x in parts]


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, weights: dict[str, Any], x: Tensor, *trained: Tensor) -> Tensor:
        """`trained` repeats those of the weights that need a gradient, where autograd sees them."""
        layer, tape = LayerPass(plan.call, plan.cast(weights)), Tape()
        y = x.new_empty(x.shape)
        layer.forward(x.flatten(0, 1), tape, y.flatten(0, 1))
        if plan.recompute == "full":
            tape = {"norm1.x": tape["norm1.x"]}
        for name in _RECOMPUTED[plan.recompute]:
            tape.pop(name)
        # The other levels cast the weights again, to save their memory.
        ctx.kept_casts = plan.recompute in ("none", "cheap")
        kept = layer.weights if ctx.kept_casts else weights
        ctx.save_for_backward(*[tensor for group in kept.values() for tensor in group[:4]], *tape.values())
        ctx.scalings = {name: getattr(group, "scaling", None) for name, group in kept.items()}
        ctx.plan, ctx.names = plan, list(tape)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A fused block has no second derivative. Use block=False, unpad=False for create_graph."
            )
        plan, saved = ctx.plan, iter(ctx.saved_tensors)
        weights = {
            name: [*islice(saved, 2)] if scaling is None else Projection._make([*islice(saved, 4), scaling])
            for name, scaling in ctx.scalings.items()
        }
        with without_autocast(dy):
            layer = LayerPass(plan.call, weights if ctx.kept_casts else plan.cast(weights))
            dx = layer.backward(dy.flatten(0, 1), dict(zip(ctx.names, saved, strict=True)))
        plan.unstack(layer.grads)
        grads = [
            grad
            for name, wants in plan.call.grad_dtypes.items()
            for want, grad in zip(wants, layer.grads[name], strict=True)
            if want
        ]
        return None, None, dx.view(dy.shape), *grads


def _should_stack(parts: list[Projection], wants: list[Any], dtype: torch.dtype) -> bool:
    """One wide product beats several narrow ones, but only by about the cost of copying the weights.

    So weights are stacked where they have to be cast anyway.
    """
    return (
        len(parts) > 1
        and parts[0].weight.dtype != dtype
        and all(want == wants[0] for want in wants)
        and all(part.lora_a is None and (part.bias is None) == (parts[0].bias is None) for part in parts)
    )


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
    dtype, stacks = matmul_dtype(x), []
    # The heads' norms would have to copy q and k out of a stacked output.
    for part in ("gate_up",) if "q_norm" in norms else ("qkv", "gate_up"):
        names = getattr(architecture, part)
        if _should_stack([projections[n] for n in names], [grad_dtypes[n] for n in names], dtype):
            stacks.append({name: projections[name].weight.shape[0] for name in names})
            architecture = architecture._replace(**{part: names[:1]})
    steps = KernelSteps if use_triton(backend, x) else TorchSteps
    call = Call(architecture, grad_dtypes, segments, angles, dtype, backend, steps)
    with without_autocast(x):
        return _Block.apply(_Plan(call, recompute, stacks), weights, x, *trained)
