"""This module says which children of a layer play which part in a block, and runs the block on them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, permutations, product
from typing import cast

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ...block.branch import Branch, Core
from ...block.function import block
from ...block.linear import Linear
from ...ops._rope import RopeTables
from ..core.calls import Arguments
from ..core.hooks import block_device, can_bypass
from ..core.layer_context import LayerContext
from ..core.patch import is_plain
from .linear.readers import linear_of
from .norm import FusedNorm

NamedNorm = tuple[str, FusedNorm]
# For a layer with so many norms, this has the roles that they may have and whether its branches are parallel.
_NORM_ROLES: dict[int, list[tuple[tuple[str, ...], bool]]] = {
    1: [(("norm1", "norm2"), True)],
    2: [(("norm1", "norm2"), False), (("post1", "post2"), False), (("norm1", "norm2"), True)],
    4: [(("norm1", "post1", "norm2", "post2"), False)],
}


class BranchForm(ABC):
    """It describes input projections, a core and an output projection, as attention or an MLP has."""

    inputs: tuple[str, ...]
    output: str

    @abstractmethod
    def core(self, module: nn.Module, context: LayerContext | None) -> Core | None:
        """Returns what the block runs between the projections, or None if the module must be called now."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """Returns how many rewrites of each kind the report counts for it."""

    @property
    def window(self) -> int | None:
        return None

    def takes(self, arguments: Arguments) -> bool:
        """Returns whether the block can serve a call with these arguments."""
        return True

    def rope_tables(self, context: LayerContext, arguments: Arguments) -> RopeTables | None:
        return None


@dataclass(frozen=True)
class BranchPattern:
    """It names a child of a layer, with the norms before and after it and the scale of what it adds."""

    child: str
    form: BranchForm
    norm: NamedNorm | None
    post: NamedNorm | None = None
    scale: float = 1.0

    def branch(self, layer: nn.Module, context: LayerContext | None) -> Branch | None:
        """Reads the layer's weights. Returns None if some module must be called."""
        children, form = children_of(layer), self.form
        child = children[self.child]
        inside, names = children_of(child), (*form.inputs, form.output)
        rest = [module for name, module in inside.items() if name not in names and module is not None]
        if unwrapped(child) is not child or not (can_bypass(child) and all(map(can_bypass, rest))):
            return None
        found = [linear_of(inside[name]) for name in names]
        norm = self.norm and self.norm[1].in_block(children[self.norm[0]])
        post = self.post and self.post[1].in_block(children[self.post[0]])
        core = form.core(child, context)
        if core is None or None in found or (self.norm and not norm) or (self.post and not post):
            return None
        linears = cast("list[Linear]", found)
        return Branch(norm or None, linears[:-1], core, linears[-1], post or None, self.scale)

    def projections(self, layer: nn.Module) -> tuple[nn.Module, nn.Module]:
        """Returns the first input projection and the output projection."""
        inside = children_of(children_of(layer)[self.child])
        return inside[self.form.inputs[0]], inside[self.form.output]


@dataclass(frozen=True)
class BlockPattern:
    """It has two branches and their residuals, or one branch alone. `idle` children change nothing."""

    patterns: tuple[BranchPattern, ...]
    parallel: bool = False
    idle: tuple[str, ...] = ()

    @cached_property
    def window(self) -> int | None:
        return self.patterns[0].form.window

    @cached_property
    def counts(self) -> dict[str, int]:
        """Returns how many rewrites of each kind it has inside."""
        norms = {named[0] for x in self.patterns for named in (x.norm, x.post) if named}
        return dict(sum((Counter(x.form.counts()) for x in self.patterns), Counter(norm=len(norms))))

    def can_run(self, layer: nn.Module) -> bool:
        device = next((weight.device for weight in layer.parameters()), None)
        return self._read(layer, device, None) is not None

    def _read(
        self, layer: nn.Module, device: torch.device | None, context: LayerContext | None
    ) -> list[Branch] | None:
        """Returns the branches for an input on `device`, or None if some module must be called."""
        token = block_device.set(device)
        try:
            found = [branch for pattern in self.patterns if (branch := pattern.branch(layer, context))]
            is_whole = len(found) == len(self.patterns)
            return found if is_whole and all(can_bypass(children_of(layer)[x]) for x in self.idle) else None
        finally:
            block_device.reset(token)

    def branches(
        self, layer: nn.Module, x: Tensor, arguments: Arguments, context: LayerContext | None = None
    ) -> list[Branch] | None:
        """Returns None if the block cannot serve this call."""
        found = self._read(layer, x.device, context)
        if found is None or not (is_plain(x) and self.patterns[0].form.takes(arguments)):
            return None
        # Where dtypes clash, the layer's own code is left to say so.
        fits = torch.is_autocast_enabled(x.device.type) or all(branch.takes(x.dtype) for branch in found)
        return found if fits else None

    def run(self, layer: nn.Module, x: Tensor, arguments: Arguments, context: LayerContext) -> Tensor | None:
        """Returns the block's output, or None if it cannot serve this call."""
        branches, first = self.branches(layer, x, arguments, context), self.patterns[0]
        if branches is None:
            return None
        if convert := context.convert_linears:
            branches = [
                convert(context, layer, pattern.projections(layer), branch, x)
                for pattern, branch in zip(self.patterns, branches, strict=True)
            ]
        owner = children_of(layer)[first.child]
        for kind, count in self.counts.items():
            context.stats.note(kind, owner, count)
        tables, key = first.form.rope_tables(context, arguments), partial(context.draw_key, owner)
        segments = context.layout.segments
        return block(x, branches, self.parallel, segments, tables, context.recompute, context.backend, key)


def whole_blocks(
    layer: nn.Module,
    mixer: tuple[str, BranchForm],
    feeds: list[tuple[str, BranchForm]],
    norms: list[NamedNorm],
) -> Iterator[BlockPattern]:
    """Yields every block that these children of a layer could make."""
    scales = dict.fromkeys(
        [1.0, *(value for value in vars(layer).values() if type(value) is float and value)]
    )
    for (roles, parallel), feed, scale in product(_NORM_ROLES.get(len(norms), []), feeds, scales):
        used = {mixer[0], feed[0], *dict(norms)}
        idle = tuple(name for name, _ in layer.named_children() if name not in used)
        for order in permutations(norms):
            role = dict(zip(roles, cycle(order))).get
            first = BranchPattern(mixer[0], mixer[1], role("norm1"), role("post1"), scale)
            second = BranchPattern(feed[0], feed[1], role("norm2"), role("post2"), scale)
            yield BlockPattern((first, second), parallel, idle)
