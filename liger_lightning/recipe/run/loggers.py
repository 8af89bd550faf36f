"""Sends a run's settings and values to TensorBoard, wandb and MLflow, the same under either trainer."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...monitor.report.settings import flattened
from ..config.redaction import redact, scrub
from ..config.schema import Loggers, Mlflow, Recipe, Wandb
from ..config.stored import resolved
from ..errors import RecipeError, first_line

Log = Callable[[dict[str, float], int], None]
"""It takes values, and the step that they belong to."""
LOSS = "loss/train/total"
_WANDB_LOGIN = "settings"  # Of `init_kwargs`, the part that wandb logs in with and does not record.
_NOT_IN_AN_MLFLOW_KEY = re.compile(r"[^\w. -]")


def open_loggers(recipe: Recipe, run_folder: Path, steps_done: int, stack: ExitStack) -> list[Log]:
    """Starts the recipe's loggers, and gives them its settings. `stack` ends them."""
    asked, name, loggers = without_recorded_secrets(recipe.loggers), str(recipe.run_name), {}
    settings = flattened(resolved(recipe))
    if asked.tensorboard:
        folder = Path(asked.tensorboard.log_dir or run_folder / "tensorboard").expanduser()
        loggers["tensorboard"] = _tensorboard(folder / name, settings, steps_done)
    if asked.wandb:
        loggers["wandb"] = _wandb(asked.wandb, name, settings)
    if asked.mlflow:
        loggers["mlflow"] = _mlflow(asked.mlflow, name, settings)
    started = []
    for key, logger in loggers.items():
        try:
            started.append(stack.enter_context(logger))
        except Exception as error:  # Each client has its own types.
            raise RecipeError(
                f"`loggers.{key}` did not start ({first_line(error)}). "
                f"Check its settings and its login, or set loggers.{key}=false."
            ) from None
    return started


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, object], steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter
    from torch.utils.tensorboard.summary import hparams

    # The purge hides what an earlier attempt logged for the steps that are now run again.
    with SummaryWriter(str(folder), purge_step=steps_done + 1 if steps_done else 0, flush_secs=10) as writer:
        scalars = {key: x if isinstance(x, int | float) else str(x) for key, x in settings.items()}
        # `add_hparams` would put them in a run of their own, apart from the curves.
        for summary in hparams(scalars, {LOSS: 0}):
            writer.file_writer.add_summary(summary)

        def log(values: dict[str, float], step: int) -> None:
            for tag, value in values.items():
                writer.add_scalar(tag, value, step)

        yield log


@contextmanager
def _wandb(keys: Wandb, name: str, settings: dict[str, object]) -> Iterator[Log]:
    import wandb

    given = {key: value for key, value in vars(keys).items() if value and key != "init_kwargs"}
    run, exit_code = wandb.init(**{"name": name} | given | keys.init_kwargs), 1
    try:  # As a context manager, the run would print and upload an error's text, secrets included.
        own = {key: value for key, value in settings.items() if key not in run.config}
        run.config.update(own, allow_val_change=True)
        yield lambda values, step: run.log(values, step=step, commit=True)
        exit_code = 0
    finally:
        run.finish(exit_code)


@contextmanager
def _mlflow(keys: Mlflow, name: str, settings: dict[str, object]) -> Iterator[Log]:
    import mlflow

    if keys.tracking_uri:
        mlflow.set_tracking_uri(keys.tracking_uri)
    mlflow.set_experiment(keys.experiment_name)
    with mlflow.start_run(run_name=keys.run_name or name, tags=keys.tags) as run:
        # A run that MLFLOW_RUN_ID continues keeps its settings, since MLflow lets none change.
        if not run.data.params:
            mlflow.log_params({_NOT_IN_AN_MLFLOW_KEY.sub("_", key)[:250]: x for key, x in settings.items()})
        try:
            yield lambda values, step: mlflow.log_metrics(values, step, synchronous=False)
        finally:
            mlflow.flush_async_logging()


def without_recorded_secrets(loggers: Loggers) -> Loggers:
    """Returns the loggers' settings, with secrets only where they log in.

    This also scrubs the command line.
    """
    wandb, mlflow, path = loggers.wandb, loggers.mlflow, ("loggers",)
    if wandb:
        sys.argv[:] = map(scrub, sys.argv)  # wandb records it.
        login = {key: value for key, value in wandb.init_kwargs.items() if key == _WANDB_LOGIN}
        wandb = dataclasses.replace(wandb, **redact(vars(wandb), path))
        wandb.init_kwargs |= login
    if mlflow:
        mlflow = dataclasses.replace(mlflow, tags=redact(mlflow.tags, path))
    return dataclasses.replace(loggers, wandb=wandb, mlflow=mlflow)
