"""`export`, `eval`, `chat` and `report` run none of a stranger's code unless the command line says so."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from liger_lightning.recipe.storage.ownership import record_files
from tests.recipe.export.support import lora
from tests.recipe.support import SAMPLE, pretrained, save_as_bin

LEAVES_A_MARK = "open('ran', 'w').close()\n"
FUNCTION = LEAVES_A_MARK + "def same(row):\n    return row\n"


class MarksWhenLoaded:
    def __reduce__(self):
        return exec, (LEAVES_A_MARK,)


@pytest.fixture
def run(work, llama, monkeypatch):
    """A run of this user's, with its base inside its folder."""
    # Loading remote code registers its classes for the whole process.
    monkeypatch.setattr(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "_extra_content", {})
    monkeypatch.setattr(transformers.TOKENIZER_MAPPING, "_extra_content", {})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(work.path / "modules"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    base = shutil.copytree(llama, work.path / "run/base")
    yield work.train(*pretrained(base), lora(), "max_duration=1ba", "save_interval=1ba", run="run")
    sys.modules.pop("prepare_rows", None)


def amend(path, **sections):
    values = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())
    for name, value in sections.items():
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(values) if path.suffix == ".json" else yaml.safe_dump(values))


def preprocessing_fn(run):
    (run / "prepare_rows.py").write_text(FUNCTION)
    dataset = yaml.safe_load((run / "recipe.yaml").read_text())["train_loader"]["dataset"]
    amend(run / "recipe.yaml", train_loader={"dataset": dataset | {"preprocessing_fn": "prepare_rows:same"}})


def load_trusted(run):
    start = {"state_dict": load_file(run / "base/model.safetensors"), "extra": MarksWhenLoaded()}
    torch.save(start, run / "start.pt")
    amend(run / "recipe.yaml", load_path="start.pt", load_weights_only=True, load_trusted=True)


def remote_model(run):
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM):\n    pass\n"
    (run / "base/own.py").write_text(LEAVES_A_MARK + code)
    amend(run / "base/config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    amend(run / "recipe.yaml", model={"trust_remote_code": True})


def remote_tokenizer(run):
    code = "import transformers\nclass Own(transformers.PreTrainedTokenizerFast):\n    pass\n"
    (run / "snapshot/own.py").write_text(LEAVES_A_MARK + code)
    names = {"auto_map": {"AutoTokenizer": [None, "own.Own"]}, "tokenizer_class": "Own"}
    amend(run / "snapshot/tokenizer_config.json", **names)
    record_files(run / "snapshot")
    amend(run / "recipe.yaml", tokenizer={"kwargs": {"trust_remote_code": True}})


@pytest.mark.parametrize("plant", [preprocessing_fn, load_trusted, remote_model, remote_tokenizer])
def test_code_in_a_run_folder_runs_only_with_trust(work, run, plant):
    plant(run)
    assert work.command("report", run) == 0
    assert work.command("export", run) == 0 or "--trust" in work.err
    for command in (
        ["eval", run, "--data", SAMPLE, "--answers", "0"],
        ["chat", run],
        ["chat", run, "--step", "1"],
    ):
        assert work.command(*command) == 0 or "--trust" in work.err
    assert not Path("ran").exists()
    assert work.command("export", run, "--trust", "--output", "trusted") == 0, work.err
    assert Path("ran").exists()
    assert Path("trusted/own.py").exists() == (plant in (remote_model, remote_tokenizer))


def test_an_exports_code_runs_only_if_this_user_exported_it_as_it_is(work, run):
    remote_model(run)
    assert work.command("export", run, "--trust", "--output", run / "again") == 0, work.err
    alone = shutil.copytree(run / "again", work.path / "shared/model")
    Path("ran").unlink()
    assert work.command("chat", alone) == 0, work.err
    assert Path("ran").exists()
    (alone / "own.py").write_text((alone / "own.py").read_text().replace("'ran'", "'changed'"))
    assert work.command("chat", alone) == 1 and "--trust" in work.err
    assert not Path("changed").exists()


def test_ones_own_run_does_not_vouch_for_an_export_that_was_changed(work, run):
    amend(run / "hf/config.json", attn_implementation="someone/kernel")
    assert work.command("chat", run) == 1 and "kernel from the Hub" in work.err


def test_a_teacher_of_pickles_needs_trust_to_be_evaluated_with(work, llama, monkeypatch):
    save_as_bin(teacher := shutil.copytree(llama, work.path / "teacher"))
    run = work.train(
        *pretrained(llama), f"objective={{name: distill, teacher: {teacher}}}", "max_duration=1ba"
    )
    command = ["eval", run, "--data", SAMPLE, "--answers", "0"]
    assert work.command(*command) == 0, work.err
    monkeypatch.setenv("XDG_STATE_HOME", str(work.path / "another user"))
    assert work.command(*command) == 1 and "pickles" in work.err


def test_a_checkpoint_that_holds_code_is_never_loaded(work, run):
    path = run / "checkpoints/ba1.pt"
    torch.save(torch.load(path) | {"extra": MarksWhenLoaded()}, path)
    assert work.command("export", run, "--trust") == 1 and "would run code" in work.err
    assert not Path("ran").exists()


def test_pickled_weights_and_hub_kernels_need_trust(work, run, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(work.path / "another user"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for path in (run / "base/config.json", run / "snapshot/config.json"):
        before = path.read_text()
        amend(path, text_config={"attn_implementation": "someone/kernel"})
        assert work.command("export", run) == 1 and "kernel from the Hub" in work.err
        path.write_text(before)
    torch.save(load_file(run / "base/model.safetensors"), run / "base/pytorch_model.bin")
    (run / "base/model.safetensors").unlink()
    assert work.command("export", run) == 1 and "pickles" in work.err and "--trust" in work.err


def test_a_switch_that_nothing_needs_is_no_obstacle(work, run):
    amend(run / "recipe.yaml", model={"trust_remote_code": True}, load_trusted=True)
    assert work.command("export", run) == 0, work.err


def test_ones_own_run_exports_from_anywhere_and_a_typed_key_is_consent(work, monkeypatch):
    key = "train_loader.dataset.preprocessing_fn=prepare_own:same"
    work.write("prepare_own.py", FUNCTION)
    search_path = sys.path[:]
    run = work.train(key, "max_duration=1ba", "save_interval=1ba").rename(work.path / "moved")
    sys.path[:] = search_path
    del sys.modules["prepare_own"]
    os.chdir(work.write("elsewhere/notes.txt", "").parent)
    assert work.command("export", run) == 0, work.err
    assert Path("ran").exists()
    monkeypatch.setenv("XDG_STATE_HOME", str(work.path / "another user"))
    assert work.command("export", run) == 1 and "--trust" in work.err
    assert work.command("export", run, key) == 0, work.err
    del sys.modules["prepare_own"]


def test_ones_own_recipe_does_not_vouch_for_code_that_was_put_beside_it(work, llama):
    base = shutil.copytree(llama, work.path / "run/base")
    run = work.train(*pretrained(base), "model.trust_remote_code=true", "save_interval=3ba", run="run")
    recipe = (run / "recipe.yaml").read_bytes()
    remote_model(run)
    (run / "recipe.yaml").write_bytes(recipe)
    assert work.command("export", run) == 1 and "--trust" in work.err
    assert not Path("ran").exists()


def test_a_report_is_not_written_through_a_link(work, run):
    mine = work.write("mine.txt", "mine")
    (run / "report.html").symlink_to(mine)
    assert work.command("report", run) == 1 and mine.read_text() == "mine"
