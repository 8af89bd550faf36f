"""Finds transformers' Trainer, which does not pass itself to its callbacks."""

import inspect

from transformers import Trainer


def calling_trainer() -> Trainer:
    """Returns the Trainer whose event is being handled. Only it has the batches, the loss and the loggers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("This callback runs only under transformers' Trainer. Pass it in `callbacks`.")
    return frame.f_locals["self"]
