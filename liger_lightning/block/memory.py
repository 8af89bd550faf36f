"""This module counts the bytes that layers hold for backward, and finds the least recomputation that fits."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .attention import AttentionSaved
from .context import TILE_ROWS
from .delta_rule import DeltaRuleSaved
from .mlp import MlpSaved
from .recompute import LEVELS, Recompute

# Of a card: for fragmentation, library workspaces and all that the estimate leaves out.
SPARE_SHARE = 0.06


class LayerWidths(NamedTuple):
    """These are the numbers of values for each token at each point of a layer."""

    hidden: int
    qkv: int  # The outputs of the mixer's input projections.
    mixed: int  # The input of its output projection.
    normed: int  # The inputs of norms other than the branches' first ones, and of clipping.
    inner: int  # Of the MLP, and of all the experts that a token passes.
    gated: bool
    choices: int = 0  # The experts that a token passes. Such a layer's halves run apart, under its own code.
    convolved: int = 0  # Of a delta rule's convolution. Zero where the mixer is attention.
    key_size: int = 0  # Of a delta rule's heads.

    def mixer_values(self, level: Recompute, is_long: bool) -> int:
        if self.convolved:
            return DeltaRuleSaved.values(self.qkv + self.normed, self.convolved, self.mixed, level)
        return AttentionSaved.values(self.qkv, self.mixed, self.normed, level, is_long)


def bytes_per_token(
    widths: LayerWidths, stream: int, work: int, fused: bool, is_long: bool = False
) -> dict[Recompute, int]:
    """Returns what a layer saves for each token, at each level.

    `stream` and `work` are the bytes of a value in the residuals and in the products.
    """
    hidden, inner, gated, choices = widths.hidden, widths.inner, widths.gated, widths.choices
    kept = {
        level: hidden * stream * (1 if level.reruns_layer else 2)
        + work * (widths.mixer_values(level, is_long) + MlpSaved.values(inner, gated, level))
        + (work * 2 * hidden if level.keeps_activations else 0)
        for level in LEVELS
    } | {Recompute.OFFLOAD: 0}
    if fused and not choices:
        return kept
    if fused:  # The router and the experts keep their input, and never their activation.
        cheap = kept[Recompute.CHEAP] + work * hidden
        most = cheap + work * hidden
    else:  # Autograd also keeps each norm's fp32 rows, a cast for each projection, and the gate's activation.
        most = cheap = kept[Recompute.NONE] + 2 * 4 * hidden + (3 * hidden + (inner if gated else 0)) * work
    # Such a layer runs by its own code, so only a checkpoint of all of it saves more.
    checkpointed = dict.fromkeys((Recompute.MLP, Recompute.FULL), hidden * stream)
    return kept | {Recompute.NONE: most, Recompute.CHEAP: cheap} | checkpointed


class LayerBytes(NamedTuple):
    kept: dict[Recompute, float]  # From the forward pass to the backward pass, at each level.
    working: float  # While its own backward pass runs, with what it kept.
    new_grads: int
    tiled: float | None = None  # `working`, at the levels that run the MLP in tiles.

    def working_at(self, level: Recompute) -> float:
        working = self.working if self.tiled is None or not level.reruns_mlp else self.tiled
        # What the layer before it offloaded is on its way back.
        return working + (self.kept[Recompute.FULL] if level.offloads else 0)


def layer_bytes(
    widths: LayerWidths,
    tokens: float,
    stream: int,
    work: int,
    fused: bool,
    casts: int = 0,
    new_grads: int = 0,
    is_long: bool = False,
) -> LayerBytes:
    """`casts` is the size of the layer's weights that are copied into the dtype of the products."""
    kept = {
        level: tokens * size + (0 if level.saves_memory else casts)
        for level, size in bytes_per_token(widths, stream, work, fused, is_long).items()
    }
    # Each chosen expert gives a token's gradient in a row of its own, before they are summed.
    working = kept[Recompute.NONE] + tokens * (2 * widths.inner + widths.choices * widths.hidden) * work
    rule = DeltaRuleSaved.scratch(widths.convolved, widths.mixed, widths.key_size) if widths.convolved else 0
    # The MLP has let go of its activations by then.
    beyond = (rule - MlpSaved.values(widths.inner, widths.gated, Recompute.NONE)) * work * tokens
    working = max(working, kept[Recompute.NONE] + beyond)
    if not fused or widths.choices or tokens < 2 * TILE_ROWS:
        return LayerBytes(kept, working, new_grads)
    # The mixer's backward pass sets the peak, or else a tile of the MLP's beside what the mixer has saved.
    mixer = widths.hidden * 3 * stream + (widths.qkv + widths.mixed + widths.normed) * work
    # torch's kernels sum q's gradient in fp32, and make those of grouped keys and values for every head.
    ungrouped = 2 * widths.mixed if widths.qkv < 3 * widths.mixed else 0
    attention = tokens * (mixer + (widths.qkv + 2 * widths.mixed + ungrouped) * work + 4 * widths.mixed)
    if widths.convolved:
        attention = tokens * (mixer + (widths.convolved + rule) * work)
    tile = tokens * (mixer + widths.hidden * stream) + TILE_ROWS * widths.inner * work * (
        3 + 2 * widths.gated
    )
    return LayerBytes(kept, working, new_grads, casts + max(attention, tile))


def choose(
    layers: Sequence[LayerBytes], room: float, head: float, may_offload: bool = False
) -> tuple[Recompute, ...]:
    """Raises the levels a layer at a time until the peak, with `head` for the loss, fits `room`."""

    def peak(levels: list[Recompute]) -> float:
        kept = list(accumulate(layer.kept[level] for layer, level in zip(layers, levels, strict=True)))
        grads = list(accumulate(layer.new_grads for layer in reversed(layers)))[::-1]
        working = map(LayerBytes.working_at, layers, levels)
        return head + max(map(sum, zip(kept, grads, working, strict=True)))

    levels = [Recompute.NONE] * len(layers)
    for level in LEVELS[1:] if may_offload else LEVELS[1:-1]:
        # First layers first: their activations are held longest, and beside the most gradients.
        for number in range(len(layers)):
            if peak(levels) <= room:
                return tuple(levels)
            levels[number] = level
    return tuple(levels)
