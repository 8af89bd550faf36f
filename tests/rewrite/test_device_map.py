"""Under accelerate's hooks for a `device_map`, layers run as blocks unless they are offloaded or split."""

import copy

import pytest
import torch

import liger_lightning
from tests.accuracy import DEVICE
from tests.models import VOCABULARY, assert_same, assert_trains_alike, batch, loss_and_gradients, tiny
from tests.peaks import full_logits

accelerate, peft = map(pytest.importorskip, ("accelerate", "peft"))


PARTS = ["lm_head", *(f"model.{x}" for x in ("embed_tokens", "rotary_emb", "norm", "layers.0", "layers.1"))]


def with_hooks(model, **devices):
    """Hooks the model as `dispatch_model` does when it spreads one over several cards."""
    devices = dict.fromkeys(["", *PARTS], DEVICE) | devices
    # If the root were among these, every module would send its inputs to the root's device.
    accelerate.hooks.attach_align_device_hook_on_blocks(model, devices, offload=dict.fromkeys(PARTS, False))
    return model


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(("family", "adapt"), [("qwen3", lambda model: model), ("llama", with_lora)])
def test_hooked_layers_run_as_blocks(family, adapt):
    model = tiny(family)
    reference, fused = adapt(copy.deepcopy(model)), adapt(with_hooks(model))
    report = liger_lightning.apply(fused, strict=True)
    assert_trains_alike(reference, fused, batch())
    assert report.ran["block"] == 2 and report.ran["loss"] == 1


@pytest.mark.parametrize("is_tied", [False, True])
def test_offloaded_layers_run_their_own_code(is_tied, tmp_path):
    reference = tiny("qwen3", tie_word_embeddings=is_tied).requires_grad_(False)
    reference.model.layers[0].requires_grad_()
    devices = dict.fromkeys(PARTS, 0 if DEVICE == "cuda" else DEVICE)
    devices |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    fused = accelerate.dispatch_model(copy.deepcopy(reference), devices, offload_dir=tmp_path)
    report, inputs = liger_lightning.apply(fused), batch()
    assert_trains_alike(reference, fused, inputs)
    assert report.ran["block"] == 1 and report.ran["loss"] == 1
    assert "offloaded" in dict(report.skipped)["model.layers.1"]
    assert fused.model.layers[1].mlp.up_proj.weight.is_meta
    torch.testing.assert_close(*(x(**inputs).logits + 0 for x in (fused, reference)), rtol=1e-4, atol=1e-4)


class Doubles(accelerate.hooks.AlignDevicesHook):
    def post_forward(self, module, output):
        return 2 * output


def test_a_hook_that_does_more_than_move_inputs_still_runs():
    reference = tiny()
    fused = with_hooks(copy.deepcopy(reference))
    for model in (reference, fused):
        accelerate.hooks.add_hook_to_module(model.model.layers[0].mlp.up_proj, Doubles(DEVICE))
    report = liger_lightning.apply(fused)
    assert_trains_alike(reference, fused, batch())
    assert report.ran["block"] == 1


def test_a_layer_on_two_devices_is_no_block():
    model = with_hooks(tiny())
    accelerate.hooks.add_hook_to_module(
        model.model.layers[1].mlp.up_proj, accelerate.hooks.AlignDevicesHook("meta")
    )
    report = liger_lightning.apply(model)
    assert report.fused["block"] == 1 and "device of its own" in dict(report.skipped)["model.layers.1"]


def test_logits_that_are_sent_to_another_card_are_not_built():
    """The meta device stands for that card."""
    liger_lightning.apply(model := tiny())
    with full_logits(VOCABULARY, 3 * 11) as built:
        output = model(**batch())
        moved = accelerate.utils.send_to_device(output, "meta").logits
    assert not built and moved.is_meta and moved.shape == (3, 12, VOCABULARY) and moved.built is None


@pytest.mark.gpu
def test_layers_on_two_devices():
    """The host stands for a second card. It has the last layer and the head."""
    reference, inputs = tiny(), batch()
    later = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cpu")
    fused = with_hooks(copy.deepcopy(reference), **later)
    report = liger_lightning.apply(fused)
    found = {name: x.to(DEVICE) for name, x in loss_and_gradients(fused, inputs).items()}
    assert_same(found, loss_and_gradients(reference, inputs), 1e-4)
    assert report.ran["block"] == 2
    logits = fused(**inputs).logits
    assert logits.is_cuda and logits.built is None
    torch.testing.assert_close(logits + 0, reference(**inputs).logits, rtol=1e-3, atol=1e-3)
