import json

import pytest

from benchmarks import recipe_runs, rows, trainers
from benchmarks.workloads import WORKLOADS
from tests.models import BEFORE_5


@pytest.mark.parametrize("name", ["sft", "images"])
def test_a_recipe_trains_on_as_many_tokens_as_the_bare_loop(name, tmp_path, monkeypatch):
    workload = WORKLOADS[name].tiny()
    if workload.image:
        pytest.importorskip("torchvision")
        if BEFORE_5:
            pytest.skip("it has no Qwen3-VL")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))  # The run sets it, and this puts it back.
    rows.write_rows(workload, 0, tmp_path)
    recipe_runs.run_recipe(trainers.recipe_for(workload, "lightning", tmp_path), False, tmp_path / "run")
    last = json.loads((tmp_path / "run/run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["tokens/real"] == sum(map(sum, workload.lengths()))
