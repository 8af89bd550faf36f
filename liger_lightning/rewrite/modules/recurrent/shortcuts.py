"""A probe runs without oneDNN, where PyTorch convolves each of thousands of channels in a call of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_NAMES = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class Shortcuts(TorchFunctionMode):
    """A plain depthwise `conv1d` becomes a sum over its taps."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.conv1d:
            given = dict(zip(_NAMES, args, strict=False)) | kwargs
            x, weight, bias = given["input"], given["weight"], given.get("bias")
            padding = given.get("padding", 0)
            is_plain = type(padding) is int and given.get("stride", 1) == given.get("dilation", 1) == 1
            if is_plain and x.ndim == 3 and x.shape[1] == len(weight) == given.get("groups"):
                x, taps = F.pad(x, (padding, padding)), weight.shape[2]
                length = x.shape[2] - taps + 1
                y = sum(x[..., tap : tap + length] * weight[..., tap] for tap in range(taps))
                return y if bias is None else y + bias[:, None]
        return func(*args, **kwargs)
