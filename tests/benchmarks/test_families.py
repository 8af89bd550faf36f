"""A sample of the sweep over transformers' families."""

import re
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING

from benchmarks.families import KNOWN, answer, compare, main
from benchmarks.reporting import save_results
from benchmarks.small_families import REMOTE
from tests.models import BEFORE_5

WHOLE = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3 granite olmo2 smollm3 gpt_neox cohere"
EXPECTED = dict.fromkeys(WHOLE.split(), ("loss", "norm", "rope", "mlp", "unpad", "block")) | {
    "mpt": ("loss", "norm", "mlp", "unpad"),
    "gpt2": ("loss", "norm", "mlp", "unpad"),
    "bloom": ("loss", "norm", "unpad"),
    "mamba": ("norm", "unpad"),
    "gemma4_text": ("loss", "norm", "rope", "mlp", "unpad", "block"),
}
MIXTURES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next"]
EXPECTED |= dict.fromkeys(MIXTURES, ("loss", "norm", "unpad") + ("experts",) * (not BEFORE_5))
EXPECTED |= {} if BEFORE_5 else {"qwen2_5_vl": EXPECTED["llama"]}
EXPECTED |= dict.fromkeys(REMOTE, ("loss", "norm", "rope", "mlp")) | {"remote_modern": EXPECTED["llama"]}
PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()


@pytest.mark.parametrize("family", EXPECTED)
def test_it_matches_and_these_parts_are_fused(family):
    if family not in CONFIG_MAPPING and family not in REMOTE:
        pytest.skip("this transformers does not have it")
    result = compare(family)
    assert result.get("wrong") is False, result
    assert set(result["parts"]) >= set(EXPECTED[family]), result["report"]
    for name in () if BEFORE_5 else [maker[family] for maker in KNOWN if family in maker]:
        assert re.search(rf"^\| (.*, )?{re.escape(name)}(, .*)? \| {answer(result)} \|$", PAGE, re.MULTILINE)


@pytest.mark.parametrize("settings", [{"pretraining_tp": 2}, {"four_axis_tables": True}], ids=str)
def test_remote_code_with_other_habits_stays_right(monkeypatch, settings):
    monkeypatch.setitem(REMOTE, "other", ("older", settings))
    result = compare("other")
    assert result.get("wrong") is False and "norm" in result["parts"], result


def test_the_tables_are_made_from_stored_results_and_a_wrong_family_fails(tmp_path):
    gpt2 = compare("gpt2") | {"family": "gpt2", "transformers": "5"}
    command = ["--results", str(tmp_path / "families.json"), "--output", str(tmp_path)]
    save_results(tmp_path / "families.json", [gpt2, {"family": "blt", "unbuilt": "too large"}])
    assert main(command) == 0
    text = (tmp_path / "families.md").read_text()
    assert f"| GPT-2 | {answer(gpt2)} |" in text and "1 of 1 families" in text and "Not built: blt." in text
    save_results(tmp_path / "families.json", [gpt2 | {"wrong": True}])
    assert main(command) == 1
    assert "GPT-2" not in (tmp_path / "families.md").read_text()
