"""This module chooses which of a block's projections multiply in FP8."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ....block.branch import Branch
from ....block.fp8.fused import in_fp8
from ....block.fp8.weights import Weights
from ....block.linear import Dense, Linear
from ....block.lora import base_of
from ....ops._fp8 import ALIGNMENT, require_card
from ...core.layer_context import LayerContext
from ...core.patch import rewrite_of
from ...core.stats import Stats
from .keeping import kept_for

# Below these, a GPU spends more on the casts than it saves on the product. A CPU only emulates, and takes
# all. A weight's casts are shared by the tokens. A token's grow with the sum of the two widths, and its gain
# with their product, so the width that counts is the product over the sum.
LEAST_TOKENS, LEAST_WIDTH = 1024, 768


def obstacle_for(linears: list[Linear], device: torch.device) -> str | None:
    """Returns why these siblings stay as they are, whatever the batch."""
    bases: list[Any] = [base_of(linear) for linear in linears]
    if any(type(base) is not Dense for base in bases):
        return "their weights are quantised already"
    inputs, outputs = bases[0].weight.shape[1], [len(base.weight) for base in bases]
    if any(width % ALIGNMENT or not width for width in (inputs, *outputs)):
        shape = f"{inputs} in, {' and '.join(map(str, outputs))} out"
        return f"their widths ({shape}) are not all multiples of {ALIGNMENT}"
    if device.type != "cuda":
        return None
    if bases[0].weight.dtype == torch.float64:
        return "their weights are float64"
    if inputs * sum(outputs) < LEAST_WIDTH * (inputs + sum(outputs)):
        return f"they are too narrow to gain ({inputs} in, {sum(outputs)} out)"
    return None


_forced: "weakref.WeakKeyDictionary[Stats, bool]" = weakref.WeakKeyDictionary()


@contextmanager
def forced(stats: Stats, on: bool) -> Iterator[None]:
    """Turns FP8 off for a while, or on however few the tokens are."""
    _forced[stats] = on
    try:
        yield
    finally:
        del _forced[stats]


@contextmanager
def without_fp8(model: nn.Module) -> Iterator[None]:
    every = {getattr(rewrite_of(module), "stats", None) for module in model.modules()}
    with ExitStack() as stack:
        for stats in filter(None, every):
            stack.enter_context(forced(stats, False))
        yield


def converted(
    context: LayerContext, layer: nn.Module, owners: tuple[nn.Module, nn.Module], branch: Branch, x: Tensor
) -> Branch:
    """Returns `branch` in FP8, as far as that suits it. This is a `LinearConverter`."""
    require_card(x.device)
    stats = context.stats
    if _forced.get(stats) is False:
        return branch
    is_short = x.is_cuda and x.shape[:-1].numel() < LEAST_TOKENS and stats not in _forced

    def weights_of(linears: list[Linear], owner: nn.Module) -> Weights | None:
        obstacle = obstacle_for(linears, x.device)
        if obstacle is not None:
            stats.slow(f"some projections stay out of FP8, because {obstacle}.")
        elif is_short and stats.counting:
            stats.warn_once(f"batches of under {LEAST_TOKENS} tokens stay out of FP8, which would not gain.")
        stats.note("fp8", owner, 0 if obstacle or is_short else len(linears))
        if obstacle or is_short:
            return None
        weights = [base_of(linear).weight for linear in linears]  # type: ignore[attr-defined]
        return Weights(weights, None if stats in _forced else kept_for(context, layer, owner, weights))

    return in_fp8(branch, weights_of(branch.inputs, owners[0]), weights_of([branch.output], owners[1]))
