"""The `Liger` callback for transformers' Trainer, and so for trainers built on it."""

from typing import Any

from transformers import TrainerCallback

from .rewrite.options import parse, takes_options
from .rewrite.report import Report
from .rewrite.session import Session

__all__ = ["Liger"]


class Liger(TrainerCallback):
    """Rewrites the Trainer's model onto fused kernels.

    Takes the keywords of `liger_lightning.Options`. `report` says what was fused, once the Trainer exists.
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        self._options = parse(options)
        self._session: Session | None = None

    @property
    def report(self) -> Report | None:
        return None if self._session is None else self._session.report

    def _start(self, args: Any, state: Any, model: Any) -> Session:
        if self._session is None or not self._session.holds(model):
            self._session = Session(model, self._options, args.device)
            if state.is_world_process_zero:
                self._session.announce()
        return self._session

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        # Later, accelerate wraps the forward for mixed precision, and `evaluate` has no hook before it runs.
        self._start(args, state, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._start(args, state, model).before_training()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._session is not None
        self._session.after_step(state.is_world_process_zero)
