"""In a vision-language model, the text model is fused and images still get their gradients."""

import pytest
import torch
import transformers

from tests.accuracy import DEVICE
from tests.models import BEFORE_5, SIZES, VOCABULARY, assert_trains_alike, batch, pair
from tests.peaks import full_logits

IMAGE = VOCABULARY - 1
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
FAMILIES = {
    "llava": {"text_config": SIZES | {"model_type": "llama"}, "image_seq_length": 4},
    "gemma3": {"text_config": SIZES, "mm_tokens_per_image": 4},
}


def models(family):
    config = transformers.AutoConfig.for_model(
        family, vision_config=dict(VISION), image_token_index=IMAGE, **FAMILIES[family]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    for name, parameter in model.named_parameters():  # A bias on keys has no gradient but rounding noise.
        parameter.requires_grad_(not name.endswith("k_proj.bias"))
    return pair(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_an_image(family):
    reference, fused = models(family)
    assert fused.report.fused.keys() >= {"norm", "rope", "mlp", "loss"}
    inputs = batch((12, 9), prompt=6) | {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    inputs["input_ids"].clamp_(max=IMAGE - 1)[:, 1:5] = IMAGE
    if family == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    assert_trains_alike(reference, fused, inputs)
    with full_logits(VOCABULARY, 2 * 11) as built:
        fused(**inputs)
    assert not built or BEFORE_5  # Those picked rows by the mask, which takes real logits.


@pytest.mark.skipif(BEFORE_5, reason="the language model is a child of the wrapper itself")
def test_a_wrapper_builds_its_masks_before_the_host_waits(readouts):
    reference, fused = models("gemma3")
    inputs = batch()
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"].clamp_(max=IMAGE - 1))
    assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["block"] == 2
    seen = []
    fused.model.language_model.register_forward_pre_hook(lambda *_: seen.append(len(readouts)))
    readouts.clear()
    with pytest.warns(UserWarning, match="a hook"):
        fused(**inputs)
    assert seen == [0] and len(readouts) == 1
