"""Keeps secrets out of what a recipe's loggers record."""

import dataclasses
import sys

from ..config.redaction import redact, scrub
from ..config.schema import Loggers

_WANDB_LOGIN = "settings"  # Of `init_kwargs`, the part that wandb logs in with and does not record.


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
