"""LoRA in the block: dropout, mixed adapters, the head, and 4-bit weights."""

import copy

import pytest
import torch
import transformers

from liger_lightning import apply
from liger_lightning.block import dropout, four_bit, lora
from liger_lightning.kernels.dropout import Masked
from liger_lightning.kernels.four_bit import unpack
from liger_lightning.rewrite.core import layer_context as step
from tests.accuracy import BACKENDS, DEVICE, DTYPES, assert_accurate
from tests.block.test_block import blocks_run, with_lora
from tests.models import assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny

MASKS = {"triton": Masked, "torch": dropout.TorchMasked}
# In the order of their streams.
STREAMS = {
    "o_proj": 0,
    "q_proj": 1,
    "k_proj": 2,
    "v_proj": 3,
    "down_proj": 16,
    "gate_proj": 17,
    "up_proj": 18,
}


def mask(backend, rows, width, chance, key, stream, first_row=0):
    """Read off the input's gradient, for an adapter whose A is all ones."""
    ones, where = torch.ones(1, width, device=DEVICE), (first_row, key % 2**31, key >> 31, stream)
    masks = MASKS[backend](ones, 1, round(chance * 2**16), where)
    return masks.input_grad(ones.new_ones((rows, 1)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_masks_drop_their_share_and_are_unrelated(backend):
    dropped = [
        1 - mask(backend, 128, 512, 0.25, *where) for where in [(7, 0), (7, 1), (8, 0), (7 + 2**31, 0)]
    ]
    first, sigma = dropped[0], (0.25 * 0.75 / 2**16) ** 0.5
    assert all(abs(x.mean() - 0.25) < 4 * sigma for x in dropped)
    assert (first.unflatten(1, (-1, 8)).mean((0, 1)) - 0.25).abs().max() < 4 * sigma * 8**0.5
    for other in (*dropped[1:], first.roll(1, 0), first.roll(1, 1), first.roll(8, 1)):
        assert abs((first * other).mean() - 0.25**2) < 4 * sigma
    assert torch.equal(first, 1 - mask(backend, 128, 512, 0.25, 7, 0))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width", "adapters", "rank"), [(37, 300, 2, 5), (130, 40, 1, 72)])
def test_the_masked_products(rows, width, adapters, rank, dtype):
    shapes = (rows, width), (adapters * rank, width), (rows, adapters * rank)
    tensors = x, a, dinner = [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]
    masks = torch.stack([mask("triton", rows, width, 0.3, 11, 4 + n, 9) for n in range(adapters)])

    def plain(x, a, dinner):
        dropped, a = x * masks.to(x), a.unflatten(0, (adapters, -1))
        grads = dinner.unflatten(1, (adapters, -1)).transpose(0, 1)
        inner = (dropped @ a.mT * 2).transpose(0, 1).flatten(1)
        return inner, (grads @ a * masks.to(x)).sum(0), (grads.mT @ dropped).flatten(0, 1)

    kernels = Masked(a, adapters, round(0.3 * 2**16), (9, 11, 0, 4))
    ours = kernels.product(x, 2.0), kernels.input_grad(dinner), kernels.weight_grad(x, dinner, dtype)
    for results in zip(ours, plain(*tensors), plain(*(t.double() for t in tensors)), strict=True):
        assert_accurate(*results)


@pytest.mark.parametrize(
    ("backend", "level"),
    [
        ("triton", "full" if DEVICE == "cuda" else "none"),
        *(("torch", x) for x in ("none", "cheap", "mlp", "full")),
    ],
)
def test_dropout_is_pefts_given_the_same_masks(backend, level, monkeypatch):
    layers = 1 if (backend, DEVICE) == ("triton", "cpu") else 2  # The interpreter is slow.
    reference, fused = pair(
        with_lora(tiny(num_hidden_layers=layers), lora_dropout=0.25),
        recompute=level,
        backend=backend,
        strict=True,
    )
    inputs, keys = batch((6, 4)), []
    monkeypatch.setattr(step, "draw_key", lambda device: keys.append(dropout.draw_key(device)) or keys[-1])
    ours, real = loss_and_gradients(fused, inputs), inputs["attention_mask"].bool()
    assert fused.report.ran["block"] == len(set(keys)) == layers
    for layer, key in zip(reference.base_model.model.model.layers, keys, strict=True):
        for path, module in layer.named_modules():
            if (stream := STREAMS.get(path.rpartition(".")[2])) is not None:
                kept = torch.zeros(*real.shape, module.in_features, device=DEVICE)
                kept[real] = mask(backend, 10, module.in_features, 0.25, key, stream)
                module.lora_dropout["default"].forward = lambda x, kept=kept: x * kept / 0.75
    assert_same(ours, loss_and_gradients(reference, inputs))


def test_a_seed_repeats_dropout_under_checkpointing_and_eval_mode_has_none():
    reference, fused = pair(with_lora(tiny(), lora_dropout=0.1))
    inputs = batch()

    def step(seed):
        torch.manual_seed(seed)
        return loss_and_gradients(fused, inputs)

    first = step(3)
    assert first["loss"] != loss_and_gradients(fused, inputs)["loss"] != step(4)["loss"]
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(3), first)
    assert_trains_alike(reference.eval(), fused.eval(), inputs)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"k_proj": 3, "up_proj": 5}, "alpha_pattern": {"v_proj": 2}},
        {"target_modules": ["k_proj", "v_proj", "up_proj"], "bias": "all"},
    ],
    ids=["ranks and scales", "some projections"],
)
def test_mixed_adapters_stay_in_the_block(settings):
    reference, fused = pair(with_lora(tiny("qwen2"), **settings), strict=True)
    assert blocks_run(fused(**batch()).loss) == 2
    assert_trains_alike(reference, fused, batch())


def test_adapters_that_share_an_input_share_a_product(monkeypatch):
    fused, shapes, inner = pair(with_lora(tiny()), backend="torch")[1], [], lora.Bundle.inner
    monkeypatch.setattr(
        lora.Bundle, "inner", lambda self, *rest: shapes.append(len(self.a)) or inner(self, *rest)
    )
    fused(**batch())
    assert shapes == [24, 8, 16, 8] * 2


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_an_adapter_on_the_head_copies_no_head(family):
    reference, fused = pair(with_lora(tiny(family), target_modules=["lm_head"], r=3))
    inputs = batch()
    loss_and_gradients(fused, inputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["loss"] == 1
    assert not any([97, 40] in event.input_shapes for event in profile.events())
    assert_trains_alike(reference, fused, lambda model: (model(**inputs).logits[:, :5] ** 2).mean())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "nested", "block"), [("nf4", True, 64), ("nf4", False, 128), ("fp4", True, 64)]
)
def test_unpacking_gives_bitsandbytes_bits(kind, nested, block, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(136, 192, device=DEVICE).to(dtype)
    packed, state = functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type=kind
    )
    expected = functional.dequantize_4bit(packed, state)
    assert torch.equal(unpack(packed, state, dtype), expected)
    assert torch.equal(four_bit.definition(packed, state, dtype), expected)


def quantised(folder, dtype, prepared, **settings):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    tiny("qwen2", hidden_size=64, intermediate_size=128, head_dim=16).to(dtype).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE, dtype=dtype
    )
    return with_lora(peft.prepare_model_for_kbit_training(model) if prepared else model, **settings).train()


@pytest.mark.parametrize(("prepared", "backend"), [(False, "triton"), (True, "auto")])
def test_qlora_trains_as_peft_does(prepared, backend, tmp_path, launches):
    model, inputs = quantised(tmp_path, torch.float32, prepared), batch((5, 3))
    expected, report = loss_and_gradients(model, inputs), apply(model, backend=backend, strict=True)
    assert_same(loss_and_gradients(model, inputs), expected)
    assert report.ran["block"] == 2 and (backend != "triton" or "four_bit_kernel" in launches)


@pytest.mark.parametrize("prepared", [False, True])
def test_qlora_in_bf16_keeps_no_unpacked_weight(prepared, tmp_path):
    model, inputs = quantised(tmp_path, torch.bfloat16, prepared), batch((40, 33))
    exact = copy.deepcopy(model)
    for module in exact.modules():
        if hasattr(getattr(module, "base_layer", None), "quant_state"):
            packed, module.base_layer = module.base_layer, torch.nn.Linear(1, 1)
            weight = four_bit.definition(packed.weight.data, packed.weight.quant_state, torch.float64)
            module.base_layer.weight, module.base_layer.bias = torch.nn.Parameter(weight, False), packed.bias
    truth, plain = (
        loss_and_gradients(exact.double(), inputs),
        loss_and_gradients(model, inputs, torch.bfloat16),
    )
    report, shapes = apply(model), []
    model.gradient_checkpointing_disable()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        ours = loss_and_gradients(model, inputs, torch.bfloat16)
    assert report.ran["block"] == 2 and shapes and not {(128, 64), (64, 128), (64, 64)} & set(shapes)
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name], name, torch.bfloat16)
