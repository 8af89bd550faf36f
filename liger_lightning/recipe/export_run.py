"""Implements `liger-lightning export`, which writes a run's checkpoint as a Hugging Face folder."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .config import fsdp
from .config.load import load_recipe
from .config.parse import Notices
from .config.schema import HfCheckpointer, Recipe
from .errors import RecipeError
from .export import consent, snapshot
from .export.exporter import Exporter
from .export.failures import explained
from .export.finding import choose_saved, holds_a_model, is_run, logged_losses
from .export.pushing import check_repository, push
from .memory import fitted
from .model.adapter_targets import keep_adapters
from .model.fingerprint import fingerprint
from .model.trainee import build_trainee
from .plan import Plan, make_plan
from .ranks import Ranks
from .run.resume import read_own, reading_version, refuse_other_frozen_weights, refuse_other_model
from .storage.atomic import PARTIAL
from .storage.ownership import is_export
from .storage.run_folder import RunFolder


@dataclass(frozen=True)
class ExportRequest:
    """Holds what the command line says beside the recipe's values."""

    step: str | None
    output: Path | None
    overrides: Sequence[str]
    trusts: bool


def export_command(path: Path, request: ExportRequest, repository: str | None, is_public: bool) -> None:
    """Exports a checkpoint of the run in `path`, and uploads the export if a repository is named."""
    if repository is None and is_public:
        raise RecipeError("--public is for an upload. Add --push USER/NAME, or remove it.")
    if repository is not None:
        check_repository(repository)
    is_main = Ranks.from_environment().is_main
    asks_for_new = request.output or request.overrides or repository is None
    if holds_a_model(path) and not is_run(path):
        if asks_for_new or request.step:
            raise RecipeError(
                "this is an export, which takes --push alone. To export again, name the run's folder."
            )
        place = path
    else:
        if not is_run(path):
            raise RecipeError("there is no recipe.yaml there. Name a run's folder.")
        recipe = load_recipe(path / "recipe.yaml", request.overrides, notices := Notices())
        recipe.run_dir = str(path)
        saved = None if asks_for_new else choose_saved(RunFolder(recipe), request.step)
        if saved and request.step:
            request = replace(request, step=str(saved.step))
        place = saved.path if saved and saved.is_export else _export(recipe, path, notices, request)
    if repository is not None and is_main:
        print(push(place, repository, is_public), flush=True)


def _export(recipe: Recipe, run_dir: Path, notices: Notices, request: ExportRequest) -> Path:
    ranks, overridden = Ranks.from_environment(), {x.partition("=")[0] for x in request.overrides}
    recipe.callbacks.hf_checkpointer = recipe.callbacks.hf_checkpointer or HfCheckpointer()
    recipe.precision = recipe.precision if ranks.device.type == "cuda" else "fp32"
    fsdp.settle(recipe, ranks, notices)
    allowed = consent.settle(recipe, run_dir, overridden, request.trusts)
    with ranks.joined(recipe.dist_timeout), allowed.explaining(), tempfile.TemporaryDirectory() as scratch:
        folder, stored = RunFolder(recipe), run_dir / snapshot.FOLDER
        losses = ranks.on_main(lambda: logged_losses(folder))
        step, checkpoint = ranks.on_main(lambda: _choose_checkpoint(folder, request.step, losses))
        place = ranks.on_main(explained()(lambda: _choose_place(folder, request, step)))
        progress = read_own(checkpoint, ranks)
        ranks.on_main(lambda: folder.refuse_foreign(progress))

        takes_snapshot = snapshot.choose_tokenizer(recipe, stored, overridden)
        keep_adapters(recipe, checkpoint, ranks)
        plan = make_plan(recipe, allowed.code_folder, ranks, notices, reading_version(checkpoint))
        plan = fitted(plan) if plan.placement.is_sharded else plan
        refuse_other_model(progress, plan)
        if snapshot.exists(stored):
            snapshot.restore_config(plan.model, stored)
        if not takes_snapshot:
            stored = Path(scratch, snapshot.FOLDER)
            ranks.on_main(
                lambda: snapshot.store(stored, snapshot.take(plan.model, plan.tokenizer, plan.train))
            )

        exporter = _load(plan, progress, stored)
        lines = exporter.export(place, plan.facts(step, losses.get(step)), folder.run_id)
        if ranks.is_main:
            print(f"Exported step {step}, from {checkpoint}\n{lines}", flush=True)
    return place


def _load(plan: Plan, progress: dict, companions: Path) -> Exporter:
    """Returns an exporter of the plan's model with the checkpoint's weights."""
    try:
        trainee = build_trainee(plan.model, plan.objective.hold, plan.placement)
    except torch.OutOfMemoryError:
        raise RecipeError(
            "the model does not fit the GPU. Start as many ranks as trained it, or hide the GPU "
            "with CUDA_VISIBLE_DEVICES= to export on the CPU."
        ) from None
    refuse_other_frozen_weights(progress, {"model": fingerprint(trainee)}, plan.model)
    assert plan.export
    exporter = Exporter(plan.export, plan.model, plan.train, trainee, companions)
    trainee.load(progress["weights"], progress["path"])
    return exporter


def _choose_checkpoint(folder: RunFolder, asked: str | None, losses: dict[int, float]) -> tuple[int, Path]:
    found = folder.checkpoints.by_step()
    if not found:
        raise RecipeError(
            f"{folder.checkpoints.folder} holds no checkpoint. A run keeps some if it has a `save_interval`; "
            "if they have moved, add save_folder=FOLDER."
        )
    step = folder.checkpoints.best(losses) if asked == "best" else int(asked or max(found))
    if step is None or step not in found:
        problem = "no checkpoint was evaluated" if step is None else f"step {step} has no checkpoint"
        raise RecipeError(f"{problem}. Give --step one of: {', '.join(map(str, found))}.")
    return step, found[step]


def _choose_place(folder: RunFolder, request: ExportRequest, step: int) -> Path:
    if (output := request.output) is None:
        is_final = request.step is None and not is_export(folder.final_export.resolve())
        return folder.final_export if is_final else folder.path / f"hf-ba{step}"
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RecipeError(f"{output} exists. Choose another --output.")
    if os.path.lexists(draft := f"{output}{PARTIAL}"):
        raise RecipeError(
            f"{draft} is in the way of the export's draft. Move it, or choose another --output."
        )
    parent = next(path for path in output.parents if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise RecipeError(f"{parent} is no folder that can be written to. Choose another --output.")
    return output
