"""This module holds the recomputation policy: what a layer saves for backward, and what it runs again."""

from enum import Enum


class Recompute(str, Enum):
    """This is a level of recomputation. `Recompute("mlp")` reads the option, and code asks the attributes.

    Attributes:
        keeps_activations: The outputs of norms, activations and convolutions are saved too.
        reruns_mlp: The MLP's input projections run again in the backward pass.
        reruns_layer: Only the layer's input is saved, and all of the layer runs again.
        offloads: What is saved waits in host memory.
        is_automatic: It stands for a level that is chosen for each layer and batch.
        saves_memory: It trades time for memory. So weights' casts are not kept, and a layer that
            is not a block runs under a checkpoint.
    """

    NONE = "none"
    CHEAP = "cheap"
    MLP = "mlp"
    FULL = "full"
    OFFLOAD = "offload"
    AUTO = "auto"

    def __init__(self, name: str) -> None:
        self.keeps_activations = name == "none"
        self.reruns_layer = name in ("full", "offload")
        self.reruns_mlp = self.reruns_layer or name == "mlp"
        self.offloads = name == "offload"
        self.is_automatic = name == "auto"
        self.saves_memory = self.reruns_mlp

    @property
    def where_it_fits(self) -> "Recompute":
        """Returns the level that layers take on a card with room to spare."""
        return Recompute.CHEAP if self.is_automatic else self

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


# These are the levels that a layer can run at, from the most memory to the least.
LEVELS = tuple(level for level in Recompute if not level.is_automatic)
