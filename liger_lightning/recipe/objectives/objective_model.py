"""Defines the module that holds a model for an objective, beside any parts that the objective adds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.training import switch_adapters
from ...rewrite.runtime.head_inputs import HeadInputs, head_inputs
from ..data.feed import IGNORED, Batch, processor_inputs
from ..model.models import LanguageModel

T = TypeVar("T")


class ObjectiveModel(nn.Module):
    """This is the root of FSDP's units.

    A whole loss runs inside its call, where the heads' weights are gathered.
    """

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[["ObjectiveModel"], T]) -> T:
        # Tensors come inside `compute`, since FSDP would round arguments to its own precision.
        return compute(self)

    def read(self, batch: Batch) -> tuple[HeadInputs, Tensor]:
        """Returns what the head is given, and each position's target."""
        target = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return head_inputs(self.model, ids, mask, target, **processor_inputs(batch)), target

    @contextmanager
    def at_rest(self, adapters: bool = True) -> Iterator[None]:
        """Turns gradients, dropout and noise off while it is open, and the adapters too unless `adapters`."""
        modes = {module: module.training for module in self.model.modules()}
        switched: list[Any] = [] if adapters else [m for m in modes if hasattr(m, "disable_adapters")]
        switched = [module for module in switched if module.disable_adapters is False]
        try:
            for module in modes:
                module.training = False
            for module in switched:
                switch_adapters(module, on=False)
            if not adapters and not (switched and all(module.disable_adapters for module in switched)):
                raise RuntimeError("This peft's adapters cannot be turned off. Use objective.reference=copy.")
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for module in switched:
                switch_adapters(module, on=True)
            # Autocast would hand a later forward the weights that it cast here, which have no gradient.
            torch.clear_autocast_cache()
