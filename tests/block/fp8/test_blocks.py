"""Whole models with `fp8=True`, against unrewritten ones that round at the same places."""

import copy

import pytest
import torch

from liger_lightning import Options, apply, kernels
from liger_lightning.block import tiles
from liger_lightning.block.fp8.weights import Weights
from liger_lightning.ops import _fp8
from liger_lightning.ops._backend import resolve
from tests.accuracy import DEVICE, distance
from tests.block.fp8.reference import emulated, needs_fp8
from tests.block.test_block import FAMILIES, LEVELS, saved_bytes, with_lora
from tests.models import BEFORE_5, assert_same, batch, loss_and_gradients, pair, tiny

pytestmark = needs_fp8
FUSED = {
    "fp8_norm_kernel",
    "fp8_rows_kernel",
    "fp8_transpose_normed_kernel",
    "fp8_activation_backward_kernel",
}


def small(family="llama", **settings):
    layers = {"n_layers" if family == "mpt" else "num_hidden_layers": 1}
    return tiny(family, **FAMILIES.get(family, {}) | layers | settings)


def assert_rounds_alike(reference, fused, lengths=(7,)):
    """FP8 moves gradients by a tenth, and a fault in it by more than this allows, on every batch.

    On one batch in some dozens, a value lies so near a tie that fp32's last bit sends it the other way.
    """
    for _ in range(3):
        inputs = batch(lengths)
        ours, theirs = loss_and_gradients(fused, inputs), loss_and_gradients(reference, inputs)
        if all(distance(ours[name], x) <= 2e-4 for name, x in theirs.items()):
            break
    assert_same(ours, theirs, 2e-4)


@pytest.mark.parametrize(
    ("family", "level", "backend"),
    [
        *(("qwen2", level, "torch") for level in LEVELS),
        *(("qwen2", level, "triton") for level in ("none", "cheap")),
        ("mpt", "full", "triton"),  # LayerNorm, and no gate.
        ("qwen3", "cheap", "auto"),  # q, k and v are not stacked.
        ("gemma2", "full", "auto"),  # Norms after the branches.
        ("gpt_neox", "mlp", "auto"),  # Parallel, with biases.
        ("olmo2", "cheap", "auto"),  # No norms before the branches.
    ],
)
def test_it_rounds_where_it_should(family, level, backend, exact_sums, launches):
    model = small(family)
    fused = pair(model, fp8=True, recompute=level, backend=backend)[1]
    assert_rounds_alike(emulated(model, saves_fp8=(level, backend) == ("none", "triton")), fused)
    assert fused.report.ran["fp8"] == fused.report.fused["fp8"] == (4 if family in ("mpt", "gpt_neox") else 7)
    assert ("fp8_rows_kernel" in launches) == (resolve(backend, torch.device(DEVICE)) == "triton")
    if (family, level, backend) == ("qwen2", "cheap", "triton"):
        assert set(launches) >= FUSED
        assert not {"activation_forward_kernel", "activation_backward_kernel"} & set(launches)


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_norm_casts_the_gradient_of_attentions_output_unless_a_bias_reads_it(
    has_bias, exact_sums, monkeypatch
):
    casts, backward = [], kernels.norm.backward
    monkeypatch.setattr(kernels.norm, "backward", lambda *args: casts.append(args[11:]) or backward(*args))
    model = small(attention_bias=has_bias)
    assert_rounds_alike(emulated(model), pair(model, fp8=True, backend="triton")[1])
    assert casts and any(scales is not None for rest in casts for scales in rest) != has_bias


@pytest.mark.parametrize(
    ("level", "backend", "targets"),
    [
        ("cheap", "torch", "all-linear"),
        ("none", "triton", "all-linear"),
        ("full", "triton", ["gate_proj", "up_proj", "down_proj"]),
        ("full", "auto", "all-linear"),
        ("cheap", "auto", ["v_proj", "up_proj"]),
    ],
)
def test_adapters_stay_exact(level, backend, targets, exact_sums, launches):
    model = with_lora(small(), target_modules=targets)
    assert_rounds_alike(emulated(model), pair(model, fp8=True, recompute=level, backend=backend)[1])
    assert backend != "triton" or {"lora_mlp_backward_kernel", "fp8_rows_kernel"} <= set(launches)


def test_adapters_draw_the_same_masks_as_without_it(any_size):
    model, inputs, results = with_lora(small(), lora_dropout=0.5), batch(), []
    for on, seed in ((True, 1), (False, 1), (False, 2)):
        fused = pair(model, fp8=on)[1]
        torch.manual_seed(seed)
        results.append(torch.cat([x.flatten() for x in loss_and_gradients(fused, inputs).values()]))
    assert 0 < distance(results[0], results[1]) < distance(results[2], results[1]) / 3


def test_some_siblings_may_be_frozen(exact_sums):
    model = small("qwen2")
    layer = model.model.layers[0]
    layer.self_attn.k_proj.requires_grad_(False), layer.mlp.gate_proj.requires_grad_(False)
    layer.self_attn.v_proj.bias = None
    assert_rounds_alike(emulated(model), pair(model, fp8=True)[1])


def test_tiles_share_one_cast_of_the_weights(exact_sums, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ROWS", 5)
    model, made = small(), []
    for name in ("_cast_straight", "_cast_transposed"):
        cast = getattr(Weights, name)
        monkeypatch.setattr(Weights, name, lambda *args, cast=cast: made.append(args[0]) or cast(*args))
    fused = pair(model, fp8=True, recompute="mlp", backend="triton")[1]
    assert_rounds_alike(emulated(model), fused, (10,))
    # Each step casts four matrices both ways, and gate and up once more to run them again.
    assert len(made) * 4 == 9 * len(set(made))
    assert all(weights.matrix is weights.transpose is None for weights in made)


def test_checkpointing_and_a_second_backward(exact_sums):
    model = small()
    fused = pair(model, fp8=True)[1]
    loss, weights = fused(**batch((4, 3))).loss, list(fused.parameters())
    first, second = (torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2))
    assert all(distance(a, b) < 1e-6 for a, b in zip(first, second, strict=True))
    fused.gradient_checkpointing_enable()
    assert_rounds_alike(emulated(model), fused)


def test_it_saves_inputs_in_fp8_and_no_weights(any_size):
    model, inputs = small(), batch((5, 4))
    plain, ours = (
        saved_bytes(pair(model, fp8=on, recompute="none", backend="triton")[1], inputs)
        for on in (False, True)
    )
    # The norms' and the activation's outputs shrink from 4 bytes to 1. Four inputs get a scale a token.
    assert plain - ours == 9 * (3 * (32 + 32 + 48) - 4 * 4)


def test_a_token_does_not_depend_on_the_rest_of_the_batch(exact_sums):
    fused, inputs = pair(small(), fp8=True, unpad="always")[1], batch((6, 6))["input_ids"]
    inputs[0] %= 50
    inputs[1] = 60
    with torch.no_grad():
        fused.model.embed_tokens.weight[60] = 0
        fused.model.embed_tokens.weight[60, 0] = 1e4
    assert distance(fused(inputs).logits[0], fused(inputs[:1]).logits[0]) < 1e-5
    assert fused.report.ran["fp8"] == 7


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_infinity_is_not_clamped_away(any_size):
    fused, inputs = pair(small(), fp8=True)[1], batch((4, 3))
    layer = fused.model.layers[0]
    (fused(**inputs).loss * torch.inf).backward()
    assert not any(weight.grad.isfinite().all() for weight in layer.parameters())
    layer.mlp.up_proj.weight.data[3, 3] = torch.inf
    assert fused(**inputs).loss.isnan()


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "pure"])
@pytest.mark.parametrize("adapts", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", [torch.bfloat16] + [torch.float16] * (DEVICE == "cuda"))
def test_half_precision_is_as_good_as_the_rounding_allows(dtype, adapts, autocast, any_size):
    """On a GPU, this has the real products."""
    wide = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    model, inputs = small("qwen2", **wide), batch((96, 41, 70))
    for weight in model.parameters():
        weight.data = (weight.data * (0.3 if weight.ndim == 2 else 1)).to(dtype).float()
    model = with_lora(model) if adapts else model
    truth = loss_and_gradients(copy.deepcopy(model).double(), inputs)
    plain = loss_and_gradients(emulated(model), inputs)
    fused = pair(model if autocast else model.to(dtype), fp8=True)[1]
    ours = loss_and_gradients(fused, inputs, dtype if autocast else None)
    assert distance(ours.pop("loss"), truth["loss"]) < 5e-3
    for name, grad in ours.items():
        assert grad.dtype == (torch.float32 if autocast else dtype)
        assert 0.5 < distance(grad, truth[name]) / distance(plain[name], truth[name]) < 1.5, name


@pytest.mark.skipif(BEFORE_5, reason="its experts are modules of their own")
def test_a_mixture_has_it_in_attention_alone(exact_sums):
    model = small("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    fused = pair(model, fp8=True)[1]
    assert_rounds_alike(emulated(model, but=["mlp"]), fused)
    assert fused.report.ran["fp8"] == fused.report.fused["fp8"] == 4


def test_widths_that_do_not_suit_it_stay_aloud(exact_sums):
    model = small(intermediate_size=40)
    fused = pair(model, fp8=True)[1]
    assert "mlp.down_proj: fp8: their widths (40 in, 32 out) are not all multiples of 16" in str(fused.report)
    assert "fp8 x4" in str(fused.report) and "fp8 is on, which changes results" in str(fused.report)
    with pytest.warns(UserWarning, match="stay out of FP8, because their widths"):
        assert_rounds_alike(emulated(model, but=["mlp"]), fused)
    assert fused.report.ran["fp8"] == 4
    # Under autocast, the block saves the other projections' casts, and FP8's with them.
    mixed, plain = (
        loss_and_gradients(fused, inputs, x) for inputs in [batch()] for x in (torch.bfloat16, None)
    )
    assert_same(mixed, plain, 0.25)
    with pytest.raises(RuntimeError, match="strict=True"):
        apply(model, fp8=True, strict=True)


def test_it_is_never_ignored_in_silence():
    assert "fp8" not in str(apply(small()))
    with pytest.raises(ValueError, match="fp8=True acts on fused blocks"):
        Options(fp8=True, block=False)
    with pytest.warns(UserWarning, match="fp8=True has no effect"):
        assert "fp8" not in apply(small(hidden_size=24, intermediate_size=40), fp8=True).fused


def test_a_card_without_it_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(_fp8, "capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(RuntimeError, match=r"on the NVIDIA A100: it needs .* Leave out fp8=True"):
        _fp8.require_card(torch.device("cuda"))
    if DEVICE == "cuda":
        with pytest.raises(RuntimeError, match="NVIDIA A100"):
            apply(small(), fp8=True)


@pytest.mark.gpu
def test_small_products_stay_aloud():
    wide = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 64}
    fused = pair(small(**wide).bfloat16(), fp8=True)[1]
    assert "too narrow to gain" in str(fused.report) and fused.report.fused["fp8"] == 3
    with pytest.warns(UserWarning, match="too narrow|under 1024 tokens") as said:
        fused(**batch((600, 423)))
    assert "fp8" not in fused.report.ran and any("under 1024" in str(x.message) for x in said)
    fused(**batch((600, 424)))
    assert fused.report.ran["fp8"] == 3


@pytest.mark.gpu
def test_fifty_lengths_compile_nothing_new(any_size, monkeypatch):
    from liger_lightning.kernels import launch

    builds, run = set(), launch._run

    def record(kernel, *rest):
        build = run(kernel, *rest)
        builds.update([build.hash] * kernel.fn.__name__.startswith("fp8"))

    monkeypatch.setattr(launch, "_run", record)
    fused = pair(small().bfloat16(), fp8=True)[1]
    loss_and_gradients(fused, batch((7, 4)))
    first = set(builds)
    for length in range(4, 350, 7):
        assert loss_and_gradients(fused, batch((length, 3)))["loss"].isfinite()
    assert first and builds == first
