"""Implements `liger-lightning train`, which plans, builds, trains and exports."""

import importlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..monitor import out_of_memory
from ..monitor.guard import NonFiniteError
from ..rewrite.sequence_parallel import CannotShareRows
from ..rewrite.verify import VerificationError
from .check import summary
from .config.advice import advising_for_recipes, for_recipe
from .config.parse import Notices
from .config.redaction import scrub
from .config.schema import Recipe
from .errors import RecipeError
from .export import consent, snapshot
from .memory import fitted
from .model.end_tokens import train_end_tokens
from .model.forward import add_neftune
from .model.trainee import build_trainee
from .plan import Plan, check_setting, liger_options, make_plan
from .ranks import Ranks
from .run.resume import read_progress, reading_version, resumed_checkpoint
from .run.shared_folders import check_shared_folders
from .run.starting_weights import refuse_other_base
from .run.training_run import TrainingRun
from .storage.run_folder import RunFolder, fresh_name


@advising_for_recipes()
def train(recipe: Recipe, path: Path, notices: Notices) -> Path:
    """Returns the run folder."""
    ranks = replace(Ranks.from_environment(), per_row=recipe.seq_parallel_world_size)
    check_setting(recipe, ranks, notices)
    if ranks.device.type == "cpu" and recipe.precision == "amp_fp8":
        notices.add("precision", "there is no GPU, so this run uses fp32, and rounds as FP8 would")
        recipe.precision, recipe.algorithms.liger = "fp32", liger_options(recipe, notices) or {}
    elif ranks.device.type == "cpu" and recipe.precision != "fp32":
        notices.add("precision", f"there is no GPU, so this run uses fp32, not {recipe.precision}")
        recipe.precision = "fp32"
    with ranks.joined(recipe.dist_timeout):
        if recipe.run_name is None:
            named_by_folder = recipe.run_dir and "{run_name}" not in recipe.run_dir
            recipe.run_name = (
                Path(str(recipe.run_dir)).name if named_by_folder else ranks.on_main(lambda: fresh_name(path))
            )
        folder = RunFolder(recipe)
        try:
            check_shared_folders(folder, ranks, notices)
            start = ranks.on_main(folder.find_start)
            resumed = resumed_checkpoint(recipe, start)
            reading = reading_version(resumed, recipe.load_trusted and start is None)
            plan = make_plan(recipe, path.resolve().parent, ranks, notices, reading)
            ranks.on_all(partial(plan.objective.import_code, plan.batching), interruptible=True)
            train_end_tokens(plan.model, plan.train.reply_ends, resumed, plan.tokenizer, ranks, notices)
            plan = fitted(plan)
            if ranks.is_main:
                print(scrub("\n".join([*summary(plan, notices), f"Run folder: {folder.path}"])), flush=True)
            _train(plan, folder, start, path.resolve().parent)
        except torch.OutOfMemoryError as error:
            _, heading, parts = str(error).partition(out_of_memory.HEADING)
            raise RecipeError(
                "the GPU is out of memory. Lower `device_train_microbatch_size` or `max_seq_len`, or set "
                "algorithms.liger.recompute=full. `liger-lightning check` shows where memory goes."
                + (for_recipe(f"\n{heading}{parts}") if heading else "")
            ) from None
        except (NonFiniteError, VerificationError, CannotShareRows) as error:
            raise RecipeError(str(error)) from None
        except OSError as error:
            place = error.filename or folder.path
            raise RecipeError(
                f"{place}: {error.strerror or error}. Check the path and the free space."
            ) from None
        finally:
            folder.close()
    return folder.path


def _take_snapshot(plan: Plan, folder: RunFolder, start: Path | None) -> dict[str, bytes]:
    """Returns the files to store beside the run. A resumed run keeps those that it started with."""
    if start and snapshot.exists(folder.path / snapshot.FOLDER):
        return {}
    try:
        return snapshot.take(plan.model, plan.tokenizer, plan.train)
    except RecipeError as error:
        if plan.export:
            raise
        print(scrub(f"Notice: {error}"), flush=True)
        return {}


def _train(plan: Plan, folder: RunFolder, start: Path | None, recipe_folder: Path) -> None:
    recipe, ranks = plan.recipe, plan.ranks
    progress = read_progress(plan, start)
    if start and progress:
        ranks.on_main(partial(folder.refuse_foreign, progress))
    companions: dict[str, bytes] = {}  # Only rank 0 has them.
    ranks.on_main(lambda: companions.update(_take_snapshot(plan, folder, start)))
    plan.objective.prepare(plan.context(progress["step"] if progress else 0))
    trainee = build_trainee(plan.model, plan.objective.hold, plan.placement)
    if not progress:
        refuse_other_base(plan.model, trainee)
    run = TrainingRun(plan, trainee, folder, progress)

    def open_folder() -> None:
        folder.open(start, run.step)
        if companions:
            snapshot.store(folder.path / snapshot.FOLDER, companions, folder.run_id)
        consent.remember(recipe, folder.path, recipe_folder)

    ranks.on_main(open_folder)
    if progress:
        run.step_log.say(f"Resuming after step {run.step}, from {progress['path']}")
    progress = None  # Its tensors keep the checkpoint's file open.
    if neftune := recipe.algorithms.neftune:
        length = float(plan.train.lengths.mean()) / plan.train.sets[0].sequences
        add_neftune(run.model.model if recipe.objective else run.model, neftune.alpha, length)
    try:
        run.signals.listen()
        if start and not run.owes_evaluation:
            run.show_step(catching_up=True)
        if run.owes_evaluation or not run.is_finished:
            ranks.on_main(partial(run.step_log.open_loggers, run.step))
            runner = importlib.import_module(f"{__package__}.run.{recipe.trainer}_runner")
            run.signals.listen()  # Importing Composer sets handlers too.
            runner.fit(run)
            run.signals.listen()
        run.end()
    finally:
        run.close()
