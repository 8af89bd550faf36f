"""The slowest rank's work over the mean. test_two_ranks.py reads it under the trainers."""

import json
from types import SimpleNamespace

import pytest
import torch

from liger_lightning.monitor.instrument import StepRecord
from liger_lightning.monitor.report import write_report
from liger_lightning.monitor.throughput import SPARED, Throughput
from tests.monitor.harness import Bigram, tiny_llama
from tests.monitor.report.test_report import cells, make_run


def logged(model, steps):
    """Each step lists each rank's real tokens and attending pairs."""
    monitor = Throughput(2, None, "hours", False)
    monitor.start(SimpleNamespace(model=model, device=torch.device("cpu"), steps_done=0, ranks_per_batch=1))
    found = []
    for number, ranks in enumerate(steps, 1):
        real, pairs = map(list, zip(*ranks, strict=True))
        table = dict.fromkeys(["real", "slots", "samples", "supervised", "labelled_batches", "waited"], real)
        table |= dict.fromkeys(SPARED, [0] * len(real))
        record = StepRecord(number, None, 1.0, 0.0, table | {"pairs": pairs, "window_pairs": pairs})
        found.append(monitor.read(record).get("throughput/imbalance"))
    return found, monitor.costs


def test_ranks_that_take_turns_at_being_slowest_are_still_uneven():
    steps = [[(10, 0), (10, 0)], [(30, 0), (10, 0)], [(10, 0), (50, 0)]]
    assert logged(Bigram(), steps)[0] == pytest.approx([1, 30 / 20, 80 / 50])


def test_attention_counts_where_the_model_is_known():
    """One rank has a row of 100 tokens, and the other ten rows of 10. A pair costs 2 x 6 x 4 x 8 FLOPs."""
    (found,), costs = logged(tiny_llama(), [[(100, 5050), (100, 550)]])
    assert found == pytest.approx((100 * costs.per_token + 384 * 5050) / (100 * costs.per_token + 384 * 2800))


def test_it_is_absent_with_one_rank_or_no_tokens():
    assert logged(Bigram(), [[(10, 0)]])[0] == logged(Bigram(), [[(0, 0), (0, 0)]])[0] == [None]


def test_the_report_shows_it_for_runs_that_logged_it(tmp_path):
    runs = [make_run(tmp_path / name, [3.0, 2.0]) for name in ("without", "with")]
    path = runs[1] / "metrics.jsonl"
    rows = [json.loads(line) | {"throughput/imbalance": 1.25} for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = write_report(runs, tmp_path / "report.html")
    assert cells(summary)["Slowest rank's work over the mean"] == ["-", "1.25"]
