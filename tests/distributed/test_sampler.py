"""BalancedBatchSampler in one process. The cases for two ranks are in balanced.py."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import balance
from liger_lightning.distributed import BalancedBatchSampler
from tests.test_docs import PAGES, QUIET, ROOT

LENGTHS = np.random.RandomState(0).randint(1, 500, 40).tolist()


def epoch_of(lengths, size, ranks, epoch=0, **settings):
    """Returns each step's batches."""
    samplers = [
        BalancedBatchSampler(lengths, size, rank=n, world_size=ranks, **settings) for n in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    steps = list(zip(*samplers, strict=True))
    assert {len(sampler) for sampler in samplers} == {len(steps)}
    assert samplers[0].batch_sizes() == {(min(map(len, step)), max(map(len, step))) for step in steps}
    return steps


def test_every_row_comes_once_and_no_batch_is_empty_or_too_large():
    draw = np.random.RandomState(0)
    for _ in range(200):
        ranks, size = draw.randint(1, 9), draw.randint(1, 6)
        count = ranks * draw.randint(1, 8) + (draw.randint(ranks) if size > 1 else 0)
        steps = epoch_of(draw.randint(0, 999, count), size, ranks, draw.randint(9), seed=draw.randint(9))
        batches = [batch for step in steps for batch in step]
        assert sorted(row for batch in batches for row in batch) == list(range(count))
        assert all(1 <= len(batch) <= size for batch in batches)
        assert len(steps) == -(-count // (ranks * size))


def test_a_step_has_the_same_rows_on_any_number_of_ranks():
    one, four = (
        [sorted(np.concatenate(step)) for step in epoch_of(LENGTHS, size, ranks, 3)]
        for size, ranks in ((12, 1), (3, 4))
    )
    assert one == four and len(one[-1]) == 4


def test_the_order_follows_the_seed_and_the_epoch_alone():
    first = epoch_of(LENGTHS, 4, 2)
    assert first == epoch_of(torch.tensor(LENGTHS), 4, 2) == epoch_of(np.uint16(LENGTHS), np.int64(4), 2)
    others = [epoch_of(LENGTHS, 4, 2, 1), *(epoch_of(LENGTHS, 4, 2, seed=seed) for seed in (1, 2**32))]
    assert len({str(steps) for steps in [first, *others]}) == 4
    in_order = epoch_of(LENGTHS, 4, 2, 5, shuffle=False)
    assert [sorted(np.concatenate(step)) for step in in_order] == np.arange(40).reshape(5, 8).tolist()
    sampler = BalancedBatchSampler(LENGTHS, 4)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": []}, "it is empty"),
        ({"lengths": [[1, 2], [3]]}, "it holds sequences"),
        ({"lengths": [[1, 2], [3, 4]]}, r"shape \(2, 2\)"),
        ({"lengths": [{"input_ids": [1]}]}, "dtype object"),
        ({"lengths": [1.5, 2.0]}, "dtype float64"),
        ({"lengths": iter([1, 2])}, "list_iterator"),
        ({"lengths": [3, -1]}, r"lengths\[1\] is -1"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": True}, "batch_size must be"),
        ({"seed": None}, "seed must be"),
        ({"shuffle": "no"}, "shuffle must be"),
        ({"rank": 0}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be less"),
        ({"rank": 0, "world_size": 41}, "Use fewer ranks"),
        ({"rank": 0, "world_size": 3, "batch_size": 1}, "leave out 1 of the rows"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        BalancedBatchSampler(**{"lengths": LENGTHS, "batch_size": 2} | changes)


def test_a_launched_rank_without_a_group_is_not_taken_for_the_only_one(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    sampler = BalancedBatchSampler(LENGTHS, 4)
    with pytest.raises(RuntimeError, match="finds no process group"):
        len(sampler)


def test_accelerate_refuses_to_shard_it_again():
    loaders = pytest.importorskip("accelerate.data_loader")
    loader = DataLoader(range(40), batch_sampler=BalancedBatchSampler(LENGTHS, 4, rank=0, world_size=2))
    with pytest.raises((TypeError, ValueError), match=r"sharded again|has no batch size"):
        loaders.prepare_data_loader(loader, num_processes=2, process_index=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_a_loader_with_workers_on_the_right_epoch_or_stops(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")

    class Reader(pl.LightningModule):
        def __init__(self, sets_epoch):
            super().__init__()
            self.weight, self.sets_epoch, self.seen = torch.nn.Parameter(torch.ones(())), sets_epoch, []

        def train_dataloader(self):
            sampler = BalancedBatchSampler(LENGTHS, 4)
            if self.sets_epoch:
                sampler.set_epoch(self.trainer.current_epoch)
            return DataLoader(range(40), batch_sampler=sampler, num_workers=1)

        def training_step(self, rows, index):
            self.seen.append((rows.tolist(),))
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(module, epochs, checkpoint=None):
        trainer = pl.Trainer(**QUIET | {"max_epochs": epochs}, enable_progress_bar=False)
        trainer.fit(module, ckpt_path=checkpoint)
        return trainer

    fit(first := Reader(False), 2).save_checkpoint(tmp_path / "saved.ckpt")
    fit(resumed := Reader(True), 3, tmp_path / "saved.ckpt")
    assert first.seen + resumed.seen == [step for n in range(3) for step in epoch_of(LENGTHS, 4, 1, n)]
    with pytest.raises(RuntimeError, match="Call `set_epoch` earlier"):
        fit(Reader(False), 3, tmp_path / "saved.ckpt")


def test_the_published_figures_are_the_commands(capsys):
    balance.main(["--rows", "4", "--steps", "400"])
    measured = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    published = next(
        line for line in PAGES[ROOT / "docs/sharding.md"].splitlines() if line.startswith("| 4 |")
    )
    assert list(map(float, measured)) == pytest.approx(
        list(map(float, published.strip("| ").split(" | "))), abs=0.015
    )
    assert float(measured[-1]) <= 1.05
