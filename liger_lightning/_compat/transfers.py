"""Copies tensors between the host and a GPU without stalling either."""

from typing import Any

import torch
from torch import Tensor


def send(x: Any, device: torch.device) -> Any:
    if x is None or device.type != "cuda" or x.is_cuda:
        return x if x is None else x.to(device)
    return x.pin_memory().to(device, non_blocking=True)


class Readout:
    """This is a tensor on its way to the host. Reading it waits only for the work queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived = None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(tensor.device))
        else:
            self._host = tensor.cpu()

    def tensor(self) -> Tensor:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._host

    def arrived(self) -> Tensor:
        """Returns the tensor with no wait. The caller must have read one that was queued later."""
        return self._host

    def read(self) -> Any:
        return self.tensor().tolist()
