import os
import resource
import signal
from functools import partial
from pathlib import Path

import filelock
import pytest
import torch
import transformers

from liger_lightning.recipe.run.training_run import TrainingRun
from tests.recipe.support import SHORT, SMOKE, column, data, pretrained, read_jsonl, reference, weights

PACKED = [
    "train_loader.dataset.packing_ratio=auto",
    "global_train_batch_size=4",
    "device_train_microbatch_size=3",
    "model.config_overrides.attention_dropout=0.1",
    "eval_loader.dataset.hf_name=data/validation.jsonl",
    "eval_interval=5ba",
    "max_duration=12ba",
]
STOPS = {3: signal.SIGTERM, 7: signal.SIGINT}
SAVING = ["autoresume=true", "save_interval=1ba"]


def at_step(monkeypatch, actions):
    """Run `actions[step]` once, as that step begins."""
    begin = TrainingRun.begin_step

    def begin_step(training):
        begin(training)
        actions.pop(training.step, lambda: None)()

    monkeypatch.setattr(TrainingRun, "begin_step", begin_step)


def assert_same_run(run, straight):
    for name in (
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "eval_loss",
        "initial_eval_loss",
        "tokens/real",
    ):
        assert column(run, name) == column(straight, name), name
    torch.testing.assert_close(weights(run), weights(straight), rtol=0, atol=0)


def test_a_run_stopped_twice_ends_as_a_straight_one(work, trainer, monkeypatch):
    settings = [*PACKED, f"trainer={trainer}"]
    straight, handler = work.train(*settings), signal.getsignal(signal.SIGTERM)
    at_step(monkeypatch, {step: partial(signal.raise_signal, number) for step, number in STOPS.items()})
    for step, number in STOPS.items():
        assert (
            work.command("train", SMOKE, *SHORT, *settings, "run_dir=run", "autoresume=true") == 128 + number
        )
        assert f"after step {step}" in work.err
    assert_same_run(work.train(*settings, "autoresume=true", run="run"), straight)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_steps_after_the_last_checkpoint_and_a_torn_save_are_forgotten(work):
    straight = work.train(*PACKED)
    run = work.train(*PACKED, "autoresume=true", "save_interval=4ba", run="run")
    # What a kill during the save at step 8 leaves, with a torn line besides.
    whole = (run / "checkpoints/ba8.pt").read_bytes()
    (run / "checkpoints/ba8.pt.partial").write_bytes(whole[:1000])
    for step in (8, 12):
        (run / f"checkpoints/ba{step}.pt").unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"format_version": 1, "st')
    work.train(*PACKED, "autoresume=true", "save_interval=6ba", "save_num_checkpoints_to_keep=2", run="run")
    assert "Resuming after step 4" in work.out
    assert_same_run(run, straight)
    assert sorted(os.listdir(run / "checkpoints")) == ["ba12.pt", "ba6.pt"]


@pytest.mark.parametrize(
    "extra", ["optimizer.name=adafactor", "model.peft_config={r: 2, target_modules: [q_proj]}"]
)
def test_a_checkpoint_resumes_without_liger_and_under_the_other_trainer(work, trainer, extra):
    settings = [extra, "scheduler=null", "max_duration=4ba"]
    straight = work.train(*settings)
    work.train(*settings, *SAVING, "max_duration=2ba", run="run")
    run = work.train(*settings, *SAVING, "algorithms.liger=null", f"trainer={trainer}", run="run")
    assert column(run, "loss") == pytest.approx(column(straight, "loss"), rel=1e-5)


def test_a_finished_run_is_only_exported_again(work):
    run = work.train(*SAVING, run="run")
    before = (run / "metrics.jsonl").read_text(), weights(run)
    work.train(*SAVING, run="run")
    assert (run / "metrics.jsonl").read_text() == before[0]
    torch.testing.assert_close(weights(run), before[1], rtol=0, atol=0)


def test_a_full_disk_leaves_the_last_good_checkpoint(work, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(monkeypatch, {3: lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))})
    try:
        message = work.refusal(*SAVING, "save_num_checkpoints_to_keep=1", "run_dir=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "last good checkpoint" in message and "ba2.pt" in message
    assert os.listdir(work.path / "run/checkpoints") == ["ba2.pt"]
    assert_same_run(work.train(*SAVING, run="run"), work.train())


def test_an_old_run_is_replaced_only_when_asked(work):
    run = work.train("save_interval=1ba", run="run")
    note, before = work.write("run/notes.txt", "mine"), (run / "metrics.jsonl").read_text()
    assert "save_overwrite=true" in work.refusal("run_dir=run")
    assert "earlier run" in work.refusal("run_dir=other", "save_folder=run/checkpoints")
    assert "would delete" in work.refusal("run_dir=run", "save_overwrite=true", *pretrained(run / "hf"))
    with filelock.FileLock(run / ".lock"):
        assert "another run is writing" in work.refusal("run_dir=run", "save_overwrite=true")
    assert (run / "metrics.jsonl").read_text() == before
    work.train("save_overwrite=true", "max_duration=1ba", run="run")
    assert column(run, "step") == [1]
    assert note.exists() and not os.listdir(run / "checkpoints")


def test_files_that_no_run_wrote_are_never_replaced(work):
    mine = work.write("recipe.yaml", "my: own")
    assert "not written by a run" in work.refusal("run_dir=.", "save_overwrite=true")
    assert mine.read_text() == "my: own"


def test_a_resume_under_another_recipe_is_refused(work):
    run = work.train(*SAVING, run="run")
    before = (run / "recipe.yaml").read_text()
    other = work.write("other.jsonl", [{"prompt": "a", "response": "b"}])
    for override, named in (("seed=1", "seed"), ("optimizer.lr=1", "optimizer"), (data(other), "other data")):
        assert named in work.refusal(*SAVING, "run_dir=run", override)
    assert "past the end" in work.refusal(*SAVING, "run_dir=run", "max_duration=1ba")
    assert (run / "recipe.yaml").read_text() == before


def test_load_path_continues_a_run_or_takes_its_weights(work):
    first = work.train("save_interval=2ba", "max_duration=4ba", "train_loader.dataset.shuffle=false")
    load = [f"load_path={first}/checkpoints/ba2.pt", "train_loader.dataset.shuffle=false", "max_duration=4ba"]
    assert column(work.train(*load), "loss") == column(first, "loss")[2:]
    fresh = work.train(*load, f"load_path={first}/checkpoints/ba4.pt", "load_weights_only=true")
    rows = read_jsonl(SMOKE.parent / "data/train.jsonl")[:8]
    assert column(fresh, "loss")[0] == pytest.approx(reference(first / "hf", [rows], 0)[0][0], rel=1e-5)
    wider = "model.config_overrides.intermediate_size=64"
    assert "does not fit" in work.refusal(*load, "load_weights_only=true", wider)


def test_weights_load_from_composers_own_checkpoint(work, llama):
    composer = pytest.importorskip("composer")
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.lm_head.weight.data.zero_()
    other = composer.Trainer(
        model=composer.models.HuggingFaceModel(model), device="cpu", precision="fp32", progress_bar=False
    )
    other.save_checkpoint("composer.pt")
    other.close()
    settings = [*pretrained(llama), "load_path=composer.pt"]
    assert "load_weights_only=true" in work.refusal(*settings)
    run = work.train(*settings, "load_weights_only=true")
    assert column(run, "loss")[0] == pytest.approx(torch.tensor(512.0).log().item())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_only_when_the_recipe_trusts_it(work, llama):
    state = transformers.AutoModelForCausalLM.from_pretrained(llama).state_dict()
    torch.save({"state_dict": state, "extra": Touch(work.path / "ran")}, "foreign.pt")
    settings = [*pretrained(llama), "load_path=foreign.pt", "load_weights_only=true"]
    assert "load_trusted: true" in work.refusal(*settings)
    assert not (work.path / "ran").exists()
    work.train(*settings, "load_trusted=true")
    assert (work.path / "ran").exists()


@pytest.mark.parametrize("harm", ["flipped", "cut short"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_offered(work, harm):
    path = work.train(*SAVING, run="run") / "checkpoints/ba3.pt"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if harm == "flipped" else content[:-100])
    message = work.refusal(*SAVING, "run_dir=run")
    assert f"{path} is damaged" in message and "ba2.pt" in message
    assert "is damaged" in work.refusal(f"load_path={path}", "load_weights_only=true")
    assert work.command("export", "run") == 1 and "is damaged" in work.err


def test_a_resume_on_other_frozen_weights_is_refused(work, llama):
    """Two rows change places, which no sum or norm would show."""
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.save_pretrained("base")
    settings = [*pretrained("base"), f"tokenizer.name={llama}", *SAVING]
    settings += ["model.peft_config={r: 2, target_modules: [q_proj]}"]
    work.train(*settings, "max_duration=1ba", run="run")
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight[:2] = weight[:2].flip(0)
    model.save_pretrained("base")
    assert "layers.1.mlp.up_proj.weight differs" in work.refusal(*settings, "run_dir=run")
    assert work.command("export", "run") == 1 and "other frozen weights" in work.err
