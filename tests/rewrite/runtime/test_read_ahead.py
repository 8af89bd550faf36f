"""Weights are read before the wait for the batch only where nothing can change them before their layer."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from liger_lightning import apply
from liger_lightning.rewrite.modules.block import BranchPattern
from liger_lightning.rewrite.runtime import backbone
from tests.models import assert_same, batch, loss_and_gradients, tiny


def test_each_branch_is_read_once_and_before_the_wait(monkeypatch):
    model, events = tiny("llama"), []
    report = apply(model)
    model(**batch((5, 3)))
    weights, batch_of = BranchPattern.weights, backbone.batch_of
    monkeypatch.setattr(BranchPattern, "weights", lambda *args: events.append("read") or weights(*args))
    monkeypatch.setattr(backbone, "batch_of", lambda *args: events.append("wait") or batch_of(*args))
    model(**batch((5, 3)))
    assert events == ["read"] * 2 * report.ran["block"] + ["wait"]


def replace_a_weight(model):
    last = model.model.layers[-1].mlp.down_proj
    last.weight = nn.Parameter(last.weight.detach() * 2)


def by_a_hook_on(name):
    def arrange(model):
        model.get_submodule(name).register_forward_hook(lambda *_: replace_a_weight(model))

    return arrange


def by_a_subclass(model):
    class Embedding(nn.Embedding):
        def forward(self, tokens):
            if self is model.model.embed_tokens and torch.is_grad_enabled():
                replace_a_weight(model)
            return super().forward(tokens)

    model.model.embed_tokens.__class__ = Embedding


def by_a_checkpoint_function(model):
    def function(layer, *args):
        replace_a_weight(model)
        return checkpoint(layer, *args, use_reentrant=False)

    model.gradient_checkpointing_enable()
    model.model.layers[0]._gradient_checkpointing_func = function


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize(
    "arrange",
    [
        by_a_hook_on("model.embed_tokens"),
        by_a_hook_on("model.layers.0"),
        by_a_subclass,
        by_a_checkpoint_function,
    ],
    ids=["embedding's hook", "layer's hook", "subclass", "checkpoint function"],
)
def test_a_weight_that_is_replaced_during_the_forward_is_the_one_that_trains(arrange):
    plain = tiny("llama").train()
    ours, inputs = copy.deepcopy(plain), batch((5, 5))
    apply(ours, unpad="always")
    for model in (plain, ours):
        arrange(model)
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(plain, inputs))
