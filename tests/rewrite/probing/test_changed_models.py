"""Models that people have touched, before or after the rewrite, train as the original does."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama

from liger_lightning import apply, revert
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import assert_same, batch, loss_and_gradients, tiny

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")


def assert_as_original(model, inputs):
    ours = loss_and_gradients(model, inputs)
    revert(model)
    assert_same(ours, loss_and_gradients(model, inputs))


class Doubled(llama.LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


class ScaledByBuffer(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * self.gain


class OtherInEval(llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        y, weights = super().forward(*args, **kwargs)
        return y if self.training else -y, weights


def replace_a_child(model, patch):
    model.model.layers[1].mlp = Doubled(model.config).to(DEVICE)


def change_a_class(model, patch):
    model.model.layers[0].mlp.__class__ = Doubled


def replace_an_activation(model, patch):
    model.model.layers[0].mlp.act_fn = nn.Tanh()


def change_a_setting(model, patch):
    model.model.layers[0].self_attn.scaling, model.model.norm.variance_epsilon = 0.9, 0.05


def replace_a_global(model, patch):
    patch.setattr(llama, "rotate_half", lambda x: x.flip(-1))


def replace_a_method(model, patch):
    patch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: F.layer_norm(x, x.shape[-1:]) * self.weight)


def replace_linears_forward(model, patch):
    patch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight).tanh())


def replace_an_instances_forward(model, patch):
    linear = model.model.layers[1].self_attn.k_proj
    linear.forward = lambda x: 3 * F.linear(x, linear.weight)


def add_a_hook(model, patch):
    model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, y: y + y.mean(1, keepdim=True))


def drop_a_layer(model, patch):
    del model.model.layers[0]


CHANGES = [replace_a_child, change_a_class, replace_an_activation, change_a_setting, replace_a_global]
CHANGES += [replace_a_method, replace_linears_forward, replace_an_instances_forward, add_a_hook, drop_a_layer]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before apply", "after apply", "after a step"])
def test_a_change(change, when, monkeypatch):
    model, inputs = tiny(), batch()
    before = model(**inputs).loss
    if when != "before apply":
        apply(model)
    if when == "after a step":
        loss_and_gradients(model, inputs)
    change(model, monkeypatch)
    if when == "before apply":
        apply(model)
    assert_as_original(model, inputs)
    assert not torch.allclose(model(**inputs).loss, before), "the change changed nothing"


def test_a_change_is_warned_of_once():
    model = tiny()
    apply(model)
    change_a_setting(model, None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            loss_and_gradients(model, batch())
    assert sum("changed since the rewrite" in str(warning.message) for warning in caught) == 1


def test_a_buffer_is_read_and_eval_mode_is_followed():
    model = tiny()
    layer = model.model.layers[0]
    layer.input_layernorm.__class__, layer.self_attn.__class__ = ScaledByBuffer, OtherInEval
    layer.input_layernorm.register_buffer("gain", torch.ones((), device=DEVICE))
    assert "holds gain" in str(apply(model))
    layer.input_layernorm.gain.fill_(0.3)
    assert_as_original(model.eval(), batch())


def test_a_module_that_keeps_something_still_keeps_it():
    kept = []

    class Keeps(llama.LlamaMLP):
        def forward(self, x):
            kept.append(x.shape)
            return super().forward(x)

    model = tiny()
    model.model.layers[0].mlp.__class__ = Keeps
    assert "uses `kept`, which may hold state" in str(apply(model))
    model(**batch())
    assert kept == [(3, 12, 32)]


def test_a_global_hook():
    model = tiny()
    apply(model)
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: (args[0] * 0.8,) if isinstance(module, llama.LlamaMLP) else None
    ):
        assert_as_original(model, batch())


def test_a_lora_class_is_probed(monkeypatch):
    model = with_lora(tiny())
    apply(model)
    loss_and_gradients(model, batch())
    kind = type(model.base_model.model.model.layers[0].mlp.up_proj)
    monkeypatch.setattr(
        kind, "forward", lambda self, x, forward=kind.forward: forward(self, x).clamp(max=0.5)
    )
    assert_as_original(model, batch())


def test_a_window_in_the_decoders_own_config():
    model = tiny("mistral", sliding_window=20)
    model.config = copy.deepcopy(model.config)
    model.config.sliding_window = None
    assert apply(model).fused["block"] == 2
    assert_as_original(model, batch((50, 33)))


def test_a_subclass_sees_its_own_mask():
    class ReadsItsMask(llama.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, **options):
            output = super().forward(input_ids, attention_mask, labels=labels, **options)
            output["loss"] = output.loss * attention_mask.float().mean()
            return output

    model = tiny()
    model.__class__ = ReadsItsMask
    apply(model)
    assert_as_original(model, batch())


def test_a_replica_uses_its_own_weights():
    """Made as DataParallel makes them: shallow copies whose weights are other tensors."""
    model, other, inputs = tiny(), tiny(), batch()
    apply(model)
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(copies.items(), other.modules(), strict=True):
        replica._modules.update({name: copies[child] for name, child in module.named_children()})
        for name, weight in source.named_parameters(recurse=False):
            setattr(replica, name, weight * 1)
        for name in module._parameters.keys() - dict(source.named_parameters(recurse=False)).keys():
            replica._parameters[name] = None
    with pytest.warns(UserWarning, match="DataParallel's replicas"):
        torch.testing.assert_close(copies[model](**inputs).loss, other(**inputs).loss)


@pytest.mark.parametrize("options", [{}, {"recompute": "auto"}, {"block": False}], ids=str)
def test_del_frees_the_weights_at_once(options):
    model = tiny(tie_word_embeddings=True)
    report = apply(model, **options)
    loss_and_gradients(model, batch())
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert report.ran and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
