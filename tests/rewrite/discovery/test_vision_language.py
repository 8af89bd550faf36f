"""In a vision-language model, the text model is fused and images still get their gradients."""

import pytest
import torch
import transformers

from tests.accuracy import DEVICE
from tests.models import (
    BEFORE_5,
    SIZES,
    VOCABULARY,
    assert_same,
    assert_trains_alike,
    batch,
    loss_and_gradients,
    pair,
)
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


def qwen(family, **text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower |= {"patch_size": 2, "temporal_patch_size": 1, "fullatt_block_indexes": [0], "window_size": 8}
    tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text = SIZES | {"rope_parameters": rope} | text
    tower["out_hidden_size"] = text["hidden_size"]
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=IMAGE
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def with_a_picture(before, after):
    """An example whose picture has four tokens, with its positions on four axes."""
    tokens = torch.randint(3, IMAGE, (1, before + 4 + after))
    tokens[0, before : before + 4] = IMAGE
    in_the_picture = before + torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
    text = torch.arange(before + 2 + after).expand(3, -1)
    three = torch.cat([text[:, :before], in_the_picture, text[:, before + 2 :]], 1)
    example = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(torch.arange(tokens.shape[1]) < before + 4, -100),
        "position_ids": torch.cat([torch.arange(tokens.shape[1])[None], three])[:, None],
        "pixel_values": torch.randn(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    return {name: x.to(DEVICE) for name, x in example.items()}


@pytest.mark.skipif(BEFORE_5, reason="its configs are laid out otherwise")
@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_packed_examples_with_pictures_are_as_if_alone(family, axes):
    (reference, fused), examples = pair(qwen(family)), [with_a_picture(2, 5), with_a_picture(0, 3)]
    for example in examples:
        example["position_ids"] = example["position_ids"][-axes:]
    axis = {"input_ids": 1, "labels": 1, "position_ids": 2}
    row = {name: torch.cat([x[name] for x in examples], axis.get(name, 0)) for name in examples[0]}

    def alone(model):
        return sum(
            model(**x, use_cache=False).loss * share
            for x, share in zip(examples, (5 / 8, 3 / 8), strict=True)
        )

    assert_same(loss_and_gradients(fused, row), loss_and_gradients(reference, alone), 1e-4)
    assert fused.report.ran["block"] == 2


@pytest.mark.skipif(BEFORE_5, reason="its configs are laid out otherwise")
def test_a_pictures_features_may_have_the_packed_batchs_shape():
    """The batch has four rows of 32 tokens, and the picture four features of width 32."""
    (reference, fused), text = pair(qwen("qwen3_vl")), torch.randint(3, IMAGE, (7, 16), device=DEVICE)
    first, columns = with_a_picture(2, 10), torch.arange(16, device=DEVICE)
    apart = first | {
        "input_ids": torch.cat([first["input_ids"], text]),
        "labels": torch.cat([first["labels"], text.masked_fill(columns == 0, -100)]),
        "position_ids": torch.cat([first["position_ids"], columns.expand(4, 7, 16)], 1),
    }
    rows = {
        name: x.reshape(*x.shape[:-2], 4, 32) if x.shape[-2:] == (8, 16) else x for name, x in apart.items()
    }
    assert_same(loss_and_gradients(fused, rows), loss_and_gradients(reference, apart), 1e-4)
