"""What the model round a backbone knows of the batch, and of what will read the backbone's output."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .batch_info import BatchInfo, PendingBatchInfo

_CACHES = ("cache", "past_key_values", "cache_params")
NO_LABELS = (
    "the call has no labels for a language model's loss. Pass them, or use unpad='always' if nothing reads "
    "pad positions"
)


@dataclass
class ForwardContext:
    model: nn.Module | None = None
    mask: Any = None
    positions: Any = None
    targets: Tensor | None = None
    survey: PendingBatchInfo | None = None
    labelled: bool = False
    padding_shows: str | None = NO_LABELS  # Why the values at pad positions may matter.
    reached: bool = False  # Whether a backbone has taken it.

    @property
    def batch(self) -> BatchInfo | None:
        """The first read waits for the device, so it should come late."""
        return None if self.survey is None else self.survey.result


# It is read on the way into the backbone, and never by a layer.
current_forward: ContextVar[ForwardContext | None] = ContextVar("intent", default=None)


def inputs_of(arguments: dict[str, Any]) -> Tensor | None:
    inputs = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    return (
        inputs
        if isinstance(inputs, Tensor) and inputs.ndim > 1 and inputs.numel() and not inputs.is_meta
        else None
    )


def is_cached(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("use_cache")) or any(arguments.get(name) is not None for name in _CACHES)


def asks_for(module: nn.Module, arguments: dict[str, Any], name: str) -> Any:
    value = arguments.get(name)
    return getattr(getattr(module, "config", None), name, False) if value is None else value


def read_batch_if_plain(
    shape: Any, mask: Any, positions: Any, targets: Tensor | None, classes: int
) -> PendingBatchInfo | None:
    """None unless the mask and the positions have one value for each token."""
    if mask is not None and getattr(mask, "shape", None) != shape:
        return None
    if positions is not None and positions.ndim == 3:  # With four axes, the first is the place in the text.
        positions = positions[0] if len(positions) == 4 else None
    if positions is not None and positions.shape not in (shape, (1, shape[1])):
        return None
    return PendingBatchInfo(
        shape, mask, positions, targets if getattr(targets, "shape", None) == shape else None, classes
    )
