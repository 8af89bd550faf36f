"""Uses Composer's private names, mostly to keep its loop from waiting for the GPU."""

import atexit
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from composer import Callback, Engine, Event, State, Trainer, devices
from composer.loggers import LoggerDestination

from .transfers import Readout, send

# The attributes by which a user tells Composer how to shard and checkpoint a module.
WRAP_MARK, CHECKPOINT_MARK = "_fsdp_wrap", "_activation_checkpointing"


class _Uncopied(dict[str, object]):
    """Composer copies each microbatch for its training metrics, even when there are none."""

    def __deepcopy__(self, memo: object) -> "_Uncopied":
        return self


class _CountsOnHost:
    """Composer moves each of its counts to the device for a collective, and waits to read it back."""

    _device: torch.device

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def batch_to_device(self, batch: dict[str, object]) -> dict[str, object]:
        return _Uncopied(
            {name: send(x, self._device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
        )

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


def non_blocking_device(device: torch.device) -> devices.Device:
    """Returns a device for a `NonBlockingTrainer` with flat batches, no metrics and a "total" loss."""
    is_alone = not torch.distributed.is_initialized()
    if device.type != "cuda":
        return (DeviceCPU if is_alone else devices.DeviceCPU)()
    # Composer would turn TF32 on, and fp32 would then mean less here than under Lightning.
    return (DeviceGPU if is_alone else devices.DeviceGPU)(allow_tf32=False)


def syncs_every_step(state: State) -> bool:
    return not isinstance(state.device, _CountsOnHost)


class NonBlockingTrainer(Trainer):
    """Composer reads a step's loss for the optimizer, which waits for backward. Ours need no loss.

    It reads the loss again for its loggers, which waits for the update. On a `non_blocking_device` in a
    single process, that copy goes ahead of the update.
    """

    _sent_losses: dict[str, Readout]

    def _train_microbatches(
        self, microbatches: Sequence[object], losses: dict[str, torch.Tensor], *args: object, **kwargs: object
    ) -> torch.Tensor:
        is_alone = not syncs_every_step(self.state)
        if is_alone:
            losses.update({name: send(x, device_of(self.state)) for name, x in losses.items()})
        super()._train_microbatches(microbatches, losses, *args, **kwargs)
        self._sent_losses = {name: Readout(x) for name, x in losses.items() if is_alone}
        return torch.zeros((), device="cpu")

    def _train_batch(self, use_grad_scaling: bool) -> dict[str, torch.Tensor]:
        state = self.state
        if (
            syncs_every_step(state)
            or state.auto_microbatching
            or use_grad_scaling
            or not self._use_closures()
        ):
            losses = super()._train_batch(use_grad_scaling)
        else:  # Composer's own would walk all modules and read the allocator, for a retry that never comes.
            losses = {"loss/train/total": torch.zeros(1, device=device_of(state))}
            size = state.device_train_microbatch_size
            microbatches = self._train_data_spec.split_batch(state.batch, size)
            (optimizer,) = state.optimizers
            optimizer.step(closure=partial(self._train_microbatches, microbatches, losses))
            self.logger.log_metrics({"trainer/device_train_microbatch_size": size})
            self.first_train_batch_complete = True
        return losses | {name: sent.tensor() for name, sent in self._sent_losses.items()}

    def _train_loop(self) -> None:
        self.engine.run_event = _direct_events(self.engine)
        try:
            super()._train_loop()
        finally:
            del self.engine.run_event


def _direct_events(engine: Engine) -> Callable[[Event], object]:
    """A step has over a dozen events, and the engine takes its time over each callback that ignores one."""
    state, logger, run_event = engine.state, engine.logger, engine.run_event

    @cache
    def listeners(event: Event) -> list[Callback]:
        found = [
            callback
            for callback in state.callbacks
            for kind in [type(callback)]
            if kind.run_event is not Callback.run_event
            or getattr(kind, event.value) is not getattr(Callback, event.value)
        ]
        return sorted(found, key=lambda callback: isinstance(callback, LoggerDestination))

    def run(event: Event) -> object:
        if state.profiler is not None or any(x.match(event, state) for x in state.algorithms):
            return run_event(event)
        for callback in listeners(event):
            callback.run_event(event, state, logger)
        return {}

    return run


def device_of(state: State) -> torch.device:
    return state.device._device


def drop_exit_hook(trainer: Trainer) -> None:
    """Drops Composer's exit hook, which would keep the model on the card until the process ends."""
    atexit.unregister(trainer.engine._close)
