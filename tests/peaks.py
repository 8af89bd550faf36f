"""See whether full logits are ever computed."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


@contextmanager
def full_logits(classes, rows):
    """Collects the shape of each product that makes at least `rows` rows of `classes` values."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # Let a tensor subclass run, so that what it does in turn is seen.
            if set(types) - {torch.Tensor, torch.nn.Parameter}:
                return NotImplemented
            result = func(*args, **(kwargs or {}))
            is_product = func.overloadpacket in (aten.mm, aten.addmm, aten.linear, aten.matmul)
            if is_product and result.shape[-1] == classes and result.numel() >= rows * classes:
                seen.append(result.shape)
            return result

    with Watch():
        yield seen
