"""The MLP whose activation kernels do its adapters' wide products."""

import copy

import pytest
import torch

from liger_lightning.block import tiles
from liger_lightning.kernels import lora_mlp
from liger_lightning.ops._activation import definition
from tests.accuracy import DEVICE, DTYPES, assert_accurate
from tests.block.test_block import with_lora
from tests.models import assert_trains_alike, batch, loss_and_gradients, pair, tiny
from tests.rewrite.runtime.graphs.twins import narrow

MLP = ["gate_proj", "up_proj", "down_proj"]


def inputs_for(rows, width, rank, dtype):
    shapes = [(rows, width)] * 3 + [
        (rows, 2 * rank),
        (rows, rank),
        (width, rank),
        (width, rank),
        (rank, width),
    ]
    return [
        torch.randn(x, device=DEVICE, dtype=dtype).mul_(1 if n < 5 else 0.2) for n, x in enumerate(shapes)
    ]


def plain(kind, dy, gate, up, inner, dinner_down, *weights):
    gate, up, inner, *weights = leaves = [x.clone().requires_grad_() for x in (gate, up, inner, *weights)]
    (inner_gate, inner_up), (b_gate, b_up, a_down) = inner.chunk(2, 1), weights
    y = definition(gate + inner_gate @ b_gate.T, up + inner_up @ b_up.T, kind)
    inner_down = y @ a_down.T
    dgate, dup, dinner, db_gate, db_up, da = torch.autograd.grad([y, inner_down], leaves, [dy, dinner_down])
    return y, inner_down * 0.5, dgate, dup, dinner * 2, da, db_gate, db_up


def fused(kind, dy, gate, up, inner, dinner_down, *weights):
    adapters, dgate = lora_mlp.Adapters(*weights, 2.0, 0.5, kind), dy.clone()
    dup, dinner, grads = adapters.backward(dgate, gate, up, inner, dinner_down, dy.dtype)
    return *adapters.forward(gate, up, inner, True), dgate, dup, dinner, *grads


def check(kind, tensors):
    ours, truth = fused(kind, *tensors), plain(kind, *(x.double() for x in tensors))
    for number, results in enumerate(zip(ours, plain(kind, *tensors), truth, strict=True)):
        if results[0] is not None:
            assert_accurate(*results, number)
    return ours


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "rank", "kind"), [(70, 75, 5, "silu"), (3, 40, 24, "gelu_tanh")])
def test_the_kernels(rows, width, rank, kind, dtype, monkeypatch):
    monkeypatch.setattr(lora_mlp, "SPAN", 64)
    monkeypatch.setattr(lora_mlp, "_tiles_each", lambda *_: 2)
    dinner = check(kind, inputs_for(rows, width, rank, dtype))[4]
    assert (dinner is None) == (rank == 24)


def test_no_rows():
    *_, da, db_gate, db_up = fused("silu", *inputs_for(0, 20, 4, torch.float32))
    assert not (da.any() or db_gate.any() or db_up.any())


def adapted(family="llama", **settings):
    return with_lora(narrow(family, num_hidden_layers=1), **{"target_modules": MLP} | settings)


@pytest.mark.parametrize(
    ("family", "level", "rank", "tile"),
    [("llama", "none", 20, 64), ("llama", "mlp", 3, 64), ("llama", "full", 3, 3), ("olmo2", "mlp", 3, 3)],
)
def test_trains_alike(family, level, rank, tile, launches, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ROWS", tile)
    model = adapted(family, r=rank, alpha_pattern={"down_proj": 5})
    assert_trains_alike(*pair(model, recompute=level, backend="triton", loss=False), batch((6,)))
    assert launches.count("lora_mlp_backward_kernel") == (2 if tile == 3 else 1)


@pytest.mark.parametrize(
    "settings", [{"rank_pattern": {"down_proj": 3}}, {"alpha_pattern": {"up_proj": 3}}, {"r": 65}], ids=str
)
def test_other_adapters_keep_their_own_products(settings, launches):
    assert_trains_alike(*pair(adapted(**settings), backend="triton", loss=False), batch((4,)))
    assert launches and "lora_mlp_forward_kernel" not in launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "rank"),
    [(1111, 14336, 16), (700, 4864, 8), (300, 11008, 32), (300, 8960, 64), (130, 1001, 5)],
)
def test_real_widths_in_bf16_and_the_same_bits_again(rows, width, rank):
    tensors = inputs_for(rows, width, rank, torch.bfloat16)
    torch.testing.assert_close(check("silu", tensors), fused("silu", *tensors), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["cheap", "full"])
def test_a_real_layer_under_autocast(level, launches):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64, "num_hidden_layers": 1}
    model, inputs = tiny(**sizes), batch((300, 177))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 0.1 if parameter.ndim == 2 else 1
    reference, ours = pair(with_lora(model.bfloat16(), r=16), recompute=level)
    truth = loss_and_gradients(copy.deepcopy(reference).double(), inputs)
    results = [loss_and_gradients(x, inputs, torch.bfloat16) for x in (ours, reference)]
    for name in truth:
        assert_accurate(results[0][name], results[1][name], truth[name], name, torch.bfloat16)
    assert "lora_mlp_backward_kernel" in launches


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_two_to_the_31():
    dy, gate, up, inner, dinner, *weights = inputs_for(2**31 // 4096 + 8, 4096, 16, torch.bfloat16)
    adapters, results = lora_mlp.Adapters(*weights, 2.0, 0.5, "silu"), []
    for own in ([x[-8:].clone() for x in (dy, gate, up, inner, dinner)], (dy, gate, up, inner, dinner)):
        results.append([x[-8:].clone() for x in adapters.forward(*own[1:4], True)])
        results[-1] += [x[-8:].clone() for x in (*adapters.backward(*own, torch.float32)[:2], own[0])]
    del dy, gate, up, own
    torch.cuda.empty_cache()
    torch.testing.assert_close(*results, rtol=0, atol=0)
