"""Composer's private names."""

import atexit
from typing import Any

import torch
from composer import Trainer

# The attributes by which a user tells Composer how to shard and checkpoint a module.
WRAP_MARK, CHECKPOINT_MARK = "_fsdp_wrap", "_activation_checkpointing"


class UnwaitingTrainer(Trainer):
    """Composer reads a step's loss for the optimizer, which waits for backward. Ours need no loss."""

    def _train_microbatches(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        super()._train_microbatches(*args, **kwargs)
        return torch.zeros((), device="cpu")


def device_of(state: Any) -> torch.device:
    return state.device._device


def drop_exit_hook(trainer: Trainer) -> None:
    """It would keep the model on the card for as long as the process lives."""
    atexit.unregister(trainer.engine._close)
