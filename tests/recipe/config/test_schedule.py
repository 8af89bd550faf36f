"""Durations in tokens, and the warm-up-stable-decay schedule."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.recipe.support import column, read_jsonl

WSD = "scheduler={name: warmup_stable_decay, t_warmup: 3ba, t_decay: 0.25dur, alpha_f: 0.1}"


def rates(schedule):
    return [schedule.learning_rate(step) for step in range(1, schedule.steps + 1)]


def tokens_by_step(plan, steps):
    """The running count of the collated batches' real tokens, from 0."""
    batches = (plan.train.collate(plan.batching.step_rows(step + 1)) for step in range(steps))
    return [0, *itertools.accumulate(int(batch["attention_mask"].sum()) for batch in batches)]


@pytest.mark.parametrize(
    "setting", ["seed=1", "train_loader.drop_last=true", "train_loader.dataset.packing_ratio=auto"]
)
def test_the_clock_counts_the_tokens_of_the_batches(work, setting):
    plan = work.plan(setting, "global_train_batch_size=11")
    seen, clock, draw = tokens_by_step(plan, 30), plan.schedule.tokens, random.Random(0)
    for count in [*seen, *(draw.randrange(seen[-1]) for _ in range(100))]:
        assert clock.step_reaching(count) == sum(before < count for before in seen)
    assert [clock.after(step) for step in range(31)] == seen


def test_a_run_in_tokens_evaluates_saves_and_ends_on_reaching_them_and_resumes_exactly(work, trainer):
    seen = tokens_by_step(work.plan(), 6)
    every, half, end = seen[2] + 1, seen[3], seen[5] + 1
    settings = [f"trainer={trainer}", "eval_loader.dataset.hf_name=data/validation.jsonl", "autoresume=true"]
    settings += [f"{key}={every}tok" for key in ("eval_interval", "save_interval", "scheduler.t_warmup")]
    settings += [f"scheduler.t_max={end}tok", "callbacks.hf_checkpointer=false", "eval_subset_num_batches=1"]
    run = work.train(*settings, f"max_duration={end}tok")
    assert column(run, "tokens/real") == seen[1:]
    due = {sum(before < count for before in seen) for count in range(every, end, every)} | {6}
    assert {row["step"] for row in read_jsonl(run / "metrics.jsonl") if "eval_loss" in row} == due
    assert {path.name for path in (run / "checkpoints").iterdir()} == {f"ba{step}.pt" for step in due}
    assert len(column(work.train(*settings, f"max_duration={half}tok", run="parts"), "loss")) == 3
    parts = work.train(*settings, f"max_duration={end}tok", run="parts")
    for name in ("loss", "learning_rate"):
        assert column(parts, name) == column(run, name)


@pytest.mark.parametrize("warmup", ["700tok", "0.2dur"])
def test_rates_in_tokens_equal_composers(work, warmup):
    composer = pytest.importorskip("composer")
    plan = work.plan(f"scheduler.t_warmup={warmup}", "optimizer.lr=1", "max_duration=5e3tok")
    theirs = composer.optim.CosineAnnealingWithWarmupScheduler(warmup, alpha_f=0.1)
    duration = composer.Time.from_timestring("5000tok")
    expected = [
        theirs(SimpleNamespace(max_duration=duration, timestamp=composer.Timestamp(token=seen)))
        for seen in tokens_by_step(plan, plan.schedule.steps - 1)
    ]
    assert len(expected) > 5 and rates(plan.schedule) == pytest.approx(expected, abs=1e-12)


def test_units_can_be_mixed(work):
    seen = tokens_by_step(work.plan(), 8)
    settings = [WSD, "optimizer.lr=1", "scheduler.alpha_f=0", "scheduler.t_warmup=2ba"]
    schedule = work.plan(*settings, "max_duration=8ba", f"scheduler.t_decay={seen[8] - seen[5]}tok").schedule
    late = [(seen[8] - seen[done]) / (seen[8] - seen[5]) for done in (6, 7)]
    assert rates(schedule) == pytest.approx([0, 0.5, 1, 1, 1, 1, *late])
    schedule = work.plan(*settings, f"max_duration={seen[8]}tok", "scheduler.t_decay=4ba").schedule
    assert rates(schedule) == pytest.approx([0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25])
    patience = schedule.span(f"{seen[5] - seen[3]}tok", "callbacks.early_stopper.patience")
    assert [patience.is_exceeded(3, step) for step in (4, 5, 6)] == [False, False, True]


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
def test_warmup_stable_decay_equals_transformers(work, shape):
    schedule = work.plan(WSD, f"scheduler.decay_type={shape}", "optimizer.lr=1", "max_duration=24ba").schedule
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = transformers.get_wsd_schedule(optimizer, 3, 6, 24, decay_type=shape, min_lr_ratio=0.1)
    # Its warm-up starts at the final rate, and Composer's at 0.
    expected = [0, 1 / 3, 2 / 3, *map(theirs.lr_lambdas[0], range(3, 24))]
    assert rates(schedule) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["max_duration=1.5tok"], "5e6tok"),
        (["max_duration=0tok"], "5e6tok"),
        (["scheduler.t_decay=1ba"], "takes no `scheduler.t_decay`"),
        ([WSD, "max_duration=8ba", "scheduler.t_decay=6ba"], "together outlast"),
        (["max_duration=1e15tok"], "epochs of this data"),
        (["max_duration=1e12tok", "train_loader.drop_last=true", "global_train_batch_size=11"], "too long"),
    ],
)
def test_mistakes_are_refused(work, settings, named):
    assert named in work.refusal(*settings, command="check")
