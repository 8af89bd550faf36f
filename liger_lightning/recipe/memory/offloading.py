"""Chooses how many layers' frozen weights wait on the host, so that as many as fit stay on the card."""

from dataclasses import replace

from ...distributed.plan import GIB
from ...distributed.streaming import BUFFERS_ON_CARD
from ...rewrite.discovery.widths import main_layers
from ..errors import RecipeError
from ..model.offloading import least_share, require_host_room, spread, usable_memory
from ..objectives.grpo.batching import GroupBatching
from ..plan import Plan
from . import peak
from .sampling import sampling_bytes


def with_share(step: peak.StepShape, share: float) -> peak.StepShape:
    return replace(step, placement=replace(step.placement, offloaded_share=share))


def share_within(step: peak.StepShape, plan: Plan, room: float) -> float:
    """Returns the least share with which the step fits. `recompute: auto` counts as "cheap" here."""
    found = peak.estimate(with_share(replace(step, room=None), 0))
    between_steps = _export_bytes(step) if plan.export else 0
    if isinstance(plan.batching, GroupBatching):
        between_steps = max(between_steps, sampling_bytes(with_share(step, 1), plan.batching))
    most = max(found.peak, found.weights + found.optimizer + between_steps)
    # The layers' buffers come and go, and activations split what they leave. So they are counted twice.
    gaps = sum(BUFFERS_ON_CARD * max(x.sizes, default=0) for x in step.frozen_layers)
    return least_share(step.frozen_layers, most + gaps - room) if most > room else 0


def _export_bytes(step: peak.StepShape) -> int:
    """Returns what an export adds. Its proof holds a weight and noise for it, in fp32.

    Merging holds a whole layer, and in fp32 one of its weights, that one's update, and their sum.
    """
    model = step.model.skeleton
    layers = [list(layer.parameters()) for layer in main_layers(model)]
    merging = (sum(x.nbytes for x in own) + 3 * 4 * max(x.numel() for x in own) for own in layers)
    return max(2 * 4 * max(x.numel() for x in model.parameters()), *merging)


def choose_share(step: peak.StepShape, plan: Plan) -> float:
    """Returns the share for this machine. Where no card's size is known, that is all the layers."""
    if not any(x.sizes for x in step.frozen_layers):
        raise RecipeError(
            "`fsdp_config.cpu_offload` moves the layers' frozen weights, and no layer has any of its own. "
            "Set `model.peft_config` or `optimizer.disable_grad`, or remove it."
        )
    room = usable_memory(step.placement)
    share = share_within(step, plan, room) if room else 1.0
    if (ranks := step.placement.ranks).device.type == "cuda":  # Otherwise another machine may be meant.
        found = peak.estimate(with_share(replace(step, room=room), share))
        size = ranks.local_count * (found.host + found.host_weights) if share else 0
        ranks.on_all(lambda: require_host_room(size))
    return share


def describe(plan: Plan) -> str:
    """Returns the line about offloading in a run's summary."""
    if not (share := plan.placement.offloaded_share):
        return "Offloading: none, since every layer fits on the card"
    models = peak.frozen_layers(plan.meta_trainee, plan.model, plan.objective.frozen_model)
    count, total = sum(len(spread(x.sizes, share)) for x in models), sum(len(x.sizes) for x in models)
    size = sum(x.on_host(share) for x in models) / GIB
    line = (
        f"Offloading: the frozen weights of {count} of {total} layers wait in {size:.1f} GiB of host memory"
    )
    line += " for each GPU" if plan.ranks.count > 1 else ""
    return line if usable_memory(plan.placement) else f"{line}. A card keeps as many as fit"
