"""Weights are read before the wait for the batch only where nothing can change them before their layer."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from liger_lightning import apply
from liger_lightning.rewrite.modules.block import BranchPattern
from liger_lightning.rewrite.runtime import backbone
from tests.accuracy import DEVICE
from tests.compat.test_distributed import one_rank as one_rank
from tests.models import assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny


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


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:liger_lightning")
@pytest.mark.skipif(DEVICE != "cpu", reason="The group is gloo's.")
def test_fsdp1_hands_a_layer_its_weights_only_in_its_call(one_rank):
    plain, ours = pair(tiny("llama"))
    inputs, found = batch((5, 3)), []
    wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    for model in (plain, ours):
        model.model.layers = nn.ModuleList(map(wrap, model.model.layers))
        found.append(loss_and_gradients(wrap(model), inputs))
    assert_same(found[1], found[0])
    assert ours.report.ran["block"] == len(ours.model.layers)


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_accelerate_loads_a_whole_layer_only_in_its_call():
    hooks = pytest.importorskip("accelerate.hooks")
    (plain, ours), inputs = pair(tiny("llama")), batch((5, 3))
    for layer in ours.model.layers:
        weights = {name: x.cpu() for name, x in layer.state_dict().items()}
        hook = hooks.AlignDevicesHook(DEVICE, offload=True, weights_map=weights, place_submodules=True)
        hooks.add_hook_to_module(layer, hook)
    with torch.no_grad():
        assert_same({"loss": ours(**inputs).loss}, {"loss": plain(**inputs).loss})


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_selective_checkpoint_sees_the_same_operators_twice():
    """Reading one of GPT-2's weights transposes it."""
    plain, ours = pair(tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0))
    wrap = partial(checkpoint_wrapper, context_fn=partial(create_selective_checkpoint_contexts, []))
    for model in (plain, ours):
        model.transformer.h = nn.ModuleList(map(wrap, model.transformer.h))
    assert_trains_alike(plain, ours, batch((5, 3)) | {"use_cache": False})
    assert ours.report.ran["block"] == len(ours.transformer.h)
