"""This module lists every kind of mixer and of single module that can be rewritten.

Nothing else names one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from . import experts, mlp, norm, rope
from .attention import tower
from .attention.fused import FusedAttention
from .attention.interface import AttentionInterface
from .convolution import FusedConvolution
from .delta_rule.strategy import FusedDeltaRule
from .leaf import LeafKind
from .mamba.strategy import FusedMamba
from .mixer import MixerStrategy
from .own_code import OnOneRow, PaddedView

# A mixer gets the first strategy that recognises it, so the fastest come first. The last takes any mixer.
MIXERS: list[type[MixerStrategy]] = [
    FusedAttention,
    FusedDeltaRule,
    FusedMamba,
    AttentionInterface,
    FusedConvolution,
    OnOneRow,
    PaddedView,
]


def leaf_kinds() -> list[LeafKind]:
    """Returns the kinds in the order in which they are tried. A mixer may own a norm, so it comes first."""
    return [*(x.leaf for x in MIXERS if x.leaf), norm.KIND, tower.KIND, rope.KIND, mlp.KIND, experts.KIND]


@contextmanager
def mixers_as_defined(model: nn.Module, in_a_probe: bool) -> Iterator[None]:
    """Lets the model's own mixers serve as the reference for a probe, or for `verify`."""
    with ExitStack() as stack:
        for strategy in MIXERS:
            stack.enter_context(strategy.as_defined(model, in_a_probe))
        yield
