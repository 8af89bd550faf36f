"""Implements `liger-lightning check`, which prints a run's plan with no weights loaded."""

from dataclasses import replace
from pathlib import Path

from . import memory
from .config.advice import advising_for_recipes, for_recipe
from .config.parse import Notices
from .config.redaction import scrub
from .config.schema import Recipe
from .data import describe
from .memory import offloading
from .memory.advice import advise
from .objectives.grpo.batching import GroupBatching
from .plan import Plan, check_setting, make_plan
from .prefixes import describe_prefixes
from .ranks import Ranks


@advising_for_recipes()
def check(recipe: Recipe, path: Path, notices: Notices, show: int = 0) -> str:
    ranks = replace(Ranks.from_environment(), per_row=recipe.seq_parallel_world_size)
    check_setting(recipe, ranks, notices)
    plan = memory.fitted(make_plan(recipe, path.resolve().parent, ranks, notices))
    plan.objective.import_code(plan.batching)
    report, lines = memory.rewrite_report(plan), summary(plan, notices)
    if not plan.samples_replies:  # Otherwise the batches are not known ahead.
        lines.append(_padding(plan))
    lines.append(describe_prefixes(plan.batching, plan.schedule.steps))
    lines += [memory.describe(plan, report), *advise(plan, report)]
    lines.append(f"Rewrites:\n{for_recipe(str(report))}" if report else "Rewrites: none")
    feed, tokenizer = plan.train, plan.tokenizer
    lines.append(
        describe.shown_rows(feed, tokenizer, show) if show else describe.first_example(feed, tokenizer)
    )
    return scrub("\n".join(lines))


def summary(plan: Plan, notices: Notices) -> list[str]:
    recipe, parameters = plan.recipe, list(plan.meta_trainee.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    weights = recipe.model.pretrained_model_name_or_path if recipe.model.pretrained else "random weights"
    lines = [f"Notice: {line}" for line in notices.lines()]
    lines.append(
        f"Model: {plan.config.model_type} ({recipe.load_path or weights}), "
        f"{sum(parameter.numel() for parameter in parameters):,} parameters, {trained:,} trained"
    )
    if recipe.objective:
        given = [f"{key} {value}" for key, value in recipe.objective.items()]
        lines.append(f"Objective: {', '.join(given).removeprefix('name ')}")
    lines += describe.data_lines(plan.train, plan.eval)
    rows, unit = "rows", ""
    if isinstance(plan.batching, GroupBatching):
        rows, unit = f"prompts with {plan.batching.generations} replies each", " replies"
    lines.append(
        f"Steps: {plan.schedule.steps:,} ({plan.schedule.steps_per_epoch:,} an epoch) of "
        f"{recipe.global_train_batch_size} {rows}, in microbatches of {plan.batching.microbatch}{unit}, "
        f"on {plan.ranks.count} {'ranks' if plan.ranks.count > 1 else 'rank'} under {recipe.trainer}"
    )
    if plan.ranks.per_row > 1:
        lines.append(f"  {plan.ranks.per_row} ranks share the tokens of each microbatch")
    if (fsdp := recipe.fsdp_config) and (sharding := plan.placement.sharding):
        engine = f"FSDP{fsdp.version}" if plan.placement.is_sharded else "DDP"
        lines += [f"Sharding, with {engine}: {sharding.summary}", f"  Why: {sharding.reason}"]
    if plan.placement.offloads_weights:
        lines.append(offloading.describe(plan))
    left = len(plan.train) % recipe.global_train_batch_size if recipe.train_loader.drop_last else 0
    if left:
        lines.append(f"  `drop_last` leaves out {left} rows of each epoch")
    if warnings := describe.warnings(plan.train, plan.eval, left):
        lines += ["", *warnings, ""]
    return lines


def _padding(plan: Plan) -> str:
    batches = list(
        plan.batching.microbatch_lengths(range(1, plan.schedule.steps + 1), plan.batching.microbatch)
    )
    slots = sum(len(rows) * rows.max() for rows in batches)
    return f"Padding: {1 - sum(rows.sum() for rows in batches) / slots:.1%} of the microbatches' slots"
