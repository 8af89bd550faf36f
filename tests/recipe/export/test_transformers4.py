"""What transformers 5 saves has the keys that version 4 reads, and is still the same to version 5."""

import json

import pytest
import transformers

from liger_lightning.recipe.export.transformers4 import extend_config, extend_tokenizer_config
from tests.models import BEFORE_5
from tests.recipe.support import tokenizer

pytestmark = pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
# Each family's settings, as version 4 names them.
OLDER_KEYS = {
    "llama": {"rope_theta": 5e5},
    "qwen2": {"rope_theta": 1e6, "rope_scaling": YARN, "max_position_embeddings": 2048},
    "phi3": {
        "hidden_size": 128,
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 128,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]},
    },
    "olmo2": {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "apertus": {"rope_theta": 1.2e7},
    "phi": {"rope_theta": 2e4, "partial_rotary_factor": 0.25},
    "gpt_neox": {"rotary_emb_base": 3e4, "rotary_pct": 0.5},
    "qwen3_moe": {"num_experts": 16},
    "granitemoehybrid": {
        "rope_theta": 7e4,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "time_step_limit": [0.0, float("inf")],
    },
    "gemma3_text": {"rope_theta": 2e6, "rope_local_base_freq": 4e4, "rope_scaling": LINEAR},
}


@pytest.mark.parametrize("family", [*OLDER_KEYS, "gemma3"])
def test_the_config_names_its_settings_for_both_versions(tmp_path, capsys, family):
    older = OLDER_KEYS.get(family, OLDER_KEYS["gemma3_text"])
    given = json.loads(json.dumps({"text_config": older} if family == "gemma3" else older))
    config = transformers.AutoConfig.for_model(family, **given)
    config.save_pretrained(tmp_path)
    extend_config(tmp_path, config)
    assert not capsys.readouterr().out
    stored = json.loads((tmp_path / "config.json").read_text())
    assert {key: stored.get("text_config", stored).get(key) for key in older} == older
    loaded = transformers.AutoConfig.from_pretrained(tmp_path)
    for name in ("rope_parameters", "layer_types", "time_step_limit", "num_experts"):
        assert getattr(loaded.get_text_config(), name, None) == getattr(config.get_text_config(), name, None)


def test_what_version_4_cannot_express_is_said(tmp_path, capsys):
    bases = {"full_attention": 1e6, "sliding_attention": 5e5}
    tables = {layers: {"rope_type": "default", "rope_theta": base} for layers, base in bases.items()}
    (config := transformers.AutoConfig.for_model("olmo3", rope_parameters=tables)).save_pretrained(tmp_path)
    extend_config(tmp_path, config)
    assert "layers differ in `rope_theta`" in capsys.readouterr().out


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_wrappers_language_model_says_whether_its_head_is_tied(tmp_path, is_tied):
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", tie_word_embeddings=is_tied)
    config.save_pretrained(tmp_path)
    extend_config(tmp_path, config)
    assert json.loads((tmp_path / "config.json").read_text())["text_config"]["tie_word_embeddings"] is is_tied


def test_the_tokenizer_names_its_class_and_special_tokens_for_both_versions(tmp_path):
    words = tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<ask>", "<say>"]})
    words.save_pretrained(tmp_path)
    extend_tokenizer_config(tmp_path, words)
    stored = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert stored["additional_special_tokens"] == ["<ask>", "<say>"] and "extra_special_tokens" not in stored
    assert stored["tokenizer_class"] == "PreTrainedTokenizerFast"
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert loaded("<ask>Hi<say>") == words("<ask>Hi<say>")
    assert sorted(loaded.all_special_ids) == sorted(words.all_special_ids)


def test_a_run_exports_both(work):
    run = work.train("model.config_overrides.rope_theta=123456.0", "max_duration=1ba")
    assert json.loads((run / "hf/config.json").read_text())["rope_theta"] == 123456.0
    assert "TokenizersBackend" not in (run / "hf/tokenizer_config.json").read_text()
