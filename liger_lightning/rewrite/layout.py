"""Where a batch's sequences lie, and how that reaches each layer.

The layout travels in place of the attention mask, the one argument that every model hands to its layers.
So a layer that checkpointing replays later gets its own batch's layout again.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._attention import Segments
from ..ops._rows import place_rows, take_rows
from .survey import Survey


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    index: Tensor | None  # The real tokens' places in the flattened batch. None where nothing is dropped.
    segments: Segments
    recompute: tuple[str, ...] = ()  # For each layer.

    def compact(self, x: Tensor) -> Tensor:
        """What the layers work on: the real tokens as one row. `x` may be that already."""
        if self.index is None or x.shape[:2] != self.shape:
            return x
        return take_rows(x.flatten(0, 1), self.index)[None]

    def restore(self, x: Tensor) -> Tensor:
        """The caller's shape again, with zeros for the padding."""
        if self.index is None:
            return x
        rows = place_rows(x.flatten(0, 1), self.index, self.shape[0] * self.shape[1])
        # Not a view, from which an in-place change would drop FSDP's backward hook.
        return torch.ops.aten._unsafe_view(rows, (*self.shape, x.shape[-1]))


class SteadyShapes:
    """Which dense shapes are worth the tenth of a second that cuDNN spends on each new one."""

    def __init__(self) -> None:
        self.known: set[tuple[int, int]] = set()
        self.recent: list[tuple[int, int]] = []

    def admits(self, shape: tuple[int, int]) -> bool:
        self.recent = [*self.recent[-3:], shape]
        if len(self.known) < 4 or self.recent == [shape] * 4:
            self.known.add(shape)
        return shape in self.known


def plan(batch: Survey, drop_padding: bool, device: torch.device, steady: SteadyShapes) -> Layout:
    """Where the padding is kept, it forms segments of its own, which no real token sees."""
    rows, length = batch.real.shape
    index = columns = None
    if drop_padding and batch.padded:
        starts = batch.restarts | (batch.real & (batch.real.cumsum(1) == 1))
        real = batch.real.clone()
        if not real.any():  # One token keeps every parameter in the graph, so that other ranks do not wait.
            real[0, 0] = starts[0, 0] = True
        index = real.flatten().nonzero()[:, 0]
        starts = starts.flatten()[index]
        columns = (index % length).int() if batch.has_holes else None
    else:
        # Padding on the right may share its row's segment: causal attention already hides it.
        starts = batch.restarts | (batch.real & ~F.pad(batch.real[:, :-1], (1, 0)))
        starts[:, 0] = True
        starts = starts.flatten()
    bounds = F.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).int()
    lengths = tuple(bounds.diff().tolist())
    is_steady = index is None and len(lengths) == rows and steady.admits((rows, length))

    def send(x: Any) -> Any:
        return x if x is None or device.type != "cuda" else x.pin_memory().to(device, non_blocking=True)

    return Layout(
        (rows, length), send(index), Segments(send(bounds), lengths, max(lengths), send(columns), is_steady)
    )


class Carrier(Tensor):
    """An empty 4-D mask. transformers passes those on as they are; code that used it would fail."""

    carried: Layout

    @classmethod
    def of(cls, layout: Layout) -> "Carrier":
        carrier = layout.segments.bounds.new_empty((1, 1, 0, 0), dtype=torch.bool).as_subclass(cls)
        carrier.carried = layout
        return carrier

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            # Models cast a mask, and wrappers move and detach a layer's arguments.
            if getattr(func, "__name__", "") in ("to", "bool", "detach", "clone") and type(result) is Tensor:
                result = result.as_subclass(cls)
                result.carried = args[0].carried
            return result


def layout_in(kwargs: dict[str, Any], x: Tensor) -> Layout | None:
    """The layout that a layer's call carries, on the device of its input."""
    mask = kwargs.get("attention_mask")
    if type(mask) is not Carrier:
        return None
    layout, segments = mask.carried, mask.carried.segments
    if segments.bounds.device == x.device:
        return layout
    index, bounds, columns = (
        t if t is None else t.to(x.device) for t in (layout.index, segments.bounds, segments.columns)
    )
    assert bounds is not None
    return replace(layout, index=index, segments=replace(segments, bounds=bounds, columns=columns))
