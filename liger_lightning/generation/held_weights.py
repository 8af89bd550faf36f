"""This module keeps the blocks' cast weights for a whole call. A block would cast them for each token."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ..block.branch import Branch
from ..block.context import BlockContext
from ..block.linear import Linear, Siblings
from ..rewrite.core.layer_context import LayerContext


class _Held(Linear):
    """It stands for linear layers that share an input, and casts them on first use."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        self._parts = parts
        self._cast: Siblings | None = None

    @classmethod
    def together(
        cls, parts: Sequence[Linear], context: BlockContext, may_stack: bool, stream: int
    ) -> Siblings:
        (held,) = parts
        assert isinstance(held, _Held)
        if held._cast is None:
            leader = next((part for part in held._parts if part.joins_others), held._parts[0])
            held._cast = leader.together(held._parts, context, may_stack, stream)
        return held._cast


class HeldWeights:
    """This `LinearConverter` must not outlive a change of the weights."""

    def __init__(self) -> None:
        self._known: dict[tuple[nn.Module, nn.Module], tuple[_Held, _Held]] = {}

    def __call__(
        self,
        context: LayerContext,
        layer: nn.Module,
        owners: tuple[nn.Module, nn.Module],
        branch: Branch,
        x: Tensor,
    ) -> Branch:
        if owners not in self._known:
            self._known[owners] = _Held(branch.inputs), _Held([branch.output])
        inputs, output = self._known[owners]
        return replace(branch, inputs=[inputs], output=output)
