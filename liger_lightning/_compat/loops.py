"""Reads from the call stack how a backward pass was started, which no hook of torch's or a trainer's tells.

It relies on the names of a few functions and of their arguments.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor


@dataclass
class Loop:
    """This is what the code round a backward pass does. A text names the setting that asks for it."""

    keeps_graph: bool = False
    is_nested: bool = False
    loss_is_a_product: bool = False
    may_clip: bool = False
    accumulates: str | None = None
    clips: str | None = None


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def after_backward(action: Callable[[], None]) -> None:
    """Runs `action` as the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def has_active_scaler() -> bool:
    """Returns whether some GradScaler has scaled a loss. It is a slow search."""

    def search() -> bool:
        scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
        return any(getattr(x, "_scale", None) is not None for x in scalers)

    if not search():
        return False
    gc.collect()  # It may be left over from an earlier run.
    return search()


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_backward(frame: FrameType) -> bool:
    return frame.f_code is torch.autograd.backward.__code__


def running_loop() -> Loop:
    """Describes the loop. Call it from a hook of the backward pass."""
    loop, frames = Loop(), list(_stack(sys._getframe(1)))
    if not any(frame.f_code.co_name == "_engine_run_backward" for frame in frames):
        # A GPU's hooks run on a thread of their own, while the caller's waits.
        others = (list(_stack(x)) for own, x in sys._current_frames().items() if own != threading.get_ident())
        frames = next((stack for stack in others if any(map(_is_backward, stack))), [])
    caller = None
    for frame in frames:
        package, name = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if _is_backward(frame):
            _read_call(loop, frame)
        elif package == "torch":
            loop.is_nested |= name == "apply" and frame.f_globals["__name__"] == "torch.autograd.function"
        elif reader := _READERS.get((package, name)):
            reader(loop, frame)
        elif caller is None and package != "liger_lightning":
            caller = frame
    loop.may_clip = bool(caller and {"clip_grad_norm_", "clip_grad_value_"} & {*caller.f_code.co_names})
    return loop


def _read_call(loop: Loop, frame: FrameType) -> None:
    given = frame.f_locals
    losses = [given["tensors"]] if isinstance(given["tensors"], Tensor) else given["tensors"]
    loop.keeps_graph |= bool(given["retain_graph"])
    loop.loss_is_a_product |= any(
        type(getattr(x, "grad_fn", None)).__name__ == "MulBackward0" for x in losses
    )


def _read_lightning(loop: Loop, frame: FrameType) -> None:
    trainer = frame.f_locals["self"]
    if trainer.accumulate_grad_batches > 1:
        loop.accumulates = "accumulate_grad_batches"
    if trainer.gradient_clip_val:
        loop.clips = "gradient_clip_val"


def _read_composer(loop: Loop, frame: FrameType) -> None:
    state = frame.f_locals["self"].state
    if state.auto_microbatching or len(frame.f_locals["microbatches"]) > 1:
        loop.accumulates = "device_train_microbatch_size"
    if any(type(algorithm).__name__ == "GradientClipping" for algorithm in state.algorithms):
        loop.clips = "GradientClipping"


def _read_transformers(loop: Loop, frame: FrameType) -> None:
    arguments = frame.f_locals["self"].args
    if arguments.gradient_accumulation_steps > 1:
        loop.accumulates = "gradient_accumulation_steps"
    if arguments.max_grad_norm:
        loop.clips = "max_grad_norm in TrainingArguments"


_READERS = {
    ("lightning", "_fit_impl"): _read_lightning,
    ("pytorch_lightning", "_fit_impl"): _read_lightning,
    ("composer", "_train_microbatches"): _read_composer,
    ("transformers", "training_step"): _read_transformers,
}
