"""A layer may end with a third branch, which takes an input that the backbone makes for that layer."""

from dataclasses import dataclass

from torch import nn

from ..._compat.modules import children_of
from ...block.branch import Branch
from ...block.mlp import Mlp
from ..core.calls import Arguments
from ..core.hooks import can_bypass
from ..core.patch import is_plain
from .linear.readers import linear_of
from .norm import FusedNorm


@dataclass(frozen=True)
class ThirdBranch:
    """It names the parts of `post(output(activation(gate(h)) * argument))`, which are the layer's own."""

    argument: str
    width: int
    gate: str
    activation: str
    kind: str
    output: str
    post: tuple[str, FusedNorm] | None

    @property
    def children(self) -> tuple[str, ...]:
        names = self.gate, self.activation, self.output
        return names if self.post is None else (*names, self.post[0])

    def takes(self, arguments: Arguments) -> bool:
        given = arguments.get(self.argument)
        return is_plain(given) and given.shape[2:] == (self.width,)

    def branch(self, layer: nn.Module) -> Branch | None:
        """Reads the layer's weights. Returns None if some module must be called."""
        children = children_of(layer)
        gate, output = linear_of(children[self.gate]), linear_of(children[self.output])
        post = None if self.post is None else self.post[1].in_block(children[self.post[0]])
        if gate is None or output is None or (self.post and not post):
            return None
        branch = Branch(None, [gate], Mlp(self.kind, True), output, post)
        return branch if can_bypass(children[self.activation]) else None
