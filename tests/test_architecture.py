"""The example of docs/architecture.md, as the page has it."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from liger_lightning.rewrite.modules.registry import MIXERS
from tests.accuracy import DEVICE
from tests.models import VOCABULARY, assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny
from tests.rewrite.runtime.test_unpadding import packed

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()


class Shift(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share, self.out = share, nn.Linear(32, 32)

    def forward(self, hidden_states, **_):
        return self.out(hidden_states + self.share * F.pad(hidden_states, (0, 0, 1, -1))), None


class Clamped(Shift):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states.clamp(-20, 20))


def strategies(kind, share):
    """Returns the two models, and what runs the rewritten one's mixers."""
    model = tiny()
    for layer in model.model.layers:
        layer.self_attn = kind(share).to(DEVICE)
    reference, fused = pair(model)
    layers = fused.model.forward.rewrite.watched.plan.layers
    return reference, fused, {type(mixer.strategy).__name__ for layer in layers for mixer in layer.mixers}


@pytest.fixture
def example(monkeypatch):
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    monkeypatch.setitem(sys.modules, "token_shift", module := ModuleType("token_shift"))
    exec(code, vars(module))
    MIXERS.insert(0, module.TokenShift)
    yield
    MIXERS.remove(module.TokenShift)


def test_without_the_example_the_mixer_keeps_its_padding():
    assert strategies(Shift, 0.25)[2] == {"PaddedView"}


def test_the_example_skips_padding_and_parts_packed_examples(example):
    reference, fused, names = strategies(Shift, 0.5)
    assert names == {"TokenShift"}
    assert_trains_alike(reference, fused, batch())
    examples = [torch.randint(VOCABULARY, (1, length)).to(DEVICE) for length in (7, 9)]

    def alone(model):
        return sum(model(input_ids=x, labels=x, num_items_in_batch=14).loss for x in examples)

    row = packed([x[0].cpu() for x in examples])
    assert_same(loss_and_gradients(fused, row), loss_and_gradients(reference, alone))


def test_its_probe_declines_a_mixer_that_does_more(example):
    reference, fused, names = strategies(Clamped, 0.5)
    assert names == {"PaddedView"}
    assert_trains_alike(reference, fused, batch())
