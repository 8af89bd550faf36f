"""Composer's private names."""

import atexit
from typing import Any

import torch
from composer import Trainer, devices

from .._transfers import Readout, send

# The attributes by which a user tells Composer how to shard and checkpoint a module.
WRAP_MARK, CHECKPOINT_MARK = "_fsdp_wrap", "_activation_checkpointing"


class _CountsOnHost:
    """Composer moves each of its counts to the device for a collective, and waits to read it back."""

    _device: torch.device

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def batch_to_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {name: send(x, self._device) if torch.is_tensor(x) else x for name, x in batch.items()}

    def optimizer_to_device(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        for state in optimizer.state.values():
            # Not through pinned memory, which the process would keep.
            state.update({name: x.to(self._device) for name, x in state.items() if torch.is_tensor(x)})
        return optimizer


# Composer logs a hyperparameter under the name of the device's class.
class DeviceGPU(_CountsOnHost, devices.DeviceGPU):
    pass


class DeviceCPU(_CountsOnHost, devices.DeviceCPU):
    pass


def unwaiting_device(device: torch.device) -> devices.Device:
    """For an `UnwaitingTrainer` with flat batches, whose model gives its loss as `{"total": ...}`."""
    is_alone = not torch.distributed.is_initialized()
    if device.type != "cuda":
        return (DeviceCPU if is_alone else devices.DeviceCPU)()
    # Composer would turn TF32 on, and fp32 would then mean less here than under Lightning.
    return (DeviceGPU if is_alone else devices.DeviceGPU)(allow_tf32=False)


def syncs_every_step(state: Any) -> bool:
    return not isinstance(state.device, _CountsOnHost)


class UnwaitingTrainer(Trainer):
    """Composer reads a step's loss for the optimizer, which waits for backward. Ours need no loss.

    It reads the loss again for its loggers, which waits for the update. On an `unwaiting_device` in a single
    process, that copy goes ahead of the update.
    """

    _sent_losses: dict[str, Readout]

    def _train_microbatches(self, microbatches: Any, losses: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_alone = not syncs_every_step(self.state)
        if is_alone:
            losses.update({name: send(x, device_of(self.state)) for name, x in losses.items()})
        super()._train_microbatches(microbatches, losses, *args, **kwargs)
        self._sent_losses = {name: Readout(x) for name, x in losses.items() if is_alone}
        return torch.zeros((), device="cpu")

    def _train_batch(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        losses = super()._train_batch(*args, **kwargs)
        return losses | {name: sent.tensor() for name, sent in self._sent_losses.items()}


def device_of(state: Any) -> torch.device:
    return state.device._device


def drop_exit_hook(trainer: Trainer) -> None:
    """It would keep the model on the card for as long as the process lives."""
    atexit.unregister(trainer.engine._close)
