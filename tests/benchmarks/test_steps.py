import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
ROOT = Path(__file__).parents[2]


def test_a_run_agrees_with_transformers_and_a_wrong_result_is_a_fault(tmp_path):
    command = [sys.executable, "-m", "benchmarks.steps", "--tiny", "--workloads", "sft", "--output", tmp_path]
    contenders = ["transformers", "transformers-unpadded", "ours"]
    settings = {
        "cwd": ROOT,
        "capture_output": True,
        "text": True,
        "env": os.environ | {"OMP_NUM_THREADS": "1"},
    }
    run = subprocess.run([*command, "--no-rehearsal", "--contenders", *contenders], **settings)
    assert run.returncode == 0, run.stdout + run.stderr
    stored = json.loads((tmp_path / "steps.json").read_text())
    results = {result["contender"]: result for result in stored["results"]}
    assert set(results) == set(contenders)
    assert (
        f"{results['transformers']['ms'] / results['ours']['ms']:.2f}x" in (tmp_path / "steps.md").read_text()
    )
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")

    from benchmarks import steps

    wrong = results["ours"] | {"grad_norm": results["ours"]["grad_norm"] * 1.05}
    (tmp_path / "wrong.json").write_text(json.dumps(stored | {"results": [wrong]}))
    files = [str(tmp_path / name) for name in ("steps.json", "wrong.json")]
    assert steps.main(["--merge", *files, "--output", str(tmp_path)]) == 1
    assert "FAULT: sft, ours: first grad_norm" in (tmp_path / "steps.md").read_text()
