"""This module describes a prefix tree to the convolution and the recurrences."""

from typing import NamedTuple

from torch import Tensor


class Forks(NamedTuple):
    """It says which segments go on from the end of another, in place of starting afresh.

    Attributes:
        nodes: `TreeTables.nodes`, on the device, or None if there is no tree.
        parents, lengths: Each segment's, on the host. A CUDA graph has no parents, since they change.
    """

    nodes: Tensor | None = None
    parents: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()


NO_FORKS = Forks()
