"""This module counts the bytes that layers hold for backward, and finds the least recomputation that fits."""

from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple, Protocol

from .attention import AttentionMemory
from .context import TILE_ROWS
from .mlp import MlpSaved
from .recompute import LEVELS, Recompute

# Of a card: for fragmentation, library workspaces and all that the estimate leaves out.
SPARE_SHARE = 0.06
# Layers that must recompute anyway are planned as if they took this much more.
_MARGIN = 1.05
# A peak within this factor of the least possible one is as good as that.
_AS_GOOD = 1.01


class MixerMemory(Protocol):
    """Says what one kind of mixer holds for each token. `qkv`, `mixed` and `normed` are `LayerWidths`'s."""

    def saved(self, qkv: int, mixed: int, normed: int, level: Recompute, is_long: bool) -> int:
        """Returns how many values wait for the backward pass."""

    def scratch(self, mixed: int) -> int:
        """Returns how many more its backward pass holds, if those can outweigh the MLP's activations."""

    def backward_bytes(self, qkv: int, mixed: int, work: int) -> int:
        """Returns the bytes that its backward pass holds beside the outputs of its projections and itself."""


class LayerWidths(NamedTuple):
    """These are the numbers of values for each token at each point of a layer.

    Attributes:
        qkv: The outputs of the mixer's input projections.
        mixed: The input of its output projection.
        normed: The inputs of clipping, and of norms other than the branches' first ones.
        inner: The width of the MLP, plus those of all the experts that a token passes.
        choices: The experts that a token passes. Such a layer's halves run apart, under its own code.
        third: The width of a third branch, and of the per-layer input that it takes.
    """

    hidden: int
    qkv: int
    mixed: int
    normed: int
    inner: int
    gated: bool
    choices: int = 0
    mixer: MixerMemory = AttentionMemory()
    third: int = 0

    def third_bytes(self, stream: int, work: int, level: Recompute) -> int:
        """Returns what the third branch saves: the per-layer input, and then its own input and its gate."""
        if not self.third or level.reruns_layer:
            return self.third * work
        return self.hidden * stream + self.third * work * (3 if level.keeps_activations else 2)

    def mixer_values(self, level: Recompute, is_long: bool) -> int:
        return self.mixer.saved(self.qkv, self.mixed, self.normed, level, is_long)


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
        + widths.third_bytes(stream, work, level)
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
    checkpointed = dict.fromkeys((Recompute.MLP, Recompute.FULL), hidden * stream + widths.third * work)
    return kept | {Recompute.NONE: most, Recompute.CHEAP: cheap} | checkpointed


class LayerBytes(NamedTuple):
    """These are the bytes that one layer needs.

    Attributes:
        kept: What it holds from the forward pass to the backward pass, at each level.
        working: What it holds while its own backward pass runs, with what it kept.
        tiled: The same, at the levels that run the MLP in tiles.
    """

    kept: dict[Recompute, float]
    working: float
    new_grads: int
    tiled: float | None = None

    def working_at(self, level: Recompute) -> float:
        working = self.working if self.tiled is None or not level.reruns_mlp else self.tiled
        # What the layer before it offloaded is on its way back.
        return working + (self.kept[Recompute.FULL] if level.offloads else 0)

    def beside(self, size: float) -> "LayerBytes":
        """Returns the bytes of a layer that holds `size` more while it runs."""
        return self._replace(working=self.working + size, tiled=self.tiled and self.tiled + size)

    def halfway_to(self, fused: "LayerBytes") -> "LayerBytes":
        """Returns the bytes of this layer if one of its two branches keeps what `fused` would."""
        halfway = {x: (self.kept[x] + fused.kept[x]) / 2 for x in (Recompute.NONE, Recompute.CHEAP)}
        return self._replace(kept=self.kept | halfway)


def layer_bytes(
    widths: LayerWidths,
    tokens: float,
    stream: int,
    work: int,
    fused: bool,
    casts: int = 0,
    new_grads: int = 0,
    is_long: bool = False,
    is_share: bool = False,
) -> LayerBytes:
    """`casts` is the size of the layer's weights that are copied into the dtype of the products.

    With `is_share`, the tokens are one rank's share of rows, which attention swaps for heads.
    """
    kept = {
        level: tokens * size + (0 if level.saves_memory else casts)
        for level, size in bytes_per_token(widths, stream, work, fused, is_long).items()
    }
    # Each chosen expert gives a token's gradient in a row of its own, before they are summed.
    working = kept[Recompute.NONE] + tokens * (2 * widths.inner + widths.choices * widths.hidden) * work
    scratch = widths.mixer.scratch(widths.mixed)
    # The MLP has let go of its activations by then.
    beyond = (scratch - MlpSaved.values(widths.inner, widths.gated, Recompute.NONE)) * work * tokens
    working = max(working, kept[Recompute.NONE] + beyond)
    if not fused or widths.choices or tokens < 2 * TILE_ROWS:
        return LayerBytes(kept, working, new_grads)
    # The mixer's backward pass sets the peak, or else a tile of the MLP's beside what the mixer has saved.
    mixer = widths.hidden * 3 * stream + (widths.qkv + widths.mixed + widths.normed) * work
    swapped = (widths.qkv + 2 * widths.mixed) * work if is_share else 0
    in_the_mixer = tokens * (mixer + swapped + widths.mixer.backward_bytes(widths.qkv, widths.mixed, work))
    tile = TILE_ROWS * widths.inner * work * (5 if widths.gated else 3)
    in_a_tile = tokens * (mixer + widths.hidden * stream) + tile
    return LayerBytes(kept, working, new_grads, casts + max(in_the_mixer, in_a_tile))


def _in_backward(
    layers: Sequence[LayerBytes], levels: Sequence[Recompute]
) -> tuple[list[float], list[float]]:
    """Returns the running sum of what the layers keep, and what each one's backward pass holds beside it."""
    kept = accumulate((layer.kept[level] for layer, level in zip(layers, levels, strict=True)), initial=0)
    grads = list(accumulate(layer.new_grads for layer in reversed(layers)))[::-1]
    return list(kept), list(map(add, grads, map(LayerBytes.working_at, layers, levels)))


def peak(
    layers: Sequence[LayerBytes], loss: float, waiting: float = 0, level: Recompute = Recompute.CHEAP
) -> float:
    """Returns the most that a forward and its backward pass add, with every layer at one level.

    `waiting` is the size of the gradients, such as the head's, that wait through the layers' backward passes.
    """
    kept, working = _in_backward(layers, [level] * len(layers))
    return max(kept[-1] + loss, waiting + max(map(add, kept, working)))


def choose(
    layers: Sequence[LayerBytes],
    room: float,
    loss: float,
    waiting: float = 0,
    leanest: Recompute = Recompute.FULL,
) -> tuple[Recompute, ...]:
    """Returns "cheap" if its peak fits `room`. If not, it raises a layer at a time, to leave a margin."""

    def with_margin(levels: Sequence[Recompute]) -> float:
        kept, working = _in_backward(layers, levels)
        return _MARGIN * (max(loss, waiting) + max(map(add, kept[1:], working)))

    levels = [Recompute.CHEAP] * len(layers)
    if peak(layers, loss, waiting) <= room:
        return tuple(levels)
    if leanest.offloads and peak(layers, loss, waiting, Recompute.FULL) <= room:
        leanest = Recompute.FULL
    cheap, *others = LEVELS[LEVELS.index(Recompute.CHEAP) : LEVELS.index(leanest) + 1]
    # Where nothing fits, layers are raised only for as long as that helps.
    room = max(room, _AS_GOOD * min(with_margin([level] * len(layers)) for level in (cheap, *others)))
    for level in others:
        # First layers first: their activations are held longest, and beside the most gradients.
        for number in range(len(layers)):
            if with_margin(levels) <= room:
                return tuple(levels)
            levels[number] = level
    return tuple(levels)
