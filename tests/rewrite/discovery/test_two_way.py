"""Where an image's tokens see each other both ways, the layers still run as blocks on real tokens."""

import numpy as np
import pytest
import torch
import transformers

from liger_lightning.rewrite.core.batch_info import BatchInfo
from liger_lightning.rewrite.core.masks import GivenMasks
from liger_lightning.rewrite.core.patch import rewrite_of
from liger_lightning.rewrite.modules.own_code import PaddedView
from tests.accuracy import DEVICE, assert_accurate
from tests.models import (
    BEFORE_5,
    SIZES,
    assert_same,
    assert_trains_alike,
    batch,
    loss_and_gradients,
    pair,
    tiny,
)
from tests.rewrite.discovery.test_vision_language import IMAGE, VISION

pytestmark = pytest.mark.skipif(BEFORE_5, reason="its wrappers build other masks")
# The window is shorter than an image.
GEMMA = SIZES | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
SETTINGS = {
    "gemma3": {"text_config": GEMMA, "mm_tokens_per_image": 4},
    "paligemma": {"text_config": SIZES | {"model_type": "gemma"}, "projection_dim": 32},
}


def model_of(family, text=None, **options):
    vision = VISION | {"projection_dim": 32, "vision_use_head": False}
    settings = SETTINGS[family] | {"text_config": SETTINGS[family]["text_config"] | (text or {})}
    config = transformers.AutoConfig.for_model(
        family, vision_config=vision, image_token_index=IMAGE, **settings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, **options).to(DEVICE).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.model.vision_tower.requires_grad_(False)
    return model


def with_images(family, side="right"):
    """Gemma 3's images each see themselves, and PaliGemma's see the whole prompt."""
    inputs = batch((16, 8, 11), side, prompt=6)
    tokens, places = inputs["input_ids"].clamp_(max=IMAGE - 1), inputs["attention_mask"].cumsum(1)
    is_image = (places > 1) & (places < 6)
    if family == "gemma3":
        is_image[0, 8:12], is_image[1] = True, False
    tokens[is_image] = IMAGE
    types = is_image if family == "gemma3" else places > 6
    return inputs | {"token_type_ids": types.long(), "pixel_values": torch.randn(3, 3, 8, 8, device=DEVICE)}


@pytest.fixture
def never_padded(monkeypatch):
    """Call it after the rewrite, whose probes may put padding back."""
    return lambda: monkeypatch.setattr(PaddedView, "run", None)


@pytest.mark.parametrize(
    ("family", "side", "attention", "options"),
    [
        ("gemma3", "right", "sdpa", {}),
        ("gemma3", "left", "eager", {"recompute": "full"}),
        ("gemma3", "right", "sdpa", {"block": False}),
        ("paligemma", "left", "sdpa", {}),
    ],
)
def test_it_trains_alike_without_padding(family, side, attention, options, never_padded):
    reference, fused = pair(model_of(family, attn_implementation=attention), **options)
    never_padded()
    assert_trains_alike(reference, fused, with_images(family, side))
    assert fused.report.ran.get("block") == (2 if options.get("block", True) else None)


def test_under_a_reentrant_checkpoint(never_padded):
    (reference, fused), inputs = pair(model_of("gemma3")), with_images("gemma3")
    fused.gradient_checkpointing_enable({"use_reentrant": True})
    never_padded()
    assert_trains_alike(reference, fused, inputs)


def test_attention_that_is_two_way_without_a_mask_runs_its_own_code_there():
    (reference, fused), inputs = pair(model_of("paligemma")), batch((7, 7))
    inputs["input_ids"].clamp_(max=IMAGE - 1)
    assert_trains_alike(reference, fused, inputs)
    assert "block" not in fused.report.ran


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_half_precision_takes_our_kernel(graphs, launches):
    (reference, fused), inputs = pair(model_of("gemma3"), graphs=graphs), with_images("gemma3")
    truth, plain = (loss_and_gradients(reference, inputs, dtype) for dtype in (None, torch.bfloat16))
    ours = [loss_and_gradients(fused, inputs, torch.bfloat16) for _ in range(2)][1]
    assert launches.count("_attention_forward_kernel") == 8 and ("graphs" in fused.report.ran) == graphs
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name].double(), name, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "settings", "takes_spans"),
    [("llama", {}, True), ("mpt", {}, False), ("gpt_neo", {"attention_types": [[["global"], 2]]}, False)],
)
def test_only_attention_that_follows_such_a_mask_takes_spans(family, settings, takes_spans):
    """MPT has ALiBi, and GPT-Neo is causal whatever its mask says."""
    plan = rewrite_of(pair(tiny(family, **settings))[1].base_model).watched.plan
    assert {layer.takes_spans for layer in plan.layers} == {takes_spans}


def test_a_mask_has_spans_only_if_all_of_it_fits_them():
    real, device = np.array([[False, True, True, True, True, True]]), torch.device(DEVICE)
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool, device=device).tril()
    mask[..., 2:5, 2:5], mask[..., 0] = True, False
    masks = GivenMasks(BatchInfo.of_rows(real), device)
    assert masks.spans_of(mask, None, device).queries.tolist() == [2, 1]
    assert not masks.is_usual(mask, None) and masks.spans_of(mask, 2, device) is None
    for query, key in np.ndindex(5, 6):
        other = mask.clone()
        other[..., query + 1, key] ^= True
        assert masks.spans_of(other, None, device) is None and not masks.is_usual(other, None)


def test_packed_examples_keep_their_own_images(never_padded):
    """transformers gives every example the first one's spans in a sliding layer, so text sees later text."""
    (reference, fused), apart = pair(model_of("gemma3")), with_images("gemma3")
    real = apart["attention_mask"].bool()
    row = {name: apart[name][real][None] for name in ("input_ids", "labels", "token_type_ids")}
    row |= {"position_ids": (real.cumsum(1) - 1)[real][None], "pixel_values": apart["pixel_values"]}
    never_padded()
    assert_same(loss_and_gradients(fused, row), loss_and_gradients(reference, apart))
