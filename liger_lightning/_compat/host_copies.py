"""A batch that a recipe sends to the device keeps its copy on the host, so reading it waits for nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .tensors import version_of
from .transfers import send

_MARK = "_liger_on_host"


def send_batch(batch: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Returns the batch on the device. No user's code may hold it, as a change by `.data` goes unseen."""
    sent = {name: send(x, device) for name, x in batch.items()}
    for x, there in zip(batch.values(), sent.values(), strict=True):
        if there is not x and not there.is_inference():
            vars(there)[_MARK] = x, version_of(there)
    return sent


def on_host(*tensors: Any) -> tuple[Any, ...]:
    """Returns their copies if each that is not None has one that still holds, and otherwise themselves."""
    copies = []
    for x in tensors:
        copy, version = getattr(x, _MARK, (None, None))
        if x is not None and (copy is None or version != version_of(x)):
            return tensors
        copies.append(copy)
    return tuple(copies)
