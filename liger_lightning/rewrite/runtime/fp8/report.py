"""This module writes what the report says of FP8 before the first forward."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ...._compat.modules import is_fsdp_unit
from ....block.linear import Linear
from ....ops._fp8 import require_card
from ...core.stats import Stats
from ...discovery.plans import LayerPlan
from .choice import obstacle_for

_NOTE = (
    "fp8 is on, which changes results: the blocks' wide products run in FP8, or on a CPU are rounded as if "
    "they did. The head, experts, routers and adapters keep their precision."
)


def _groups(layer: nn.Module, plan: LayerPlan) -> Iterator[tuple[str, list[Linear]]]:
    """Yields the name and the siblings of each product in those of the layer's branches that are ours."""
    for block in [plan.whole] if plan.whole and plan.whole.can_run(layer) else plan.halves:
        for pattern in block.patterns:
            if branch := pattern.branch(layer, None):
                yield f"{pattern.child}.{'+'.join(pattern.form.inputs)}", branch.inputs
                yield f"{pattern.child}.{pattern.form.output}", [branch.output]


def report_fp8(
    stats: Stats, paths: dict[nn.Module, str], layers: Iterable[tuple[nn.Module, LayerPlan]]
) -> None:
    """Says what will run in FP8 among these modules, which have just been rewritten."""
    devices = {parameter.device for module in paths for parameter in module.parameters(recurse=False)}
    cards = [device for device in devices if device.type == "cuda"]
    for card in cards:
        require_card(card)
    count, is_unknown = 0, False
    for layer, plan in layers:
        if is_fsdp_unit(layer):  # Its weights can be read only inside its own call.
            is_unknown = True
            continue
        for name, linears in _groups(layer, plan):
            if obstacle := obstacle_for(linears, cards[0] if cards else torch.device("cpu")):
                stats.report.skipped.append((f"{paths[layer]}.{name}", f"fp8: {obstacle}"))
            else:
                count += len(linears)
    if count:
        stats.report.fused["fp8"] = count
    if count or is_unknown:
        stats.report.notes.append(_NOTE)
    else:
        stats.report.skipped.append(("", "fp8: no projection of a fused block suits it"))
        stats.warn_once("fp8=True has no effect, because no projection of a fused block suits it.")
