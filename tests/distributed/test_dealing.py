"""Seeded properties of the deal, and cases worked out on paper."""

import itertools

import numpy as np
import pytest

from liger_lightning.distributed.dealing import deal, sequence_work


def parts(shares, size):
    return [rows[start : start + size] for rows in shares for start in range(0, len(rows), size)]


def random_steps(seed, count=150):
    draw = np.random.RandomState(seed)
    for _ in range(count):
        rows, scale = draw.randint(1, 70), draw.choice([3, 400, 30000])
        tokens = 1 + (scale * draw.lognormal(0, draw.choice([0, 0.6, 1.5]), rows)).astype(np.int64)
        yield tokens, draw.randint(1, 10), draw.randint(1, 9)


@pytest.mark.parametrize("padded", [False, True])
def test_every_row_comes_once_in_the_same_shapes_and_no_more_memory(padded):
    for tokens, ranks, size in random_steps(0):
        shares = deal(sequence_work(tokens), tokens, ranks, size, padded)
        in_turn = [np.arange(len(tokens))[rank::ranks] for rank in range(ranks)]
        assert sorted(np.concatenate(shares)) == list(range(len(tokens)))
        assert list(map(len, shares)) == list(map(len, in_turn))
        ours, before = (
            max(
                len(rows) * tokens[rows].max() if padded else tokens[rows].sum() for rows in parts(each, size)
            )
            for each in (shares, in_turn)
        )
        assert ours <= before


def test_two_ranks_come_close_to_the_best_of_all_deals():
    draw, ratios = np.random.RandomState(1), []
    for _ in range(100):
        tokens = draw.randint(1, 1000, 8)
        halves = map(sum, itertools.combinations(tokens.tolist(), 4))
        best = min(max(half, tokens.sum() - half) for half in halves)
        ratios.append(max(tokens[rows].sum() for rows in deal(tokens, tokens, 2, 4)) / best)
    assert max(ratios) < 1.05 and np.mean(ratios) < 1.005


@pytest.mark.parametrize(("size", "allowed"), [(1, 1.2), (4, 1.05)])
def test_ranks_that_meet_in_every_microbatch_wait_little(size, allowed):
    """As under FSDP. In turn, these wait for 1.9 and 1.4 times the mean."""
    steps = np.random.RandomState(2).lognormal(np.log(358), 0.6, (50, 64)).clip(4, 1024).astype(np.int64)
    loads = np.array([[tokens[rows] for rows in deal(tokens, tokens, 8, size)] for tokens in steps])
    loads = loads.reshape(50, 8, -1, size).sum(-1)
    assert loads.max(1).sum() / loads.mean(1).sum() < allowed


def test_a_long_row_counts_for_more_than_its_tokens():
    """By tokens alone, 64k would go with 24k, 8k and 8k, which is exactly half."""
    tokens = 1024 * np.array([64, 32, 32, 24, 24, 16, 8, 8])
    work = sequence_work(tokens)
    assert (work // 1024).tolist() == [192, 64, 64, 42, 42, 24, 10, 10]
    assert sorted((tokens[deal(work, tokens, 2, 4)[0]] // 1024).tolist()) == [8, 8, 16, 64]


def test_padded_microbatches_hold_like_lengths():
    tokens = np.array([90, 10, 100, 20, 50])
    (rows,) = deal(tokens, tokens, 1, 2, padded=True)
    assert tokens[rows].tolist() == [10, 20, 50, 90, 100]


def test_unpadded_microbatches_hold_like_totals():
    tokens = np.array([90, 100, 10, 20])
    assert [tokens[rows].sum() for rows in parts(deal(tokens, tokens, 1, 2), 2)] == [110, 110]


def test_one_microbatch_on_one_rank_keeps_its_order():
    tokens = np.array([5, 9, 2])
    assert deal(tokens, tokens, 1, 4)[0].tolist() == [0, 1, 2]
