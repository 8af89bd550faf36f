"""This module types what we read of bitsandbytes' packed weights, since that library may be missing."""

from typing import Protocol

import torch
from torch import Tensor


class QuantState(Protocol):
    """This is a weight's `quant_state`. With `state2`, the scales in `absmax` are packed in their turn."""

    shape: torch.Size
    dtype: torch.dtype
    blocksize: int
    code: Tensor
    absmax: Tensor
    offset: Tensor
    state2: "QuantState | None"
