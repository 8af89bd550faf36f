"""The ratios in the README and in docs/benchmarks.md follow from the stored results."""

import re
from pathlib import Path

import pytest

from benchmarks import steps
from benchmarks.contenders import CONTENDERS
from benchmarks.reporting import load_results

ROOT = Path(__file__).parents[2]
FILE = ROOT / "docs/results/h100.json"
TIMED = [row for path in (FILE, FILE.with_name("h200.json")) for row in load_results(path) if "ms" in row]
RATIOS = r"\| ([^|\d][^|]*) \| (\d\.\d\d)x \| (\d\.\d\d) \|"
ROWS = re.findall(rf"^\| (\S+) {RATIOS}", (ROOT / "docs/benchmarks.md").read_text(), re.MULTILINE)


def peers(rows, workload, by_hand):
    return [
        row
        for row in rows
        if row["workload"] == workload and (peer := CONTENDERS[row["contender"]]).family != "ours"
        if peer.by_hand == by_hand and not peer.fp8
    ]


def test_the_table_of_training_steps():
    for workload, label, speed, memory in ROWS:
        by_hand = "by hand" in label
        (ours,) = (row for row in TIMED if (row["workload"], row["contender"]) == (workload, "ours"))
        fastest = min(peers(TIMED, workload, by_hand), key=lambda row: row["ms"])
        leanest = min(row["peak_gib"] for row in peers(TIMED, workload, by_hand))
        expected = f"{fastest['ms'] / ours['ms']:.2f}", f"{ours['peak_gib'] / leanest:.2f}"
        assert (label, speed, memory) == (CONTENDERS[fastest["contender"]].label, *expected), workload
    compared = {row["workload"] for row in TIMED if row["contender"] == "compile"}
    assert compared <= {workload for workload, *_ in ROWS}


def test_the_readme_repeats_rows_of_it_and_a_simulated_one():
    repeated = re.findall(rf"\| (\S+) {RATIOS}$", (ROOT / "README.md").read_text(), re.MULTILINE)
    *on_one_card, (workload, label, speed, memory) = repeated
    assert on_one_card and set(on_one_card) <= set(ROWS)
    simulated = load_results(FILE.with_name("h200-simulated.json"))
    (ours,) = (row for row in simulated if (row["workload"], row["contender"]) == (workload, "ours"))
    (peer,) = peers(simulated, workload, by_hand=False)
    expected = f"{peer['ms'] / ours['ms']:.2f}", f"{ours['peak_gib'] / peer['peak_gib']:.2f}"
    assert (label, speed, memory) == (CONTENDERS[peer["contender"]].label, *expected)


def test_the_contenders_agree_on_loss_and_gradient_norm(tmp_path):
    pytest.importorskip("matplotlib")
    assert steps.main(["--merge", str(FILE), "--output", str(tmp_path)]) == 0


def test_a_workloads_command_times_each_of_its_published_contenders():
    planned = {
        (workload.name, contender.name) for workload, contender in steps._entries(steps._arguments([]))
    }
    assert {(row["workload"], row["contender"]) for row in TIMED} <= planned
