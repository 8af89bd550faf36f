"""This module keeps the blocks' cast weights for a whole call. A block would cast them for each token."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ..block.attention import Attention
from ..block.branch import Branch
from ..block.context import BlockContext
from ..block.linear import Linear, Siblings
from ..rewrite.core.layer_context import LayerContext
from .stacked import Stacked, with_norms_in_rope


class _Held(Linear):
    """It stands for linear layers that share an input, and casts or stacks them on first use."""

    def __init__(self, parts: Sequence[Linear], stacks: bool) -> None:
        self._parts, self._stacks = parts, stacks
        self._cast: Siblings | None = None

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        (held,) = parts
        assert isinstance(held, _Held)
        if held._cast is None and held._stacks:
            held._cast = Stacked.of(held._parts, context)
        if held._cast is None:
            leader = next((part for part in held._parts if part.joins_others), held._parts[0])
            held._cast = leader.together(held._parts, context, may_stack, stream)
        return held._cast


class HeldWeights:
    """This `LinearConverter` must not outlive a change of the weights."""

    def __init__(self) -> None:
        self._known: dict[tuple[nn.Module, nn.Module], tuple[_Held, _Held]] = {}
        self._stacks = True

    def give_way(self) -> bool:
        """Frees any stacked copies, and makes no more. Returns False if it has done so before."""
        stacked, self._stacks = self._stacks, False
        self._known.clear()
        return stacked

    def __call__(
        self,
        context: LayerContext,
        layer: nn.Module,
        owners: tuple[nn.Module, nn.Module],
        branch: Branch,
        x: Tensor,
    ) -> Branch:
        if owners not in self._known:
            # A stack's outputs are views, unless it has only one.
            takes_views = branch.core.may_stack or isinstance(branch.core, Attention) or not branch.inputs[1:]
            stacks = self._stacks
            self._known[owners] = _Held(branch.inputs, stacks and takes_views), _Held([branch.output], stacks)
        inputs, output = self._known[owners]
        return replace(branch, inputs=[inputs], core=with_norms_in_rope(branch.core), output=output)
