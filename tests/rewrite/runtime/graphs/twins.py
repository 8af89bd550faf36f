"""Narrow models, and pairs of them of which one is replayed. Without a GPU, a tape stands for the graphs."""

import copy

import pytest
import torch

from liger_lightning import apply
from liger_lightning.block import context
from liger_lightning.ops import _activation, _norm, _rope
from liger_lightning.rewrite.core.patch import rewrite_of
from liger_lightning.rewrite.runtime.graphs import capture, runner
from tests.accuracy import DEVICE
from tests.models import (
    assert_same,
    batch,
    loss_and_gradients,
    tiny,
)
from tests.rewrite.taped import TapedPool

# The interpreter is slow, so the loss is left to the model, and widths and rows are few.
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OPTIONS = {"backend": "triton", "loss": False}


@pytest.fixture(autouse=True)
def graphs_anywhere(monkeypatch):
    monkeypatch.setattr(capture, "GROUP_BYTES", 1)  # A piece for each layer.
    if DEVICE == "cpu":
        monkeypatch.setattr(runner, "Pool", TapedPool)
        backends = context.backends_for(torch.empty(0), "triton")._replace(  # For speed.
            norm=_norm.TorchNorm(), activation=_activation.TorchActivation(), rope=_rope.TorchRope()
        )
        monkeypatch.setattr(context, "_chosen", {(True, torch.device("cpu"), torch.float32): backends})


def narrow(family="llama", **settings):
    return tiny(family, **NARROW | settings)


def twins(model, **options):
    """One that runs eagerly, and one whose next training forward is a replay."""
    eager, replayed = copy.deepcopy(model), copy.deepcopy(model)
    eager.report = apply(eager, graphs=False, **OPTIONS | options)
    replayed.report = apply(replayed, graphs=True, **OPTIONS | options)
    replayed(**batch((3,)))
    return eager, replayed


def runner_of(model):
    return next(x.graphs for module in model.modules() if hasattr(x := rewrite_of(module), "graphs"))


def assert_alike(eager, replayed, inputs, layers=2):
    """`layers` is how many must have been replayed."""
    results = []
    for model in (replayed, eager):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, inputs))
    assert replayed.report.ran == eager.report.ran | ({"graphs": layers} if layers else {}), replayed.report
    assert_same(*results)
    return results[0]
