"""What one call of a backbone hands to its layers and their mixers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...block.dropout import draw_key
from ...ops._self_attention import Heads
from .layout import Layout
from .masks import GivenMasks
from .stats import Stats


@dataclass(frozen=True)
class LayerContext:
    layout: Layout
    stats: Stats
    recompute: str = "cheap"
    # Where the layers' masks were not made by code that was probed, this says whether each is the usual one.
    masks: GivenMasks | None = None
    # In a probe: the small window that stands for each real one.
    windows: dict[int, int] | None = None
    # In a capture: where on the device a module's block will find its dropout key.
    key_of: Callable[[nn.Module], Tensor] | None = None

    @property
    def backend(self) -> str:
        return self.stats.options.backend

    @property
    def is_captured(self) -> bool:
        return self.key_of is not None

    def on(self, device: torch.device) -> "LayerContext":
        layout = self.layout.to(device)
        return self if layout is self.layout else replace(self, layout=layout)

    def draw_key(self, owner: nn.Module, device: torch.device) -> int | Tensor:
        return draw_key(device) if self.key_of is None else self.key_of(owner)

    def window(self, real: int | None) -> int | None:
        return real if real is None or self.windows is None else self.windows[real]

    def heads(self, heads: Heads) -> Heads:
        return heads if self.windows is None else heads._replace(window=self.window(heads.window))

    def has_usual_masks(self, arguments: dict[str, Any], window: int | None) -> bool:
        return self.masks is None or all(
            self.masks.is_usual(arguments[name], window) for name in mask_names(arguments)
        )


def mask_names(arguments: dict[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if "mask" in name and value is not None]


def blank_mask(like: Tensor) -> Tensor:
    """An empty 4-D mask. transformers passes those on as they are, and code that used it would fail."""
    return like.new_empty((1, 1, 0, 0), dtype=torch.bool)
