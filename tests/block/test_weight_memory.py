"""The memory model counts the state that the optimizer will really hold."""

import gc
import weakref

import pytest
import torch
from torch import nn

from liger_lightning.block.weight_memory import WeightMemory
from liger_lightning.optim import AdamW


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_state_that_is_announced_is_made(dtype, bits):
    weights = [nn.Parameter(torch.zeros(640, dtype=dtype), requires_grad=trains) for trains in (True, False)]
    optimizer = AdamW(weights, state_bits=bits)
    announced = WeightMemory().coming_state(weights)
    weights[0].grad = torch.ones_like(weights[0])
    optimizer.step()
    assert announced == sum(x.nbytes for x in optimizer.state[weights[0]].values() if x.ndim)
    assert WeightMemory().coming_state(weights) == 0 and not weakref.getweakrefs(weights[0])
    del optimizer
    gc.collect()
    assert WeightMemory().coming_state(weights) == 2 * weights[0].nbytes
