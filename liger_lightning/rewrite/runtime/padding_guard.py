"""Pad positions are handed back as zeros. A gradient that arrives at one shows that something has read it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._compat.tensors import after_this_backward


def guard(padded: Tensor, index: Tensor, rows: int, on_gradient: Callable[[], None]) -> Tensor:
    """Returns `padded`, which now calls `on_gradient` if a gradient reaches a pad position.

    `padded` has `rows` positions in its leading dimensions, of which those at `index` are real.
    """
    if padded.requires_grad:
        padded.register_hook(partial(_check, index, rows, on_gradient))
    return padded


def _check(index: Tensor, rows: int, on_gradient: Callable[[], None], grad: Tensor | None) -> None:
    if grad is None:
        return
    # A NaN is an overflow under a loss scale, and not a reading.
    sizes = torch.linalg.vector_norm(grad.detach().reshape(rows, -1), torch.inf, 1)
    reached = (sizes.index_fill_(0, index, 0) > 0).any()
    if not reached.is_cuda:
        if reached:
            on_gradient()
        return
    on_host, copied = reached.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(reached.device))

    def look() -> None:
        copied.synchronize()  # The whole backward pass is queued behind it, so the card stays busy.
        if on_host:
            on_gradient()

    after_this_backward(look)
