"""Finds the exports and checkpoints of a run, and the run that an export or a checkpoint belongs to."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import RecipeError
from ..storage.ownership import is_export, writer_of
from ..storage.run_folder import RunFolder, evaluation_losses
from .card import step_on_card
from .export_format import KEPT_ADAPTERS
from .failures import explained


@dataclass(frozen=True)
class SavedModel:
    path: Path
    step: int | None  # An export does not know it once its card has been rewritten.

    @property
    def is_export(self) -> bool:
        return holds_a_model(self.path)


def holds_a_model(folder: Path) -> bool:
    """Returns whether transformers or peft would take the folder for theirs."""
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))


def is_run(folder: Path) -> bool:
    """Returns whether the folder is a run's. Its user may keep a config.json there too."""
    has_trained = (folder / "metrics.jsonl").is_file()
    return (folder / "recipe.yaml").is_file() and (has_trained or not holds_a_model(folder))


def run_around(path: Path) -> Path | None:
    """Returns the run folder that `path` is or lies in, or None for an export that stands alone."""
    is_checkpoint = path.suffix in (".pt", ".shards")
    if is_checkpoint and not path.exists():
        raise RecipeError(
            "there is no such checkpoint. A run keeps those that `save_interval` and "
            "`save_num_checkpoints_to_keep` ask for. Name one of them, or the run's folder."
        )
    if not path.exists():
        raise RecipeError("there is no such folder. Name a run's folder, an export or a checkpoint.")
    if is_run(path):
        return path
    for folder in list(path.parents)[:2]:
        has_trained = all((folder / name).is_file() for name in ("recipe.yaml", "metrics.jsonl"))
        if has_trained and (is_checkpoint or holds_a_model(path)):
            return folder
    if not holds_a_model(path):
        raise RecipeError("it is no run's folder, no export, and no checkpoint in a run's folder.")
    return None


def is_written_by(folder: RunFolder, export: Path) -> bool:
    """Returns whether the run wrote an export. Its folder may also hold an earlier run's, or any model."""
    export = (export.parent if export.name == KEPT_ADAPTERS else export).resolve()
    return is_export(export) and writer_of(export) in (None, folder.run_id)


def logged_losses(folder: RunFolder) -> dict[int, float]:
    with explained():
        return evaluation_losses(folder.records("metrics.jsonl"))


def logged_first_loss(folder: RunFolder) -> float | None:
    """Returns the held-out loss from before the run's first step, if it measured one."""
    with explained():
        first = [row for row in folder.records("metrics.jsonl") if row.get("step") == 1]
    return first[-1].get("initial_eval_loss") if first else None


def choose_saved(folder: RunFolder, asked: str | None) -> SavedModel:
    """Returns the checkpoint of the step that is asked for, or else its export.

    With no step, it is the latest of all, and an export comes before a checkpoint of the same step.
    """
    places = [*folder.path.glob("hf-ba*"), *(folder.exports.glob("ba*") if folder.exports else ())]
    exports = [
        SavedModel(path, step_on_card(path))
        for path in [*sorted(path for path in places if not path.suffix), folder.final_export]
        if is_written_by(folder, path)
    ]
    checkpoints = [SavedModel(path, step) for step, path in folder.checkpoints.by_step().items()]
    if asked is None and exports and exports[-1] == SavedModel(folder.final_export, None):
        return exports[-1]
    ordered = [*exports, *checkpoints] if asked else [*checkpoints, *exports]
    if not (by_step := {saved.step: saved for saved in ordered if saved.step is not None}):
        raise RecipeError(
            "the run has no export and no checkpoint. Let it finish, or if its checkpoints have moved, "
            "add save_folder=FOLDER."
        )
    if asked == "best":
        losses = logged_losses(folder)
        step = min(by_step.keys() & losses, key=losses.__getitem__, default=None)
    else:
        step = int(asked or max(by_step))
    if step is None or step not in by_step:
        problem = "no saved step was evaluated" if step is None else f"step {step} was not saved"
        raise RecipeError(f"{problem}. Give --step one of: {', '.join(map(str, sorted(by_step)))}.")
    return by_step[step]
