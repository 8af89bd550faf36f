"""Finds the cheapest settings with which a recipe would fit a card that it does not fit."""

import copy
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import torch

from liger_lightning import Report

from ...block.memory import SPARE_SHARE
from ...block.recompute import LEVELS
from ...rewrite.runtime import offload
from ..config.fsdp import asks_for_fp8
from ..config.optimizer_rules import bounds_a_step
from ..config.schema import Fsdp
from ..errors import RecipeError
from ..model import models
from ..model.adapters import add_adapters
from ..model.quantisation import layers_to_pack
from ..model.vocabulary import grow, trainable_tokens
from ..plan import Plan
from . import GIB, card_size, offloading, peak, rewrite_report, step_shape
from .sharding import choose_sharding

# Without a GPU to measure, these sizes in GB stand for the user's.
_USUAL_CARDS, _USUAL_HOST = (80, 48, 24), 64
_ADAPTERS = {"r": 16, "target_modules": "all-linear"}
Overrides = dict[str, object]


def advise(plan: Plan, report: Report | None) -> list[str]:
    """Returns a line for each card that the recipe does not fit, or fits only through `recompute: auto`."""
    lines, search = [], _Search(plan, report)
    for card, room in _rooms(plan).items():
        usable = f"{card} ({room / GIB:.1f} GiB usable)"
        if (fitted := peak.estimate(replace(search.as_given, room=room)).peak) <= room:
            if peak.estimate(search.as_given).peak > room:
                lines.append(
                    f"  To fit {usable}, it recomputes activations, and takes {fitted / GIB:.1f} GiB"
                )
            continue
        start = f"  It does not fit {usable}"
        if found := search.cheapest(room):
            settings = " ".join(shlex.quote(f"{key}={value}") for key, value in found[0].items())
            lines.append(f"{start}. It would, at {found[1] / GIB:.1f} GiB, with: {settings}")
        else:
            lines.append(f"{start}, with any settings. Lower `max_seq_len`, or shard over more cards")
    return lines


def _rooms(plan: Plan) -> dict[str, float]:
    if (
        (fsdp := plan.recipe.fsdp_config)
        and fsdp.memory_gib
        and (plan.placement.is_sharded or fsdp.cpu_offload)
    ):
        return {"`fsdp_config.memory_gib`": fsdp.memory_gib * GIB}
    if card := card_size(plan):
        return {"this card": card * (1 - SPARE_SHARE)}
    sizes = _USUAL_CARDS[:1] if plan.placement.is_sharded else _USUAL_CARDS
    return {f"a card of {size} GB": size * 1e9 * (1 - SPARE_SHARE) for size in sizes}


class _Search:
    """Tries what only takes time first, then what rounds more, and last what changes what is learnt."""

    def __init__(self, plan: Plan, report: Report | None) -> None:
        self.as_given = step_shape(plan, plan.batching.microbatch, report, None)
        self._turns_on: Overrides = {"algorithms.liger": "{}"} if plan.liger is None else {}
        if self._turns_on:
            plan = replace(plan, liger={}, batching=replace(plan.batching, skips_padding=True))
        self._plan, self._given_report = plan, report
        self._shape = cache(lambda size: step_shape(self._plan, size, self._report, None))
        self._with_model = cache(self._build)

    @cached_property
    def _report(self) -> Report | None:
        return self._given_report or rewrite_report(self._plan)

    def cheapest(self, room: float) -> tuple[Overrides, int] | None:
        """Returns the overrides, and the peak with them."""
        for overrides, changes in self._ways_to_place():
            ways = list(self._ways_to_run(overrides, changes, room))
            # With the whole batch at once, no gradients wait for the next microbatch.
            frugal = [shape for _, shape in ways if shape.recompute is ways[-1][1].recompute]
            if not any(self._fitting(shape, room) for shape in (frugal[0], frugal[-1])):
                continue
            for more, shape in ways:
                if not (found := self._fitting(shape, room)):
                    continue
                if shape.placement.offloads_weights:
                    share = offloading.share_within(shape, self._plan, room)
                    found = peak.estimate(offloading.with_share(shape, share))
                    if found.host + found.host_weights > self._host_room():
                        continue
                return self._turns_on | overrides | more, found.peak
        return None

    def _fitting(self, shape: peak.StepShape, room: float) -> peak.Estimate | None:
        """Returns the estimate under the sharding plan that the run would choose, if that runs and fits."""
        placement, settings = shape.placement, shape.model.settings
        if (fsdp := placement.fsdp) and placement.is_sharded:
            if shape.model.packed or (settings.peft_config is not None and settings.in_bf16):
                if fsdp.version == 1 and not fsdp.may_change_version:
                    return None
                placement = replace(placement, fsdp=replace(fsdp, version=2))
            try:
                step = replace(shape, placement=placement, room=None)
                sharding = choose_sharding(step, bool(self._plan.recipe.objective))
            except RecipeError:
                return None
            shape = replace(shape, placement=replace(placement, sharding=sharding))
        found = peak.estimate(shape)
        return found if found.peak <= room else None

    def _host_room(self) -> float:
        """Returns each rank's part of the host's memory."""
        return (
            offload.host_room() / self._plan.ranks.local_count if card_size(self._plan) else _USUAL_HOST * 1e9
        )

    def _ways_to_place(self) -> Iterator[tuple[Overrides, Overrides]]:
        """Yields each way to train, and then the same with its frozen weights on the host."""
        placement = self._plan.placement
        fsdp = replace(placement.fsdp or Fsdp(), cpu_offload=True, sharding_strategy="NO_SHARD")
        on_host = replace(placement, fsdp=fsdp, sharding=None, offloaded_share=1)
        turns_on: Overrides = {"fsdp_config.cpu_offload": "true"}
        if placement.ranks.count > 1:
            turns_on["fsdp_config.sharding_strategy"] = "NO_SHARD"
        may_offload = not (placement.is_sharded or asks_for_fp8(self._plan.recipe))
        for overrides, changes in self._ways_to_train():
            if placement.offloads_weights:
                yield overrides, changes | {"placement": on_host}
                continue
            yield overrides, changes
            if may_offload and any(x.saved(1) for x in replace(self.as_given, **changes).frozen_layers):  # type: ignore[arg-type]
                yield overrides | turns_on, changes | {"placement": on_host}

    def _ways_to_run(
        self, overrides: Overrides, changes: Overrides, room: float
    ) -> Iterator[tuple[Overrides, peak.StepShape]]:
        """Yields each microbatch under each level of recomputation."""
        recipe, sizes = self._plan.recipe, [self._plan.batching.microbatch]
        while sizes[-1] > 1:
            sizes.append((sizes[-1] + 1) // 2)
        given = self._shape(sizes[0]).recompute
        can_recompute = self._report and "unpad" in self._report.fused and not given.is_automatic
        levels = LEVELS[LEVELS.index(given) :] if can_recompute else (given,)
        is_one_pass = recipe.optimizer.in_backward or "optimizer.in_backward" in overrides
        for level in levels[:1] if self._plan.placement.checkpoints_activations else levels:
            for size in sizes:
                more: Overrides = {} if level is given else {"algorithms.liger.recompute": level}
                if size != sizes[0] or (is_one_pass and size != recipe.device_train_microbatch_size):
                    more["device_train_microbatch_size"] = size
                shape = replace(self._shape(size), recompute=level, room=room, **changes)  # type: ignore[arg-type]
                if is_one_pass and self._plan.samples_replies:
                    if size != sizes[0]:  # A step's replies are then one microbatch.
                        continue
                elif is_one_pass and size != recipe.global_train_batch_size:
                    more["global_train_batch_size"], shape = size, replace(shape, accumulates=False)
                yield more, shape

    def _ways_to_train(self) -> Iterator[tuple[Overrides, Overrides]]:
        """Yields overrides, each with the fields of the step's shape that they change."""
        plan, recipe, optimizer = self._plan, self._plan.recipe, self._plan.recipe.optimizer
        is_adamw, has_adapters = "adamw" in optimizer.name, recipe.model.peft_config is not None
        may_pack = is_adamw and all(map(bounds_a_step, (optimizer, *(optimizer.param_groups or ()))))
        packed: Overrides = {"optimizer.state_bits": 8} if may_pack and not optimizer.state_bits else {}
        leaner = replace(optimizer, state_bits=8) if packed else optimizer
        may_narrow = not recipe.model.in_bf16 and recipe.precision != "amp_fp16"
        narrow: Overrides = {"model.master_weights_dtype": "bfloat16"} if may_narrow else {}
        for overrides in ({}, narrow) if narrow else ({},):
            changes = self._with_model(bool(overrides), False, False) if overrides else {}
            yield overrides, changes
            if packed:
                yield overrides | packed, changes | {"optimizer": leaner}
        if (
            is_adamw
            and plan.ranks.count == 1
            and recipe.precision != "amp_fp16"
            and not (optimizer.in_backward or plan.samples_replies)
        ):
            early: Overrides = {"optimizer.in_backward": "true"}
            if recipe.algorithms.gradient_clipping:
                early["algorithms.gradient_clipping"] = "false"
            changes = changes | {"optimizer": replace(leaner, in_backward=True)}
            yield narrow | packed | early, changes
        if not plan.objective.keeps_activations:  # Only an objective's own weights train.
            return
        lora: Overrides = {}
        try:
            if not has_adapters:
                lora = {f"model.peft_config.{key}": value for key, value in _ADAPTERS.items()}
                patterns = (key for key in ("disable_grad", "param_groups") if getattr(optimizer, key))
                lora |= {f"optimizer.{key}": "null" for key in patterns}
                if plan.objective.frozen_model is plan.model:
                    lora["objective.reference"] = "adapters_off"
                yield narrow | lora, self._with_model(may_narrow, True, False)
            if not (plan.model.packed or plan.model.adapters_change_base):
                four_bit = self._with_model(may_narrow, not has_adapters, True)
                yield narrow | lora | {"model.load_in_4bit": "true"}, four_bit
        except RecipeError:  # peft or bitsandbytes is missing, or does not take this model.
            return

    def _build(self, in_bf16: bool, adds_adapters: bool, in_4bit: bool) -> Overrides:
        spec = self._plan.model
        settings = copy.copy(spec.settings)  # `replace` would lose what planning found, such as images.
        settings.master_weights_dtype = "bfloat16" if in_bf16 else settings.master_weights_dtype
        settings.load_in_4bit |= in_4bit
        with torch.device("meta"):
            base = models.build_model(settings, copy.deepcopy(spec.config), torch.device("meta"))
            grow(base, spec.grown_to)
            if adds_adapters:
                new = sorted(settings.new_tokens)
                settings.peft_config = _ADAPTERS | (trainable_tokens(base, _ADAPTERS, new) if new else {})
            skeleton = add_adapters(base, settings)
        spec = replace(
            spec,
            settings=settings,
            skeleton=skeleton,
            disable_grad=() if adds_adapters else spec.disable_grad,
        )
        spec.packed = layers_to_pack(spec.base_skeleton, settings, spec.config)
        shape = step_shape(replace(self._plan, model=spec), 1, self._report, None)
        beside = shape.beside
        if beside is self._plan.model:  # A reference is built as the model is. New adapters make it needless.
            beside = None if adds_adapters else spec
        return {"model": shape.model, "trainee": shape.trainee, "beside": beside}
