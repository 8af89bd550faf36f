"""Run as a program, outside the interpreter: builds Hopper's attention kernels, with no GPU.

Prints the assembler's reports, and a line for each build with its bytes of shared memory.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from liger_lightning.kernels import attention_hopper, launch


def build(kernel, grid, args, constants):
    print("built", kernel.fn.__name__, kernel.warmup(*args, grid=grid, **constants).metadata.shared)


if __name__ == "__main__":
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(card)
    launch._run, bounds = build, torch.tensor([0, 4], dtype=torch.int32)
    for size in attention_hopper.FORWARD_BLOCKS:
        q, k = (torch.zeros(4, heads, size, dtype=torch.bfloat16) for heads in (4, 2))
        attention_hopper.backward(q, q, k, k, *attention_hopper.forward(q, k, k, bounds, 0.1), bounds, 0.1)
