"""Estimates the peak of allocated memory on each GPU, from shapes alone."""

import copy
import math
from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch

import liger_lightning
from liger_lightning import Options, Report

from ...block.memory import SPARE_SHARE
from ...block.recompute import Recompute
from ...ops._backend import resolve
from ...rewrite.sequence_parallel import CannotShareRows, require_shareable
from ..errors import RecipeError
from ..objectives.grpo.batching import GroupBatching
from ..plan import Plan
from . import offloading, peak
from .sampling import sampling_bytes
from .sharding import allowed_memory, choose_sharding, fits_sharded

GIB = 1 << 30
USABLE_SHARE = 0.8
_STEPS_SURVEYED = 2000


def fitted(plan: Plan) -> Plan:
    """Returns the plan with its microbatch and its sharding chosen."""
    if plan.ranks.per_row > 1 or (plan.liger and (plan.liger.get("strict") or "backend" in plan.liger)):
        rewrite_report(plan)  # These can fail, and should before the weights load.
    size, batching = plan.recipe.device_train_microbatch_size, plan.batching
    batching.microbatch = (
        min(size, batching.rows_per_rank) if isinstance(size, int) else largest_microbatch(plan)
    )
    if plan.placement.is_sharded:
        step = step_shape(plan, batching.microbatch, rewrite_report(plan), None)
        plan.placement = replace(plan.placement, sharding=choose_sharding(step, bool(plan.recipe.objective)))
    elif plan.placement.offloads_weights:
        step = step_shape(plan, batching.microbatch, rewrite_report(plan), None)
        plan.placement = replace(plan.placement, offloaded_share=offloading.choose_share(step, plan))
    return plan


def rewrite_report(plan: Plan) -> Report | None:
    """Returns what Liger would do to this model, or None when it is off."""
    if plan.liger is None:
        return None
    try:
        report = liger_lightning.apply(model := copy.deepcopy(plan.skeleton), **plan.liger)
        # The skeleton is on no device; the run will be.
        report.backend = resolve(plan.liger.get("backend", "auto"), plan.ranks.device)
        if plan.ranks.per_row > 1:
            require_shareable(model, plan.ranks.per_row)
    except CannotShareRows as error:
        raise RecipeError(f"`seq_parallel_world_size: {plan.ranks.per_row}`: {error}") from None
    except (RuntimeError, ValueError) as error:
        raise RecipeError(f"`algorithms.liger`: {error}") from None
    return report


def largest_microbatch(plan: Plan) -> int:
    """Returns the rows of the fewest microbatches whose tokens fit, as `auto` asks.

    A CPU gains little from a second row.
    """
    if plan.recipe.optimizer.in_backward:  # It cannot accumulate.
        return plan.batching.rows_per_rank
    if not (room := _room_for_a_step(plan)):
        return plan.batching.generations if isinstance(plan.batching, GroupBatching) else 1
    rows, report = plan.batching.rows_per_rank, rewrite_report(plan)

    def fits(size: int) -> bool:
        step = step_shape(plan, size, report, None)
        if plan.placement.is_sharded:
            return fits_sharded(step, bool(plan.recipe.objective), room)
        return peak.estimate(step).peak <= room

    # The whole batch may fit where half of it does not, since no gradients wait beside it.
    if fits(rows):
        return rows
    sizes = sorted({math.ceil(rows / count) for count in range(2, rows + 1)} | {1}, reverse=True)
    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=fits)]


def _room_for_a_step(plan: Plan) -> float | None:
    """Returns the same on every rank, since all must cut a step alike. It is None where no size is known."""
    card, fsdp = card_size(plan), plan.placement.fsdp
    if fsdp and plan.placement.is_sharded:
        return allowed_memory(plan.placement) if card or fsdp.memory_gib else None
    if fsdp and fsdp.cpu_offload and fsdp.memory_gib:
        return fsdp.memory_gib * GIB
    return card and USABLE_SHARE * min(plan.ranks.on_all(lambda: card))


def estimate(plan: Plan, microbatch: int, report: Report | None, room: float | None = None) -> peak.Estimate:
    """Returns the estimate for a step. `room` is the card's size, within which `recompute: auto` chooses."""
    return peak.estimate(step_shape(plan, microbatch, report, room))


def replayed_peak(plan: Plan, microbatch: int, report: Report | None) -> int | None:
    """Returns the peak with the pool of CUDA graphs, or None where the layers are never replayed."""
    step, graphs = step_shape(plan, microbatch, report, None), (plan.liger or {}).get("graphs", "auto")
    is_ruled_out = step.shards > 1 or step.recompute.offloads or (graphs == "auto" and step.work > 2)
    is_ruled_out = is_ruled_out or bool(plan.placement.offloaded_share)
    if not graphs or step.ranks_per_row > 1 or is_ruled_out or not (step.fuses_block or step.fuses_halves):
        return None
    return peak.replayed_peak(step)


def describe(plan: Plan, report: Report | None) -> str:
    """Returns the lines that `check` prints about memory."""
    card, microbatch = card_size(plan), plan.batching.microbatch
    found = estimate(plan, microbatch, report, card and card * (1 - SPARE_SHARE))
    sizes = {name: size / GIB for name, size in vars(found).items()}
    most, host = sizes.pop("peak"), sizes.pop("host")
    del sizes["host_weights"]  # The run's summary has them.
    parts = ", ".join(f"{name} {size:.1f}" for name, size in sizes.items())
    lines = []
    if isinstance(plan.batching, GroupBatching):
        cache = sampling_bytes(step_shape(plan, microbatch, report, None), plan.batching) / GIB
        buckets = sizes["gradients"] if plan.ranks.count > 1 and not plan.placement.is_sharded else 0
        in_sampling = sizes["weights"] + sizes["optimizer"] + buckets + cache
        in_parts = "" if plan.placement.is_sharded else ", or less in parts where that does not fit"
        lines.append(
            f"  Sampling {plan.batching.rows_per_rank} replies takes {in_sampling:.1f} GiB{in_parts}. "
            f"Training on them takes {most:.1f} GiB if none ends early"
        )
        most, parts = max(most, in_sampling), f"{parts}, sampling {cache:.1f}"
    lines.insert(0, f"Memory for each GPU: about {most:.1f} GiB at the peak ({parts}; not all at once)")
    if plan.train.images:
        kept, working = (x / GIB for x in step_shape(plan, microbatch, report, None).images)
        lines.append(
            f"  Images: {kept:.1f} GiB of the activations, and {working:.1f} more while the tower runs"
        )
    if replayed := replayed_peak(plan, microbatch, report):
        lines.append(
            f"  About {replayed / GIB:.1f} GiB with the pool of CUDA graphs, which run only where it fits"
        )
    if _computes_padding(plan, microbatch):
        lines.append(
            "  With `keep_logits: true` or `unpad: false`, padded batches run on the layers' own code, "
            "with their padding"
        )
    if host:
        lines.append(f"  Offloaded activations take {host:.1f} GiB of the host's memory for each GPU")
    return "\n".join(lines)


def _computes_padding(plan: Plan, microbatch: int) -> bool:
    """Returns whether there are pad positions that can be read, on which the layers' own code then runs."""
    if plan.train.packed or plan.batching.skips_padding:
        return False
    return microbatch > 1 and (plan.samples_replies or bool(np.ptp(plan.train.row_lengths)))


def step_shape(plan: Plan, microbatch: int, report: Report | None, room: float | None) -> peak.StepShape:
    fused, options, placement = report.fused if report else {}, plan.liger or {}, plan.placement
    if _computes_padding(plan, microbatch):
        fused = {kind: count for kind, count in fused.items() if kind not in ("unpad", "block", "half_block")}
    unpadded = "unpad" in fused or plan.train.packed
    steps = plan.batching.largest_first(range(1, min(plan.schedule.steps, _STEPS_SURVEYED) + 1), microbatch)
    batches = plan.batching.microbatch_lengths(steps, microbatch)
    rows = max((rows if unpadded else np.full_like(rows, rows.max()) for rows in batches), key=np.sum)
    # Packed examples are attended to apart, so no sequence is longer than the longest of them.
    longest = int(plan.train.longest) if plan.train.packed else int(rows.max())
    lengths = [min(longest, row - start) for row in rows.tolist() for start in range(0, row, longest)]
    level = Recompute(Options(**options).recompute) if "unpad" in fused else Recompute.CHEAP
    if placement.checkpoints_activations:
        level = Recompute.OFFLOAD if placement.offloads_activations else Recompute.FULL
    model, trainee = plan.model, plan.meta_trainee
    if model.disable_grad:  # Only the trainee's copy of the model has been frozen.
        model = replace(model, skeleton=trainee.model if plan.recipe.objective else trainee)
    with_images = plan.batching.microbatch_rows(steps, microbatch) if plan.train.images else ()
    return peak.StepShape(
        model=model,
        trainee=trainee,
        beside=plan.objective.frozen_model,
        lengths=tuple(lengths),
        recompute=level,
        room=room,
        fuses_block="block" in fused,
        fuses_halves="half_block" in fused,
        fuses_loss="loss" in fused and not options.get("keep_logits"),
        autocasts=plan.recipe.precision != "fp32",
        accumulates=microbatch < plan.batching.rows_per_rank,
        optimizer=plan.recipe.optimizer,
        keeps_activations=plan.objective.keeps_activations,
        placement=placement,
        image_values=max(map(plan.train.row_image_values, with_images), default=0),
    )


def card_size(plan: Plan) -> int | None:
    """Returns the bytes of the card that this process may use."""
    if (device := plan.ranks.device).type != "cuda":
        return None
    total = torch.cuda.get_device_properties(device).total_memory
    return int(total * torch.cuda.get_per_process_memory_fraction(device))
