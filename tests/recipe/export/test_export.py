"""An export, loaded by plain transformers and peft, scores as the model did in the run's last evaluation."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from liger_lightning.recipe.export.weight_files import WeightFiles
from tests.recipe.export.support import APART, assert_scores_as_trained, lora, peft, train
from tests.recipe.support import (
    IN_ORDER,
    SHORT,
    SMOKE,
    TINY,
    column,
    data,
    pretrained,
    save_tiny_model,
    tokenizer,
    weights,
)

# With each, whether it can be merged.
ADAPTERS = {
    "tied head": ({"target_modules": ["q_proj", "lm_head"]}, True),
    "tied embedding": ({"target_modules": ["q_proj", "embed_tokens"]}, True),
    "a trained copy of a tied head": ({"modules_to_save": ["lm_head"]}, True),
    "a few tokens": ({"trainable_token_indices": [1, 90]}, True),
    "pissa with dora": ({"init_lora_weights": "pissa", "use_dora": True}, True),
    "repeated layers": ({"layer_replication": [[0, 2], [1, 2]]}, True),
    "parts that the meta device lacks": ({"monteclora_config": {}, "target_modules": "all-linear"}, True),
    "a bias that the model lacks": ({"lora_bias": True}, False),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_merged_and_apart(work, tied, kind):
    settings, can_merge = ADAPTERS[kind]
    run = train(work, tied, lora(**settings))
    assert (run / "hf/adapter_config.json").exists() != can_merge
    assert_scores_as_trained(run)
    if can_merge:
        base = transformers.AutoModelForCausalLM.from_pretrained(tied)
        assert_scores_as_trained(run, "hf/adapters", partial(peft.PeftModel.from_pretrained, base))
        assert work.command("export", run, APART) == 0, work.err
        assert (run / "hf-ba2/adapter_config.json").exists()
        assert_scores_as_trained(run, "hf-ba2")
    else:
        merged = "callbacks.hf_checkpointer.adapters=merged"
        assert "cannot be merged" in work.refusal(*pretrained(tied), lora(**settings), merged, "run_dir=no")
        assert not (work.path / "no").exists()


@pytest.mark.parametrize(
    ("settings", "status", "named"),
    [
        ({"inference_mode": True}, 1, "no weight to train"),
        ({"alora_invocation_tokens": [90]}, 1, "algorithms.liger=false"),
        pytest.param(
            {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
            1,
            "modules_to_save",
            marks=pytest.mark.skipif(
                Version(peft.__version__) < Version("0.19"), reason="it ties no adapters"
            ),
        ),
        ({"init_lora_weights": "eva"}, 0, "pass over the data"),
    ],
)
def test_adapters_that_cannot_be_trained_as_they_ask_are_named(work, tied, settings, status, named):
    assert work.command("check", SMOKE, *SHORT, *pretrained(tied), lora(**settings)) == status
    assert named in work.out + work.err


def test_adapters_over_weights_from_load_path(work, tied):
    first = train(work, tied, "optimizer.lr=1e-3")
    run = train(work, tied, lora(), APART, f"load_path={first}/checkpoints/ba2.pt", "load_weights_only=true")
    assert column(run, "initial_eval_loss") == pytest.approx(column(first, "eval_loss"), rel=1e-5)
    shutil.rmtree(first)
    assert_scores_as_trained(run)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_export_that_is_not_the_trained_model_is_an_error_and_the_weights_are_kept(
    work, llama, monkeypatch, precision
):
    add, lost = WeightFiles.add, "model.layers.1.mlp.down_proj.weight"
    untrained = load_file(llama / "model.safetensors")[lost].to(getattr(torch, precision))
    settings = [
        *pretrained(llama),
        *IN_ORDER,
        "optimizer.lr=1e-2",
        f"callbacks.hf_checkpointer.precision={precision}",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(
            WeightFiles,
            "add",
            lambda self, given: add(self, given | {lost: untrained} if lost in given else given),
        )
        message = work.refusal(*settings, "run_dir=run")
    run = work.path / "run"
    assert "logits differ" in message and "ba3.pt" in message and not (run / "hf").exists()
    assert work.command("export", run) == 0
    kept = torch.load(run / "checkpoints/ba3.pt")["weights"]
    found = {name: x.float() for name, x in weights(run).items()}
    torch.testing.assert_close(found, kept, rtol=0 if precision == "float32" else 2**-7, atol=0)


def test_the_export_stops_where_replies_ended_and_has_a_card(work, llama):
    model, words = shutil.copytree(llama, work.path / "model"), tokenizer()
    words.add_tokens(end := "<end of turn>", special_tokens=True)
    words.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + end + "{% endfor %}"
    words.chat_template += "{% if add_generation_prompt %}assistant:{% endif %}"
    words.save_pretrained(model)
    turns = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "Four."}]
    rows = work.write("# rows.jsonl", [{"messages": turns}] * 8)
    run = work.train(
        *pretrained(model),
        data(json.dumps(str(rows))),
        "max_duration=1ba",
        "model.allow_embedding_resizing=true",
        f"tokenizer.name={model}",
    )
    ends = transformers.GenerationConfig.from_pretrained(run / "hf").eos_token_id
    assert sorted(ends) == [words.eos_token_id, words.convert_tokens_to_ids(end)]
    card = (run / "hf/README.md").read_text()
    assert "\n    - '# rows.jsonl'" in card and "1 of 1" in card and str(work.path) not in card


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_wrapper_keeps_its_tower_and_its_processor(work, family):
    """transformers loads the first whole, and only the language model of the second."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    text = TINY["qwen2"] | {"vocab_size": 512, "head_dim": 16, "layer_types": ["full_attention"] * 2}
    tower = {"hidden_size": 16, "intermediate_size": 16} | {
        "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
    }[family]
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained("model")
    tokenizer().save_pretrained("model")
    processor = work.write("model/preprocessor_config.json", '{"patch_size": 14}')
    run = train(work, "model")
    assert_scores_as_trained(run)
    assert (run / "hf" / processor.name).read_text() == processor.read_text()
    exported = transformers.AutoModelForImageTextToText.from_pretrained(run / "hf").state_dict()
    tower = {name: x for name, x in whole.state_dict().items() if "vis" in name}
    assert tower and all(torch.equal(exported[name], x) for name, x in tower.items())


def test_the_command_chooses_a_step_and_replaces_nothing(work):
    run = work.train("save_interval=2ba", "callbacks.hf_checkpointer=false")
    assert work.command("export", run, "--step", 1) == 1 and "one of: 2, 3" in work.err
    assert work.command("export", run, "--step", "best") == 1 and "no checkpoint was evaluated" in work.err
    mine = work.write("mine/notes.txt", "mine")
    assert work.command("export", run, "--output", mine.parent) == 1 and mine.exists()
    moved = run.rename(work.path / "moved")
    assert work.command("export", moved, "--step", 2, "--output", "second") == 0
    stored = torch.load(moved / "checkpoints/ba2.pt")["weights"]
    torch.testing.assert_close(weights(work.path, "second"), stored, rtol=0, atol=0)
    assert work.command("export", "nowhere") == 1 and "nowhere" in work.err
