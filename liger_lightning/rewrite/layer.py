"""A decoder layer's rewrite: take the real tokens, and run them as one fused block where that is possible."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ops._block import block
from ..ops._layer_pass import Architecture
from . import mlp, weights
from .attention import HEAD_NORMS, AttentionPattern, first_argument
from .layout import Layout, layout_in
from .mlp import FusedMlp
from .norm import FusedNorm
from .patch import can_bypass, is_plain, original, parameter, rewrite_of

# For a layer with so many norms: the roles that they may have, and whether its branches are then parallel.
_NORM_ROLES: dict[int, list[tuple[tuple[str, ...], bool]]] = {
    1: [(("norm1", "norm2"), True)],
    2: [(("norm1", "norm2"), False), (("post1", "post2"), False), (("norm1", "norm2"), True)],
    4: [(("norm1", "post1", "norm2", "post2"), False)],
}


@dataclass(frozen=True)
class BlockPattern:
    """Which child of a layer plays which part."""

    norms: tuple[tuple[str, str], ...]  # A role, and the child that has it.
    attention_name: str
    attention: AttentionPattern
    mlp_name: str
    mlp: FusedMlp
    branch_scale: float
    parallel: bool

    def parts(self, layer: Any) -> tuple[Architecture, dict[str, Any], dict[str, Any]] | None:
        """The block's description, norm weights and projections; None if some child must be called."""
        children = layer._modules
        attention, feed = children[self.attention_name], children[self.mlp_name]
        if not (all(map(can_bypass, children.values())) and self.mlp.can_bypass_the_rest(feed)):
            return None
        inside, pattern = attention._modules, self.attention
        linears = [(name, inside[name]) for name in pattern.inputs] + [("out", inside[pattern.output])]
        linears += [(name, feed._modules[name]) for name in self.mlp.inputs] + [
            ("down", feed._modules[self.mlp.output])
        ]
        projections = {name: weights.projection(module) for name, module in linears}
        if not all(projections.values()):
            return None
        norm_modules = [(role, children[name]) for role, name in self.norms]
        norm_modules += [(name, inside[name]) for name in HEAD_NORMS if pattern.qk_norms]
        forms, norms = {}, {}
        for name, module in norm_modules:
            fused, weight = rewrite_of(module), parameter(module, "weight")
            if not (isinstance(fused, FusedNorm) and can_bypass(module) and is_plain(weight)):
                return None
            forms[name], norms[name] = fused.norm, (weight, fused.bias(module))
        architecture = Architecture(
            *(forms, pattern.inputs, pattern.heads, self.mlp.inputs, self.mlp.gated, self.mlp.kind),
            *(pattern.qk_norms == "wide", self.branch_scale, self.parallel),
        )
        return architecture, norms, projections

    def run(
        self,
        layer: nn.Module,
        x: Tensor,
        layout: Layout,
        kwargs: dict[str, Any],
        recompute: str,
        backend: str,
    ) -> Tensor | None:
        parts = self.parts(layer)
        angles = self.attention.angles(layout, kwargs)
        if parts is None or not is_plain(x) or (angles is not None and angles.cos.requires_grad):
            return None
        # Where dtypes clash, let the layer's own code say so.
        mixed = any(projection.weight.dtype != x.dtype for projection in parts[2].values())
        if mixed and not torch.is_autocast_enabled(x.device.type):
            return None
        return block(x, *parts, layout.segments, angles, recompute, backend)


def block_patterns(
    layer: nn.Module, attention_name: str, attention: AttentionPattern
) -> Iterator[BlockPattern]:
    norms = [name for name, child in layer.named_children() if isinstance(rewrite_of(child), FusedNorm)]
    others = [(name, child) for name, child in layer.named_children() if name != attention_name]
    feeds = [(name, feed) for name, child in others if (feed := mlp.recognised(child))]
    scales = dict.fromkeys(
        [1.0, *(value for value in vars(layer).values() if type(value) is float and value)]
    )
    for (roles, parallel), (name, feed), scale in product(_NORM_ROLES.get(len(norms), []), feeds, scales):
        for order in permutations(norms):
            yield BlockPattern(
                tuple(zip(roles, cycle(order))), attention_name, attention, name, feed, scale, parallel
            )


@dataclass(frozen=True)
class FusedLayer:
    number: int
    is_last: bool
    results: int | None  # The length of the tuple that the forward returns, or None for a bare tensor.
    pattern: BlockPattern | None
    recompute: str
    backend: str

    @torch._disable_dynamo
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = first_argument(args, kwargs)
        layout = layout_in(kwargs, x)
        if layout is None or len(args) > 1:
            return _unfused(module, self.recompute, args, kwargs)
        kwargs.pop("hidden_states", None)
        run, x = partial(self._run, module, layout, kwargs), layout.compact(x)
        # Some versions of transformers checkpoint in `__call__`, some in the forward that the block replaces.
        skips_checkpoint = _user_checkpoints(module) and type(module).__call__ is nn.Module.__call__
        if skips_checkpoint and self.pattern is not None and self.pattern.parts(module) is not None:
            y = module._gradient_checkpointing_func(run, x)
        else:
            y = run(x)
        y = layout.restore(y) if self.is_last else y
        return y if self.results is None else (y, *[None] * (self.results - 1))

    def _run(self, module: Any, layout: Layout, kwargs: dict[str, Any], x: Tensor) -> Tensor:
        level = layout.recompute[self.number] if layout.recompute else self.recompute
        if self.pattern is not None:
            y = self.pattern.run(module, x, layout, kwargs, level, self.backend)
            if y is not None:
                return y
        result = _unfused(module, level, (x,), kwargs)
        return result if self.results is None else result[0]


def _user_checkpoints(layer: nn.Module) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled()


def _unfused(layer: nn.Module, level: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The layer's own code. The levels that are asked for to save memory checkpoint the whole of it."""
    if level in ("none", "cheap") or not torch.is_grad_enabled() or _user_checkpoints(layer):
        return original(layer, *args, **kwargs)
    if any(
        hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())
    ):  # A cache must fill once.
        return original(layer, *args, **kwargs)
    return checkpoint(partial(original, layer, **kwargs), *args, use_reentrant=False)
