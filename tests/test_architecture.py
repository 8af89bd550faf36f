"""The example of docs/architecture.md, as the page has it."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from liger_lightning.rewrite.modules.linear import readers as linears
from tests.block.test_block import with_lora
from tests.models import assert_trains_alike, batch, pair, tiny

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()


class Int8Linear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.to(x.dtype).T * self.scales


class Clamped(Int8Linear):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1))


def in_int8(kind):
    model = tiny()
    for module in model.model.layers.modules():
        if type(module) is nn.Linear:
            scales, module.__class__ = module.weight.detach().abs().amax(1) / 127, kind
            module.weight = nn.Parameter((module.weight / scales[:, None]).to(torch.int8), False)
            module.scales = nn.Parameter(scales, False)
    return model


def add_the_example(monkeypatch):
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    exec(code, names := {})
    readers = eval(re.search(r"`READERS = (.*?)`", PAGE)[1], vars(linears) | names)
    assert readers[:-1] == linears.READERS
    monkeypatch.setattr(linears, "READERS", readers)


@pytest.mark.parametrize(("adapted", "recompute"), [(False, "cheap"), (True, "full")])
def test_the_example_makes_blocks_that_train_alike(monkeypatch, adapted, recompute):
    model = with_lora(in_int8(Int8Linear)) if adapted else in_int8(Int8Linear)
    assert "block" not in pair(model)[1].report.fused
    add_the_example(monkeypatch)
    reference, fused = pair(model, recompute=recompute)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 2


def test_its_probe_declines_a_layer_that_does_more(monkeypatch):
    add_the_example(monkeypatch)
    reference, fused = pair(in_int8(Clamped))
    assert_trains_alike(reference, fused, batch())
    assert "block" not in fused.report.ran
