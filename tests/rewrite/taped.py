"""CUDA graphs for a CPU: a tape of the operators and kernels that ran, replayed on the same tensors.

As with a real graph, no Python runs in a replay, and a capture leaves no results behind.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from liger_lightning.kernels import launch


def memory_of(x):
    return x.untyped_storage().data_ptr()


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {memory_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        new = [
            x.detach() if isinstance(x, torch.Tensor) and memory_of(x) not in given else None
            for x in tree_leaves(result)
        ]
        self.made += [x for x in new if x is not None]
        is_idle = "empty" in func.__name__ or not (func._schema.is_mutable or any(x is not None for x in new))
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))

        def again():
            for out, value in zip(new, tree_leaves(func(*args, **kwargs)), strict=True):
                if out is not None:
                    out.copy_(value)

        self.steps += [] if is_idle else [again]
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()


class TapedPool:
    bytes = 0

    def __init__(self, device):
        self.made = []

    @staticmethod
    def serves(device):
        return True

    @contextmanager
    def capture(self):
        tape, run = Tape(), launch._run

        def taped(kernel, grid, args, constants):
            with _disable_current_modes():
                args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
            tape.steps.append(lambda: run(kernel, grid, args, constants))

        launch._run = taped
        try:
            with tape:
                yield tape.replay
        finally:
            launch._run = run
        for x in tape.made:  # Nothing has really run yet.
            x.data.fill_(float("nan") if x.is_floating_point() else 0)

    outside = staticmethod(_disable_current_modes)

    def grow_to(self, size):
        pass

    @staticmethod
    def lent(x):
        return x.data
