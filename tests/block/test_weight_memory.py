"""`recompute="auto"` counts the state and gradients that the optimizer will really hold."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from liger_lightning.block.weight_memory import WeightMemory
from liger_lightning.optim import AdamW
from liger_lightning.rewrite.runtime import recompute
from tests.models import tiny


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


def test_auto_recomputes_less_for_each_option(monkeypatch):
    model = tiny(num_hidden_layers=8)
    layers, size = model.model.layers, sum(x.nbytes for x in model.parameters())
    segments = SimpleNamespace(lengths=[4], attended=[4], shares=None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: -recompute.head_bytes(model))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)

    def recomputes(free, **options):
        """`free` is the card's room, in units of the weights' size."""
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * size, free * size))
        optimizer, planner = (
            AdamW(model.parameters(), **options),
            recompute.RecomputePlanner(model.model, layers),
        )
        levels = planner.levels(model, layers, [True] * 8, segments, torch.device("cuda"))
        assert not optimizer.state
        return set(levels) != {"none"}

    assert not recomputes(4) and recomputes(2.5)
    assert not recomputes(2.5, state_bits=8) and recomputes(1.3, state_bits=8)
    assert not recomputes(1.3, state_bits=8, in_backward=True) and recomputes(
        0.7, state_bits=8, in_backward=True
    )
