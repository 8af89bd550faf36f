"""Which children of a layer play which part in a block."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ...block.branch import Branch
from ...block.function import block
from ...block.recompute import Recompute
from ..core.calls import Arguments
from ..core.hooks import can_bypass
from ..core.layer_context import LayerContext
from ..core.patch import is_plain
from ..runtime.fp8.choice import converted
from .attention.fused import AttentionPattern
from .delta_rule.form import FusedDeltaRule
from .linear.readers import linear_of
from .mlp import FusedMlp
from .norm import FusedNorm

NamedNorm = tuple[str, FusedNorm]
# For a layer with so many norms: the roles that they may have, and whether its branches are then parallel.
_NORM_ROLES: dict[int, list[tuple[tuple[str, ...], bool]]] = {
    1: [(("norm1", "norm2"), True)],
    2: [(("norm1", "norm2"), False), (("post1", "post2"), False), (("norm1", "norm2"), True)],
    4: [(("norm1", "post1", "norm2", "post2"), False)],
}


@dataclass(frozen=True)
class BranchPattern:
    child: str
    form: AttentionPattern | FusedDeltaRule | FusedMlp
    norm: NamedNorm | None
    post: NamedNorm | None = None
    scale: float = 1.0

    def branch(self, layer: nn.Module, context: LayerContext | None) -> Branch | None:
        """None if some module must be called."""
        children, form = children_of(layer), self.form
        child = children[self.child]
        inside, names = children_of(child), (*form.inputs, form.output)
        rest = [module for name, module in inside.items() if name not in names and module is not None]
        if unwrapped(child) is not child or not (can_bypass(child) and all(map(can_bypass, rest))):
            return None
        linears: Any = [linear_of(inside[name]) for name in names]
        norm = self.norm and self.norm[1].in_block(children[self.norm[0]])
        post = self.post and self.post[1].in_block(children[self.post[0]])
        core = form.core(child, context)
        if core is None or None in linears or (self.norm and not norm) or (self.post and not post):
            return None
        return Branch(norm or None, linears[:-1], core, linears[-1], post or None, self.scale)


@dataclass(frozen=True)
class BlockPattern:
    """Two branches and their residuals, or one branch alone."""

    patterns: tuple[BranchPattern, ...]
    parallel: bool = False
    idle: tuple[str, ...] = ()  # Children that change nothing, such as a dropout of 0.

    @cached_property
    def attention(self) -> AttentionPattern | None:
        form = self.patterns[0].form
        return form if isinstance(form, AttentionPattern) else None

    @cached_property
    def window(self) -> int | None:
        return None if self.attention is None else self.attention.heads.window

    @cached_property
    def leaves(self) -> dict[str, int]:
        """How many of each rewrite it has inside."""
        attention = self.attention
        norms = len({named[0] for x in self.patterns for named in (x.norm, x.post) if named})
        counts = {
            "norm": norms + (len(attention.norm_forms or ()) if attention else 0),
            "rope": int(attention is not None and attention.pairing is not None),
            "delta_rule": int(isinstance(self.patterns[0].form, FusedDeltaRule)),
            "mlp": int(isinstance(self.patterns[-1].form, FusedMlp)),
        }
        return {kind: count for kind, count in counts.items() if count}

    def can_run(self, layer: nn.Module) -> bool:
        return all(pattern.branch(layer, None) for pattern in self.patterns)

    def branches(
        self, layer: nn.Module, x: Tensor, arguments: Arguments, context: LayerContext | None = None
    ) -> Any:
        found: Any = [pattern.branch(layer, context) for pattern in self.patterns]
        if (
            None in found
            or not is_plain(x)
            or not all(can_bypass(children_of(layer)[name]) for name in self.idle)
        ):
            return None
        if self.attention and self.attention.pairing and arguments["position_embeddings"][0].requires_grad:
            return None
        # Where dtypes clash, let the layer's own code say so.
        fits = torch.is_autocast_enabled(x.device.type) or all(branch.takes(x.dtype) for branch in found)
        return found if fits else None

    def run(self, layer: nn.Module, x: Tensor, arguments: Arguments, context: LayerContext) -> Tensor | None:
        branches, attention = self.branches(layer, x, arguments, context), self.attention
        if branches is None:
            return None
        if context.stats.options.fp8:
            branches = [
                converted(layer, *own, x, context) for own in zip(self.patterns, branches, strict=True)
            ]
        children = children_of(layer)
        owner = children[self.patterns[0].child]
        for kind, count in self.leaves.items():
            context.stats.note(kind, owner, count)
        angles = None if attention is None else attention.angles(context, arguments)
        segments, key = context.layout.segments, partial(context.draw_key, owner)
        return block(
            x, branches, self.parallel, segments, angles, Recompute(context.recompute), context.backend, key
        )


def whole_blocks(
    layer: nn.Module,
    mixer: tuple[str, AttentionPattern | FusedDeltaRule],
    feeds: list[tuple[str, FusedMlp]],
    norms: list[NamedNorm],
) -> Iterator[BlockPattern]:
    scales = dict.fromkeys(
        [1.0, *(value for value in vars(layer).values() if type(value) is float and value)]
    )
    for (roles, parallel), feed, scale in product(_NORM_ROLES.get(len(norms), []), feeds, scales):
        used = {mixer[0], feed[0], *dict(norms)}
        idle = tuple(name for name, _ in layer.named_children() if name not in used)
        for order in permutations(norms):
            role = dict(zip(roles, cycle(order))).get
            first = BranchPattern(mixer[0], mixer[1], role("norm1"), role("post1"), scale)
            yield BlockPattern(
                (first, BranchPattern(feed[0], feed[1], role("norm2"), role("post2"), scale)), parallel, idle
            )
