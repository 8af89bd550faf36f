"""The schedule of the step benchmark, on jobs that only write down when they run."""

import os
import time
from functools import partial

import pytest

from benchmarks import processes, side_by_side, steps
from benchmarks.contenders import CONTENDERS
from benchmarks.processes import Workers
from benchmarks.side_by_side import Entrant
from benchmarks.workloads import WORKLOADS

H100_GIB = 79.2


def job(name, log, rounds, fault=None):
    def note(event):
        with log.open("a") as file:
            file.write(f"{name} {event}\n")

    time.sleep(0.2 if name == "late" else 0)
    note("loaded")
    yield {}
    note("warm")
    yield {}
    for number in range(rounds):
        if fault == "crash":
            os._exit(1)
        if fault == "hang":
            time.sleep(60)
        if fault == "memory" and log.read_text().count(f"{name} warm") == 1:
            raise RuntimeError("CUDA out of memory.")
        note("starts")
        time.sleep(0.02)
        note("ends")
        yield {"rounds": number + 1}


@pytest.fixture(autouse=True)
def without_a_card(monkeypatch):
    """Workers that never ask for the GPU can be forked, and so start at once."""
    monkeypatch.setattr(processes, "describe", lambda: {"gib": None})


def run(tmp_path, *specs):
    log = tmp_path / "log"
    entrants = [Entrant(load, name, partial(job, name, log, 3, fault), 3) for load, name, fault in specs]
    with Workers([], timeout=5) as workers:
        results = {entrant.name: result for entrant, result in side_by_side.run(workers, entrants)}
    return results, log.read_text().splitlines()


def test_turns_alternate_and_nothing_else_runs_during_one(tmp_path):
    results, events = run(tmp_path, ("one", "a", None), ("one", "b", None), ("two", "late", None))
    assert set(events[:5]) == {"a loaded", "b loaded", "a warm", "b warm", "late loaded"}
    assert events[5:17] == [f"{name} {event}" for name in "abbaab" for event in ("starts", "ends")]
    assert events[17] == "late warm"
    assert results["a"] == {"rounds": 3, "beside": ["b"]} and results["late"] == {"rounds": 3, "beside": []}


def test_a_failure_loses_no_other_result_and_one_for_memory_is_tried_alone(tmp_path):
    faults = {"a": "crash", "b": None, "c": "memory", "d": "hang"}
    results, _ = run(tmp_path, *(("one", *item) for item in faults.items()), ("two", "e", None))
    assert results["a"]["error"] == "crashed" and results["d"]["error"] == "no result in 5 s"
    assert results["b"]["rounds"] == results["e"]["rounds"] == 3
    assert results["c"] == {"rounds": 3, "beside": []}


@pytest.mark.parametrize(
    ("workload", "card_gib", "sizes"),
    [
        *((name, H100_GIB, [2]) for name in ("sft", "dense", "dropout", "chat", "oss", "mpt", "hybrid")),
        ("oss", 40, [1, 1]),
        ("8b", 1000, [1, 1]),  # What it keeps depends on the free memory.
    ],
)
def test_two_checkouts_share_a_card_that_holds_both(workload, card_gib, sizes):
    pair = CONTENDERS["ours"], CONTENDERS["ours"].in_checkout("old")
    peaks = [steps.expected_peak_gib(WORKLOADS[workload], contender) for contender in pair]
    entrants = [Entrant(workload, x.name, dict, 1, peak) for x, peak in zip(pair, peaks, strict=True)]
    assert list(map(len, side_by_side.groups_of(entrants, card_gib))) == sizes
