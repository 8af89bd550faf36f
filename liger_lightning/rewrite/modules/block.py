"""This module says which children of a layer play which part in a block, and runs the block on them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, permutations, product
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._compat.modules import buffers_of, children_of
from ..._compat.wrappers import unwrapped
from ...block.branch import Branch, Core
from ...block.function import block
from ...block.linear import Linear
from ...block.sides import Sides, block_with_sides
from ...ops._rope import RopeTables
from ..core.calls import Arguments
from ..core.hooks import block_device, can_bypass
from ..core.layer_context import BranchWeights, LayerContext
from ..core.patch import is_plain
from .linear.readers import linear_of
from .norm import FusedNorm
from .shared_keys import SharedKeys
from .third_branch import ThirdBranch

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
    sharing: SharedKeys | None = None

    @abstractmethod
    def core(self, module: nn.Module, context: LayerContext | None) -> Core | None:
        """Returns what the block runs between the projections, or None if the module must be called now."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """Returns how many rewrites of each kind the report counts for it."""

    @property
    def window(self) -> int | None:
        return None

    @property
    def is_ordinary(self) -> bool:
        """Returns False for attention that shares its keys, norms its values, or makes both in one layer."""
        return True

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

    def weights(self, layer: nn.Module) -> BranchWeights | None:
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
        if None in found or (self.norm and not norm) or (self.post and not post):
            return None
        return BranchWeights(norm or None, cast("list[Linear]", found), post or None)

    def branch(self, layer: nn.Module, context: LayerContext | None) -> Branch | None:
        """Returns None if some module must be called."""
        ahead = context and context.read_ahead
        weights = (ahead.pop((id(self), id(layer)), None) if ahead else None) or self.weights(layer)
        if weights is None or (core := self.form.core(children_of(layer)[self.child], context)) is None:
            return None
        norm, linears, post = weights
        return Branch(norm, linears[:-1], core, linears[-1], post, self.scale)

    def projections(self, layer: nn.Module) -> tuple[nn.Module, nn.Module]:
        """Returns the first input projection and the output projection."""
        inside = children_of(children_of(layer)[self.child])
        return inside[self.form.inputs[0]], inside[self.form.output]


@dataclass(frozen=True)
class BlockPattern:
    """It has two branches and their residuals, or one branch alone. `idle` children change nothing.

    A `third` branch may follow the two. `factor` names a buffer of one value that multiplies the output.
    """

    patterns: tuple[BranchPattern, ...]
    parallel: bool = False
    idle: tuple[str, ...] = ()
    third: ThirdBranch | None = None
    factor: str | None = None

    @cached_property
    def sharing(self) -> SharedKeys | None:
        return self.patterns[0].form.sharing

    @cached_property
    def has_sides(self) -> bool:
        """Returns whether it takes or gives tensors beside the hidden states, RoPE's tables and weights."""
        return not (self.sharing is self.third is self.factor is None)

    @property
    def is_ordinary(self) -> bool:
        return not self.has_sides and self.patterns[0].form.is_ordinary

    @cached_property
    def window(self) -> int | None:
        return self.patterns[0].form.window

    @cached_property
    def counts(self) -> dict[str, int]:
        """Returns how many rewrites of each kind it has inside."""
        norms = {named[0] for x in self.patterns for named in (x.norm, x.post) if named}
        norms |= {self.third.post[0]} if self.third and self.third.post else set()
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
            if self.third is not None and is_whole:
                third = self.third.branch(layer)
                found, is_whole = [*found, third] if third else found, third is not None
            if self.factor is not None:
                factor = buffers_of(layer).get(self.factor)
                is_whole = is_whole and is_plain(factor) and not factor.requires_grad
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
        if self.third is not None and not self.third.takes(arguments):
            return None
        # Where dtypes clash, the layer's own code is left to say so.
        fits = torch.is_autocast_enabled(x.device.type) or all(branch.takes(x.dtype) for branch in found)
        return found if fits else None

    def run(
        self,
        layer: nn.Module,
        x: Tensor,
        arguments: Arguments,
        context: LayerContext,
        checkpoint: Callable[..., Any] | None = None,
    ) -> Tensor | None:
        """Returns the block's output, or None if it cannot serve this call.

        A `checkpoint` sees every tensor that goes in or out, so that the reentrant kind loses no gradient.
        """
        if checkpoint is None and not self.has_sides:
            return self._outputs(layer, arguments, context, x)
        if (checkpoint is not None or self.third) and self.branches(layer, x, arguments) is None:
            return None
        sharing, layout = self.sharing, context.layout
        given = [] if sharing is None else sharing.taken(arguments, layout)
        given += [] if self.third is None else [layout.compact(arguments[self.third.argument])]
        if any(own.shape[:2] != x.shape[:2] for own in given):
            return None
        # A checkpoint that held the mapping would hold its own outputs, and never be freed.
        rest = arguments if sharing is None else arguments.changed({sharing.argument: None})
        function = partial(self._outputs, layer, rest, context)
        outputs = function(x, *given) if checkpoint is None else checkpoint(function, x, *given)
        if outputs is None or not self.has_sides:
            return outputs
        if sharing is not None:
            sharing.leave(arguments, x, outputs[1:])
        return outputs[0]

    def _outputs(
        self, layer: nn.Module, arguments: Arguments, context: LayerContext, x: Tensor, *given: Tensor
    ) -> Any:
        """Returns the output or None. With sides, it comes first in a tuple, before any keys and values."""
        branches, first = self.branches(layer, x, arguments, context), self.patterns[0]
        if branches is None:
            return None
        if convert := context.convert_linears:
            for number, pattern in enumerate(self.patterns):
                branches[number] = convert(context, layer, pattern.projections(layer), branches[number], x)
        owner = children_of(layer)[first.child]
        for kind, count in self.counts.items():
            context.stats.note(kind, owner, count)
        tables, key = first.form.rope_tables(context, arguments), partial(context.draw_key, owner)
        settings = self.parallel, context.layout.segments, tables, context.recompute, context.backend, key
        if not self.has_sides:
            return block(x, branches, *settings, context.kept_casts(), context.products)
        sides = Sides(
            given[:-1] if self.third else given,
            self.sharing is not None and self.sharing.writes is not None,
            given[-1] if self.third else None,
            None if self.factor is None else buffers_of(layer)[self.factor],
        )
        return block_with_sides(x, sides, branches, *settings, context.kept_casts(), context.products)


def whole_blocks(
    layer: nn.Module,
    mixer: tuple[str, BranchForm],
    feeds: list[tuple[str, BranchForm]],
    norms: list[NamedNorm],
    third: ThirdBranch | None,
) -> Iterator[BlockPattern]:
    """Yields every block that these children of a layer could make."""
    scales = dict.fromkeys(
        [1.0, *(value for value in vars(layer).values() if type(value) is float and value)]
    )
    in_the_third = () if third is None else third.children
    norms = [named for named in norms if named[0] not in in_the_third]
    factor = next((name for name, x in layer.named_buffers(recurse=False) if x.shape == (1,)), None)
    for (roles, parallel), feed, scale in product(_NORM_ROLES.get(len(norms), []), feeds, scales):
        used = {mixer[0], feed[0], *dict(norms), *in_the_third}
        idle = tuple(name for name, _ in layer.named_children() if name not in used)
        for order in permutations(norms):
            role = dict(zip(roles, cycle(order))).get
            first = BranchPattern(mixer[0], mixer[1], role("norm1"), role("post1"), scale)
            second = BranchPattern(feed[0], feed[1], role("norm2"), role("post2"), scale)
            yield BlockPattern((first, second), parallel, idle, third, factor)
