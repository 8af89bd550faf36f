"""The ratios in the README and in docs/benchmarks.md follow from the stored results."""

import re
from pathlib import Path

import pytest

from benchmarks import steps
from benchmarks.contenders import CONTENDERS
from benchmarks.reporting import load_results

ROOT = Path(__file__).parents[2]
FILES = {card: ROOT / f"docs/results/{card.lower()}.json" for card in ("H100", "H200")}
RESULTS = {card: [row for row in load_results(path) if "ms" in row] for card, path in FILES.items()}
TIMED = RESULTS["H200"]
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
        leanest = min(row["peak_gib"] for row in peers(RESULTS["H100"] + RESULTS["H200"], workload, by_hand))
        expected = f"{fastest['ms'] / ours['ms']:.2f}", f"{ours['peak_gib'] / leanest:.2f}"
        assert (label, speed, memory) == (CONTENDERS[fastest["contender"]].label, *expected), workload
    compared = {row["workload"] for rows in RESULTS.values() for row in rows if row["contender"] == "compile"}
    assert compared <= {workload for workload, *_ in ROWS}


def test_the_readme_repeats_rows_of_it():
    repeated = re.findall(rf"\| (\S+) {RATIOS}$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert repeated
    assert set(repeated) <= set(ROWS)


@pytest.mark.parametrize("card", FILES)
def test_the_contenders_agree_on_loss_and_gradient_norm(card, tmp_path):
    pytest.importorskip("matplotlib")
    assert steps.main(["--merge", str(FILES[card]), "--output", str(tmp_path)]) == 0
