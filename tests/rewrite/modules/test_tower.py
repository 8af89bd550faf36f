"""A tower's attention takes all images at once, and gives what the model's own code does."""

import copy

import pytest
import torch

from liger_lightning._compat.attention import two_way_flash
from liger_lightning.ops import _two_way_attention
from liger_lightning.ops._attention import Segments
from tests.accuracy import BACKENDS, DEVICE, HALF_DTYPES, assert_accurate
from tests.block.test_block import saved_bytes
from tests.models import BEFORE_5, assert_trains_alike, loss_and_gradients, pair
from tests.rewrite.discovery.test_vision_language import qwen, with_a_picture

pytestmark = pytest.mark.skipif(BEFORE_5, reason="its configs are laid out otherwise")
GRIDS = [[1, 4, 4], [1, 2, 6], [2, 2, 2]]


def tower_of(family="qwen3_vl"):
    """Two layers, which Qwen2.5-VL gives other boundaries: those of images, and those of windows."""
    tower = qwen(family).model.visual
    tower.blocks.append(copy.deepcopy(tower.blocks[0]))
    return tower


def features():
    pixels, grids = torch.randn(36, 12, device=DEVICE), torch.tensor(GRIDS, device=DEVICE)
    weights = torch.randn(9, 32, device=DEVICE)
    return lambda tower: (tower(pixels.to(tower.dtype), grids).pooler_output * weights).sum()


def waits_of(tower):
    """How often the host reads a tensor, from the first layer on."""
    waits, tolist = [], torch.Tensor.tolist
    with pytest.MonkeyPatch.context() as patch:
        hook = tower.blocks[0].register_forward_pre_hook(lambda *_: waits.clear())
        patch.setattr(torch.Tensor, "tolist", lambda x: waits.append(x) or tolist(x))
        features()(tower)
        hook.remove()
    return len(waits)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "waits"), [("qwen3_vl", 1), ("qwen2_5_vl", 2)])
def test_it_trains_alike_and_waits_once_for_each_set_of_boundaries(family, waits, backend):
    reference, fused = pair(tower_of(family), backend=backend, norm=False, mlp=False)
    assert fused.report.fused["rope"] == 2
    assert_trains_alike(reference, fused, features())
    assert (waits_of(fused), waits_of(reference)) == (waits, 6)


@pytest.mark.parametrize(("family", "mergers"), [("qwen3_vl", 2), ("qwen2_5_vl", 1)])
def test_its_norms_and_its_layers_mlps_are_fused(family, mergers):
    reference, fused = pair(tower_of(family))
    assert_trains_alike(reference, fused, features())
    assert (fused.report.ran["norm"], fused.report.ran["mlp"]) == (4 + mergers, 2)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_is_as_good_as_pytorch(dtype):
    (reference, fused), inputs = pair(tower_of()), features()
    truth = loss_and_gradients(copy.deepcopy(reference).double(), inputs)
    plain, ours = (loss_and_gradients(tower, inputs, dtype) for tower in (reference, fused))
    for name in (name for name in truth if name.startswith("blocks")):
        assert_accurate(ours[name], plain[name], truth[name], name, dtype)


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize(("name", "value"), [("scaling", 0.05), ("attention_dropout", 0.5)])
def test_a_setting_that_changes_later_is_followed(name, value):
    models, inputs, results = pair(tower_of()), features(), []
    for tower in models:
        inputs(tower)
        setattr(tower.blocks[0].attn, name, value)
        torch.manual_seed(0)
        results.append(inputs(tower))
    torch.testing.assert_close(*results)


def test_boundaries_that_change_in_place_or_do_not_fit():
    attentions = [tower.blocks[0].attn for tower in pair(tower_of())]
    x, tables = torch.randn(6, 16, device=DEVICE), tuple(torch.randn(2, 6, 8, device=DEVICE))
    bounds = torch.tensor([0, 2, 6], device=DEVICE)
    for middle in (2, 5):
        bounds[1] = middle
        torch.testing.assert_close(*(own(x, bounds, position_embeddings=tables) for own in attentions))
    bounds[2] = 9
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        attentions[1](x, bounds, position_embeddings=tables)


def test_a_frozen_tower_keeps_nothing_that_grows_with_its_depth():
    model, example, kept = qwen("qwen3_vl"), with_a_picture(2, 5), []
    model.model.visual.requires_grad_(False)
    for _ in range(2):
        fused = pair(model)[1]
        kept.append(saved_bytes(fused, example))
        model.model.visual.blocks.append(copy.deepcopy(model.model.visual.blocks[0]))
    assert kept[0] == kept[1] and fused.report.ran["rope"] == 2 + 2


def test_flash_attention_takes_these_arguments_and_has_a_derivative():
    qkv = torch.empty(9, 3, 2, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    y = two_way_flash(*qkv.unbind(1), torch.empty(3, dtype=torch.int32, device="meta"), 5, 0.125)
    assert y.shape == (9, 2, 64) and torch.autograd.grad(y.sum(), qkv)[0].shape == qkv.shape


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 72, 80])
def test_one_call_for_all_images(size, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a card with flash attention")
    lengths, calls = (300, 1, 77), []
    segments = Segments(torch.tensor([0, 300, 301, 378], device=DEVICE).int(), lengths, 300, None, False)
    qkv, dy = torch.randn(378, 3, 4, size, device=DEVICE).bfloat16(), torch.randn(378, 4, size, device=DEVICE)

    def results(qkv):
        y = _two_way_attention.attend_both_ways(*qkv.requires_grad_().unbind(1), segments, size**-0.5)
        return y, torch.autograd.grad(y, qkv, dy.to(y.dtype))[0]

    monkeypatch.setattr(_two_way_attention, "two_way_flash", lambda *x: calls.append(1) or two_way_flash(*x))
    ours, truth = results(qkv.clone()), results(qkv.double())
    monkeypatch.setattr(_two_way_attention, "fits_flash", lambda *_: False)
    for found in zip(ours, results(qkv.clone()), truth, strict=True):
        assert_accurate(*found)
    assert len(calls) == 1
