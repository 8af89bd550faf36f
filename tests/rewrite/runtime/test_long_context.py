"""Tiles, kept attention and offloading change no result."""

import pytest
import torch

from liger_lightning import apply
from liger_lightning.block import attention, context, dropout, tiles
from liger_lightning.block.memory import bytes_per_token
from liger_lightning.ops._self_attention import Heads
from liger_lightning.rewrite.discovery.widths import layer_widths
from liger_lightning.rewrite.runtime import offload
from tests.block.test_block import FAMILIES, saved_bytes, with_lora
from tests.models import assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny


@pytest.fixture
def all_is_long(monkeypatch):
    for home in (tiles, dropout):
        monkeypatch.setattr(home, "TILE_ROWS", 8)
    for home in (context, attention):
        monkeypatch.setattr(home, "LONG", 4)


@pytest.mark.parametrize("level", ["mlp", "full", "offload"])
@pytest.mark.parametrize("family", ["qwen2", "olmo2", "gpt_neox", "granite"])
def test_the_mlp_runs_in_tiles_and_attention_once(family, level, all_is_long, monkeypatch):
    reference, fused = pair(tiny(family, **FAMILIES[family]), recompute=level)
    inputs, calls, forward, backward = batch(), [], Heads.forward, tiles.backward
    loss_and_gradients(fused, inputs)
    monkeypatch.setattr(Heads, "forward", lambda *args: calls.append("attention") or forward(*args))
    monkeypatch.setattr(tiles, "backward", lambda *args: calls.append("tiles") or backward(*args))
    assert_trains_alike(reference, fused, inputs)
    assert calls == ["attention"] * 2 + ["tiles"] * 2


def test_tiles_draw_the_masks_of_the_whole(all_is_long):
    model, inputs, results = with_lora(tiny(), lora_dropout=0.2), batch(), []
    for level in ("cheap", "full"):
        apply(model, recompute=level)
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, inputs))
    assert_same(*results)


@pytest.mark.parametrize("level", ["none", "cheap", "mlp", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_the_memory_model_is_what_is_saved(family, level):
    """Per token and layer, apart from a few numbers for each norm and head."""
    sizes = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 64}
    growth = []
    for layers in (1, 2):
        model = tiny(family, **sizes, num_hidden_layers=layers)
        apply(model, recompute=level)
        growth.append(saved_bytes(model, batch((30, 30))) - saved_bytes(model, batch((10, 10))))
    expected = bytes_per_token(layer_widths(model)[0], 4, 4, True)[level]
    assert (growth[1] - growth[0]) / 40 == pytest.approx(expected, rel=0.02)


def test_a_host_without_room_is_refused():
    with pytest.raises(RuntimeError, match=r"needs 1048576.0 GiB of host memory.*recompute='full'"):
        offload.require_room(2**50)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["blocks", "own code"])
def test_offloading_frees_the_card(settings):
    model = with_lora(tiny(hidden_size=512, head_dim=64, num_hidden_layers=8), **settings)
    inputs, held, results = batch((900, 700)), [], []
    for level in ("full", "offload"):
        apply(model, recompute=level)
        loss_and_gradients(model, inputs)
        before, loss = torch.cuda.memory_allocated(), model(**inputs).loss
        held.append(torch.cuda.memory_allocated() - before)
        results.append(loss_and_gradients(model, lambda model, loss=loss: loss + model(**inputs).loss))
    assert_same(*results)
    assert held[0] - held[1] >= 6 * 1600 * 512 * 4
