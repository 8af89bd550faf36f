import json
import shutil
import subprocess
import sys

import pytest

from benchmarks import checkouts, steps_report

# It makes every gradient of the other checkout half as large again, and each of its steps slower.
CHANGE = """
import time
from .rewrite.apply import apply as _apply

def apply(model, **options):
    for weight in model.parameters():
        weight.register_hook(lambda gradient: 1.5 * gradient)
    model.register_forward_hook(lambda *_: time.sleep(0.1))
    return _apply(model, **options)
"""


def test_the_other_checkout_is_what_runs_beside_ours(tmp_path):
    pytest.importorskip("matplotlib")
    package = shutil.copytree(checkouts.ROOT / "liger_lightning", tmp_path / "old/liger_lightning")
    with (package / "__init__.py").open("a") as file:
        file.write(CHANGE)
    command = [sys.executable, "-m", "benchmarks.steps", "--tiny", "--workloads", "sft", "--rounds", "2"]
    command += ["--against", package.parent, "--output", tmp_path]
    run = subprocess.run(command, cwd=checkouts.ROOT, capture_output=True, text=True)
    assert run.returncode == 1 and "FAULT: sft, ours@old: first grad_norm" in run.stdout, run
    ours, old = json.loads((tmp_path / "steps.json").read_text())["results"]
    assert old["grad_norm"] == pytest.approx(1.5 * ours["grad_norm"], rel=1e-3)
    assert len(old["rounds_ms"]) == 2 and min(old["rounds_ms"]) > 100 and "compile_s" in old
    assert run.stdout.count(f"{ours['ms'] / old['ms']:.3f} (") == 2  # As it comes, and in the table.


def test_ratios_are_ours_over_the_other_checkouts():
    shared = {"workload": "sft", "run": "one"}
    ours = {"contender": "ours", "ms": 90, "rounds_ms": [80, 100], "peak_gib": 21, "beside": ["ours@v1"]}
    old = {"contender": "ours@v1", "ms": 100, "rounds_ms": [100, 100], "peak_gib": 20, "beside": ["ours"]}
    rows = steps_report.checkout_ratios([shared | ours, shared | old])
    assert rows == [["sft", "ours over v1", "0.900 (0.800 to 1.000)", "1.050"]]
    (row,) = steps_report.checkout_ratios([shared | ours | {"beside": []}, shared | old])
    assert row[2] == "0.900 (not interleaved)"


def test_a_revision_is_read_from_git(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("needs git")
    source = tmp_path / "repository/liger_lightning/__init__.py"
    source.parent.mkdir(parents=True)
    source.write_text("committed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run(git + arguments, cwd=source.parents[1], check=True, capture_output=True)
    source.write_text("changed since")
    monkeypatch.setattr(checkouts, "ROOT", source.parents[1])
    label, folder = checkouts.locate("HEAD", tmp_path)
    assert label == "HEAD" and (folder / "liger_lightning/__init__.py").read_text() == "committed"


@pytest.mark.parametrize(
    ("source", "words"), [("no-such", "neither a folder nor"), (".", "root of a checkout")]
)
def test_what_is_no_checkout_is_refused(tmp_path, monkeypatch, source, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=words):
        checkouts.locate(source, tmp_path)
