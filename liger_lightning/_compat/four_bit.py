"""This module types what we read of bitsandbytes' packed weights, since that library may be missing."""

from typing import Protocol

import torch
from torch import Tensor, nn

from .modules import parameters_of


class QuantState(Protocol):
    """This is a weight's `quant_state`. With `state2`, the scales in `absmax` are packed in their turn."""

    shape: torch.Size
    dtype: torch.dtype
    blocksize: int
    quant_type: str
    code: Tensor
    absmax: Tensor
    offset: Tensor
    state2: "QuantState | None"


def is_packed(weight: object) -> bool:
    return getattr(weight, "quant_state", None) is not None


def state_of(layer: nn.Module) -> QuantState | None:
    """Returns a 4-bit layer's scales. The layer keeps them too, for when FSDP replaces its weight."""
    return getattr(parameters_of(layer).get("weight"), "quant_state", None) or vars(layer).get("quant_state")
