"""A run deletes only what it wrote, and knows its own checkpoints and exports."""

import os
import shutil

import pytest
import torch

from liger_lightning.recipe.storage.checkpoints import delete_checkpoint
from liger_lightning.recipe.storage.ownership import own_files, record_files, remove_own
from tests.recipe.support import ROOT, column

NO_EXPORT = "callbacks.hf_checkpointer=false"


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_files_that_were_added_or_changed_are_not_an_exports_own(work):
    for name in ("config.json", "README.md", "base/model.safetensors", "medusa/config.json"):
        work.write(f"hf/{name}", "ours")
    record_files(folder := work.path / "hf")
    for name in ("README.md", "model.gguf", "base/notes.txt"):
        work.write(f"hf/{name}", "mine")
    (folder / "linked").symlink_to(work.write("elsewhere/config.json", "ours").parent)
    remove_own(folder)
    assert names(folder) == ["README.md", "base/notes.txt", "model.gguf"] and not (folder / "medusa").exists()
    assert (work.path / "elsewhere/config.json").exists()


def test_an_edit_at_the_end_of_a_large_file_counts(work):
    weights = work.write("hf/model.safetensors", bytes(1 << 25))
    record_files(weights.parent)
    weights.write_bytes(bytes((1 << 25) - 1) + b"1")
    remove_own(weights.parent)
    assert weights.exists()


def test_replacing_a_copy_of_a_run_leaves_the_originals_exports(work):
    run = work.train("callbacks.hf_checkpointer.save_folder=exports", "max_duration=1ba", run="run")
    shutil.copytree(run, work.path / "copy", symlinks=True)
    for replaced in ("copy", "run"):
        assert (work.path / "exports/huggingface/ba1/model.safetensors").exists()
        work.train("save_overwrite=true", NO_EXPORT, "max_duration=1ba", run=replaced)
    assert not names(work.path / "exports")


def test_an_export_with_no_manifest_is_known_by_its_card(work):
    weights = work.write("hf/model.safetensors", "")
    work.write("hf/model.gguf", "mine")
    assert own_files(work.path / "hf") == set()
    card = work.write("hf/README.md", "Trained with liger-lightning. It loads.")
    assert own_files(work.path / "hf") == {weights, card}


def test_a_replaced_run_loses_its_exports_and_nothing_else(work):
    run = work.train("save_interval=1ba", "callbacks.hf_checkpointer.save_interval=1ba", run="run")
    assert work.command("export", run, "--step", "1") == 0
    shutil.copytree(run / "hf-ba1", run / "hf-backup")
    mine = [
        "huggingface/ba2/model.gguf",
        "hf-ba1/notes.txt",
        "samples.jsonl",
        "checkpoints/ba1.pt.mine.partial",
    ]
    for name in mine:
        work.write(f"run/{name}", "mine")
    backup = names(run / "hf-backup")
    work.train("save_overwrite=true", NO_EXPORT, "save_interval=9ba", run="run")
    assert all((run / name).read_text() == "mine" for name in mine) and names(run / "hf-backup") == backup
    assert names(run / "huggingface") + names(run / "hf-ba1") == ["ba2/model.gguf", "notes.txt"]
    assert not os.path.lexists(run / "hf")


def test_a_file_that_is_only_named_like_a_checkpoint_is_never_deleted(work):
    settings = ["autoresume=true", "save_interval=1ba", NO_EXPORT]
    run = work.train(*settings, "max_duration=2ba", run="run")
    torch.save({"mine": 1}, run / "checkpoints/ba0.pt")
    work.train(*settings, "save_num_checkpoints_to_keep=1", run="run")
    assert names(run / "checkpoints") == ["ba0.pt", "ba3.pt"]
    assert "ba0.pt was not written by a run" in work.refusal("run_dir=run", "save_overwrite=true")
    assert names(run / "checkpoints") == ["ba0.pt", "ba3.pt"]


def test_files_among_a_checkpoints_shards_outlive_it(work):
    shutil.copytree(ROOT / "tests/stored/2/shards/checkpoints", work.path / "saved")
    delete_checkpoint(work.write("saved/ba2.shards/whole.pt", "mine").parent)
    assert names(work.path / "saved") == ["ba2.shards.kept/whole.pt"]


def test_only_checkpoints_that_were_saved_as_the_best_give_way_to_a_better(work):
    settings = ["eval_loader.dataset.hf_name=data/validation.jsonl", "eval_interval=1ba", "autoresume=true"]
    settings += ["callbacks.early_stopper.patience=9ba", "scheduler=null", "optimizer.lr=1e-3", NO_EXPORT]
    work.train(*settings, "save_interval=2ba", "max_duration=3ba", run="run")
    run = work.train(*settings, "save_interval=5ba", "max_duration=7ba", run="run")
    assert column(run, "eval_loss") == sorted(column(run, "eval_loss"), reverse=True)
    assert names(run / "checkpoints") == ["ba2.pt", "ba3.pt", "ba5.pt", "ba7.pt"]


@pytest.mark.parametrize("command", ["train"])
def test_a_twin_runs_checkpoint_is_refused(work, command):
    """The two have the same settings, so only their ids tell them apart."""
    settings = ["save_folder=saved", "max_duration=1ba", NO_EXPORT]
    run = work.train(*settings, run="run")
    work.train(*settings, "save_overwrite=true", run="twin")
    words = [run] if command == "export" else [run / "recipe.yaml", "autoresume=true"]
    assert work.command(command, *words) == 1 and "written by another run" in work.err


def test_a_run_goes_on_in_a_fresh_folder_from_its_save_folder(work):
    settings = ["save_folder=saved", "save_interval=1ba", "autoresume=true", "save_num_checkpoints_to_keep=1"]
    shutil.rmtree(work.train(*settings, NO_EXPORT, "max_duration=1ba", run="run"))
    assert column(work.train(*settings, NO_EXPORT, run="run"), "step") == [2, 3]
    assert names(work.path / "saved") == ["ba3.pt"]


def test_autoresume_never_starts_afresh_over_an_export(work):
    run = work.train("autoresume=true", "max_duration=1ba", NO_EXPORT, run="run")
    assert work.command("export", run, "--step", "1") == 0
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint" in work.refusal("run_dir=run", "autoresume=true")
