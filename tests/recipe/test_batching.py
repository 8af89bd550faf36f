"""What each rank of a recipe reads. tests/distributed/recipes.py trains on it."""

import dataclasses

import numpy as np
import pytest
import torch

from liger_lightning.monitor.flops import FlopCosts
from liger_lightning.recipe.ranks import Ranks
from liger_lightning.rewrite.core.stats import Stats
from tests.recipe.objectives import plain_loop
from tests.recipe.support import SHORT, SMOKE, column, data

STEPS = 200


def on_ranks(batching, count):
    cpu = torch.device("cpu")
    return [dataclasses.replace(batching, ranks=Ranks(rank, count, count, cpu)) for rank in range(count)]


@pytest.fixture
def ragged(work):
    draw = np.random.RandomState(0)
    lengths = draw.lognormal(np.log(40), 0.6, 650).clip(4, 128).astype(int)
    path = work.write("rows.jsonl", [{"input_ids": draw.randint(3, 99, n).tolist()} for n in lengths])
    held_out = f"eval_loader.dataset.hf_name={path}"
    return [data(path), held_out, "max_seq_len=128", "global_train_batch_size=32", "seed=3"]


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_step_keeps_its_rows_on_any_number_of_ranks(work, ragged, count):
    """The order is the one that stored runs were started with. The last step has 10 rows."""
    ranks = on_ranks(work.plan(*ragged, "device_train_microbatch_size=3").batching, count)
    for epoch in (1, 0):
        np.random.RandomState([3, epoch]).shuffle(order := np.arange(650))
        for index in range(21):
            shares = [rank.own_step_rows(21 * epoch + index + 1) for rank in ranks]
            assert sorted(np.concatenate(shares)) == sorted(order[32 * index :][:32])
            assert max(map(len, shares)) <= 3 * ranks[0].microbatches


def test_eight_ranks_are_even_in_training_and_in_evaluation(work, ragged):
    ranks = on_ranks(work.plan(*ragged, "device_train_microbatch_size=4").batching, 8)
    trained = [[rank.own_step_rows(step) for rank in ranks] for step in range(1, 21)]
    evaluated = [[rank.own_eval_rows(rows) for rank in ranks] for rows in ranks[0].eval_rows()]
    assert sorted(row for step in evaluated for rows in step for row in rows) == list(range(650))
    for feed, steps in ((ranks[0].train, trained), (ranks[0].eval, evaluated[:20])):
        tokens = np.array([[feed.row_lengths[rows].sum() for rows in step] for step in steps])
        assert tokens.max(1).sum() / tokens.mean(1).sum() < 1.05


@pytest.mark.parametrize("setting", ["algorithms.liger=false", "algorithms.liger.keep_logits=true"])
def test_like_lengths_go_together_where_padding_is_computed(work, ragged, setting):
    batching = work.plan(*ragged, "device_train_microbatch_size=4", setting).batching
    lengths = batching.train.row_lengths[batching.own_step_rows(1)].tolist()
    assert lengths == sorted(lengths)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_the_search_for_the_largest_microbatch_comes_close_to_every_steps(work, ragged, size):
    ranks = on_ranks(work.plan(*ragged, f"device_train_microbatch_size={size}").batching, 2)
    shares = [rank.train.row_lengths[rank.own_step_rows(n + 1)] for rank in ranks for n in range(STEPS)]
    largest = max(own[start : start + size].sum() for own in shares for start in range(0, len(own), size))
    steps = ranks[0].largest_first(range(1, STEPS + 1), size)
    assert 0.97 * largest <= max(map(sum, ranks[0].microbatch_lengths(steps, size))) <= largest


def test_a_packed_rows_work_is_that_of_its_examples(work, ragged):
    feed = work.plan(*ragged, "train_loader.dataset.packing_ratio=auto").train
    expected = [sum(len(ids) ** 2 for ids, _ in feed.examples(row)) for row in range(len(feed))]
    assert len(feed) < 300 and feed.row_sums(np.square).tolist() == expected


def test_a_pairs_work_is_that_of_both_answers(work):
    feed = work.plan(data(work.write("pairs.jsonl", plain_loop.rows_for("dpo"))), "objective.name=dpo").train
    both = [[len(feed.sequence(row, second)[0]) for second in (False, True)] for row in range(len(feed))]
    assert feed.row_sums(np.square).tolist() == np.square(both).sum(1).tolist()


def test_work_counts_the_pairs_within_a_window():
    """Of 6 tokens, 21 pairs attend, and 1 + 2 + 3 + 4 + 4 + 4 within a window of 4. Of 2 tokens, 3 do."""
    costs = FlopCosts(per_token=10, per_pair=20, per_window_pair=30, window=4)
    assert costs.in_tokens(np.array([6, 2])).tolist() == [6 + 2 * 21 + 3 * 18, 2 + 2 * 3 + 3 * 3]


@pytest.fixture
def alike(work):
    """Each step has the same 16 rows: four openings of 40 tokens, each before four endings of 10."""
    rows = [[3 + n % 4] * 40 + [10 + n] * 10 for n in range(16)]
    path = work.write("alike.jsonl", [{"input_ids": row} for row in rows])
    return [data(path), "max_seq_len=64", "global_train_batch_size=16", "device_train_microbatch_size=4"]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_rows_that_open_alike_meet_in_a_microbatch(work, alike, count):
    ranks = on_ranks(work.plan(*alike).batching, count)
    for step in (1, 2):
        parts = np.concatenate([rank.own_step_rows(step) for rank in ranks]).reshape(4, 4)
        assert sorted(map(sorted, parts.tolist())) == [[n, n + 4, n + 8, n + 12] for n in range(4)]


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        (
            [],
            "60.0% of the tokens repeat another sequence's opening in their microbatch, and are",
        ),
        (["device_train_microbatch_size=1"], "Prefixes: 0.0%"),
        (["model.peft_config={r: 2, lora_dropout: 0.1}"], "but dropout may keep them from being shared"),
    ],
)
def test_check_says_how_much_repeats(work, alike, settings, ending):
    assert work.command("check", SMOKE, *SHORT, *alike, *settings) == 0, work.err
    assert ending in work.out


def test_sharing_changes_no_step(work, trainer, alike):
    runs = [work.train(*alike, f"trainer={trainer}", f"algorithms.liger={x}") for x in ("false", "{}")]
    assert "60% of the batch's tokens repeated" in work.out
    for name in ("loss", "grad_norm"):
        assert column(runs[1], name) == pytest.approx(column(runs[0], name), rel=1e-4)


def test_both_answers_and_the_reference_share_the_prompt(work, monkeypatch):
    found, share = [], Stats.share
    monkeypatch.setattr(Stats, "share", lambda *x: found.append((x[1].repeats, x[0].counting)) or share(*x))
    pairs = [{"prompt": f"{n} and then " * 8, "chosen": " yes", "rejected": " never"} for n in range(2)]
    settings = ["objective.name=dpo", "algorithms.liger.verify=false", "max_duration=1ba", "max_seq_len=128"]
    settings += ["global_train_batch_size=2", "device_train_microbatch_size=2"]
    run = work.train(data(work.write("pairs.jsonl", pairs)), *settings)
    assert column(run, "loss") == pytest.approx([np.log(2)])
    assert found[0][0] >= 2 * 24 and found[:2] == [(found[0][0], False), (found[0][0], True)]
