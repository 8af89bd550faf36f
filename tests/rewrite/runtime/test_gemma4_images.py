"""Gemma 4 with pictures: its wrapper gives per-layer inputs, and two-way spans meet keys that are shared."""

import pytest
import torch
import transformers

from liger_lightning.rewrite.modules.own_code import PaddedView
from tests.accuracy import DEVICE
from tests.block.test_sides import gemma
from tests.models import assert_trains_alike, pair
from tests.rewrite.discovery.test_vision_language import IMAGE
from tests.rewrite.runtime.graphs.twins import NARROW, OPTIONS, graphs_anywhere  # noqa: F401
from tests.rewrite.runtime.test_deferred import with_pictures

pytestmark = pytest.mark.skipif(
    "gemma4" not in transformers.CONFIG_MAPPING, reason="this transformers lacks Gemma 4"
)
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
TOWER |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TOWER |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 4}


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_it_trains_alike_as_blocks_without_padding(graphs, monkeypatch):
    text = gemma(pad_token_id=0, use_bidirectional_attention="vision", **NARROW).model
    config = transformers.AutoConfig.for_model(
        "gemma4", text_config=text.config.to_dict(), vision_config=dict(TOWER), image_token_id=IMAGE
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()
    model.model.language_model.load_state_dict(text.state_dict())
    model.model.vision_tower.requires_grad_(False)
    reference, fused = pair(model, graphs=graphs, **OPTIONS if graphs else {})
    monkeypatch.setattr(PaddedView, "run", None)
    inputs = with_pictures((9, 6), {0: 3, 1: 1})
    del inputs["image_grid_thw"]
    inputs["pixel_values"] = torch.rand(2, 16, 12, device=DEVICE)
    inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4, device=DEVICE)] * 2).repeat(2, 1, 1)
    for _ in range(1 + graphs):
        assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["block"] == 5 and ("graphs" in fused.report.ran) == graphs
