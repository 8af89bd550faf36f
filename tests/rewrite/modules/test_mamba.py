"""Models whose layers mix tokens by Mamba-2."""

import copy
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from liger_lightning import apply
from liger_lightning.block.memory import bytes_per_token
from liger_lightning.rewrite import verify
from liger_lightning.rewrite.discovery.widths import layer_widths
from tests.accuracy import DEVICE, distance
from tests.block.test_block import saved_bytes, with_lora
from tests.models import BEFORE_5, assert_same, batch, loss_and_gradients, pair, tiny
from tests.rewrite.modules.test_delta_rule import assert_trains_alike
from tests.rewrite.test_verify import verifying

pytestmark = pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")

HEADS = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 6,
    "mamba_chunk_size": 16,
}
MULTIPLIERS = {"ssm_in_multiplier": 1.25, "ssm_multipliers": [0.5, 1.5, 0.7, 2.0, 0.8]}
PURE = {"n_groups": 2, "chunk_size": 16, "num_hidden_layers": 1}
FAMILIES = {
    "granitemoehybrid": HEADS
    | {"layer_types": ["mamba", "attention"], "residual_multiplier": 0.5}
    | {"num_local_experts": 0, "shared_intermediate_size": 48},
    "bamba": HEADS | {"attn_layer_indices": [1]},
    "falcon_h1": HEADS | MULTIPLIERS | {"mamba_d_ssm": 64, "num_hidden_layers": 1},
    "nemotron_h": PURE
    | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}
    | {"mamba_num_heads": 4, "mamba_head_dim": 12, "ssm_state_size": 6},
    "mamba2": PURE | {"num_heads": 8, "state_size": 6, "time_step_limit": (0.3, 1.2)},
}
ONE_HEAD = {"mamba_n_heads": 1, "mamba_d_head": 32, "mamba_n_groups": 1, "mamba_expand": 1}


def hybrid(family="granitemoehybrid", **settings):
    model = tiny(family, **FAMILIES[family] | settings)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A slow decay, so that a token's past matters.
            weight.data.uniform_(-3, -1)
        elif name.endswith("dt_bias"):
            weight.data.normal_()
    return model


def holed(lengths=(12, 9)):
    inputs = batch(lengths, side="left")
    inputs["attention_mask"][0, 2:4], inputs["labels"][0, 2:5] = 0, -100
    return inputs


def packed(apart):
    real = apart["attention_mask"].bool()
    inputs = {name: apart[name][real][None] for name in ("input_ids", "labels")}
    return inputs | {"position_ids": (real.cumsum(1) - 1)[real][None]}


@pytest.mark.parametrize(
    ("family", "settings", "layers"),
    [
        ("granitemoehybrid", {}, {"block": 2}),
        ("bamba", {"mamba_conv_bias": False}, {"block": 2}),
        ("nemotron_h", {}, {"block": 3}),
        ("mamba2", {}, {"block": 1}),
        ("falcon_h1", {}, {}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}, {}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}, {}),
    ],
)
def test_each_family_on_any_padding_and_packed(family, settings, layers):
    reference, fused = pair(hybrid(family, **settings))
    for inputs in (batch((70, 1, 9)), holed(), batch((8, 8))):
        assert_trains_alike(reference, fused, inputs)
        assert fused.report.ran.items() >= ({"mamba": 1, "unpad": 1} | layers).items()
    apart = batch((7, 5, 2), prompt=1)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(loss_and_gradients(fused, packed(apart)), loss_and_gradients(reference, apart))


@pytest.mark.parametrize(
    ("family", "recompute"),
    [("granitemoehybrid", "none"), ("granitemoehybrid", "mlp"), ("bamba", "offload"), ("nemotron_h", "full")],
)
def test_every_level_of_recompute(family, recompute):
    reference, fused = pair(hybrid(family), recompute=recompute, strict=True)
    assert_trains_alike(reference, fused, holed())


@pytest.mark.parametrize("options", [{}, {"block": False}])
def test_on_the_kernels(launches, options):
    # The norm would undo a single head's scale, and leave of D's gradient little but rounding.
    heads = ONE_HEAD | {"mamba_n_heads": 2, "mamba_d_head": 16}
    model = hybrid(**heads, layer_types=["mamba"], num_hidden_layers=1)
    reference, fused = pair(model, backend="triton", loss=False, **options)
    assert_trains_alike(reference, fused, holed((7, 3)) | {"use_cache": False})
    assert (launches.count("mamba_output_kernel"), launches.count("gated_norm_backward_kernel")) == (1, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora(family):
    peft = pytest.importorskip("peft")
    # peft refuses `out_proj` in the other families.
    targets = ["in_proj", "out_proj"] if family in ("granitemoehybrid", "bamba") else ["in_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    reference, fused = pair(peft.get_peft_model(hybrid(family), config))
    assert_trains_alike(reference, fused, holed())
    assert fused.report.ran["mamba"] == 1 and fused.report.ran.get("block") == fused.report.fused.get("block")


@pytest.mark.parametrize(("family", "autocast"), [("mamba2", None), ("falcon_h1", torch.bfloat16)], ids=str)
def test_bf16_is_as_near_to_fp32_as_the_original(family, autocast):
    exact, inputs = hybrid(family).bfloat16().float(), batch((70, 30))
    reference, fused = pair(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    truths = loss_and_gradients(exact, inputs)
    ours, theirs = (loss_and_gradients(model, inputs, autocast) for model in (fused, reference))
    for name in (name for name, truth in truths.items() if truth.ndim > 1):
        assert distance(ours[name], truths[name]) <= 2 * distance(theirs[name], truths[name]), name
    assert fused.report.ran["mamba"] == 1


def test_a_batch_that_keeps_its_padding_still_has_the_fused_mixer():
    reference, fused = pair(hybrid())
    inputs = holed()
    inputs["labels"] = inputs["input_ids"]
    with pytest.warns(UserWarning, match="predicted from a pad position"):
        assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["mamba"] == 1 and "block" not in fused.report.ran


def test_a_projection_whose_bias_lets_padding_in():
    reference, fused = pair(hybrid(mamba_proj_bias=True))
    for inputs in (batch(), holed()):
        assert_trains_alike(reference, fused, inputs)


def test_generation_takes_the_models_own_path():
    reference, fused = (model.eval() for model in pair(hybrid()))
    inputs = batch(side="left")
    del inputs["labels"]
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        for model in (fused, reference)
    )
    assert distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 2e-5


def test_the_option_turns_it_off():
    reference, fused = pair(hybrid(), mamba=False)
    assert_trains_alike(reference, fused, batch())
    assert "mamba" not in fused.report.fused | fused.report.ran


def test_limits_that_change_after_the_rewrite_are_followed():
    reference, fused = pair(hybrid())
    fused(**batch())
    for model in (reference, fused):
        model.model.layers[0].mamba.time_step_limit = (0.5, 0.9)
    with pytest.warns(UserWarning, match="probed again"):
        assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["mamba"] == 1


@pytest.mark.parametrize(
    "change", [{"D": None}, {"dt_limit": (1e-4, 1e30)}, {"dt_limit": (0.0, 1e3)}], ids=str
)
def test_a_mixer_that_computes_something_else_is_declined(monkeypatch, change):
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as code

    model, scan = hybrid(), code.mamba2_chunk_scan
    monkeypatch.setattr(code, "mamba2_chunk_scan", lambda *args, **kwargs: scan(*args, **kwargs | change))
    reference, fused = pair(model)
    assert any(reason.startswith("mamba:") for _, reason in fused.report.skipped)
    assert_trains_alike(reference, fused, batch())
    assert "mamba" not in fused.report.ran


def test_a_hook_on_the_norm_is_called():
    (reference, fused), inputs = pair(hybrid()), batch((8, 8))
    for model in (reference, fused):
        model.model.layers[0].mamba.norm.register_forward_hook(lambda module, args, y: 2 * y)
    assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["mamba"] == 1


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1"])
def test_verify_sees_a_kernels_wrong_gradient(monkeypatch, family):
    from liger_lightning.ops import _mamba_scan

    class Halved(_mamba_scan.TorchScan):
        is_fused = True

        def supports(self, x, backend):
            return True

        def backward(self, *args):
            dxbc, ddt, da_log, *rest = super().backward(*args)
            return [dxbc, ddt, da_log / 2, *rest]

    verifying(model := hybrid(family))
    monkeypatch.setattr(_mamba_scan, "BACKENDS", (Halved(),))
    with pytest.raises(verify.VerificationError, match="A_log"):
        model(**batch())


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("rate", [2.5, 6.0])
def test_verify_accepts_decays_so_near_0_that_the_original_loses_their_gradient(rate):
    model = hybrid(mamba_chunk_size=256)
    mixer = model.model.layers[0].mamba
    mixer.A_log.data.fill_(rate), mixer.dt_bias.data.fill_(2.0), mixer.in_proj.weight.data[-4:].mul_(0.05)
    report = verifying(model).stats.report
    model(**batch((300, 20)))
    assert report.ran["mamba"] == 1


def test_verify_leaves_room_for_the_originals_scan():
    with torch.device("meta"):
        config = transformers.Mamba2Config(num_hidden_layers=1, hidden_size=512, num_heads=16, vocab_size=97)
        model = transformers.Mamba2ForCausalLM(config)
    # A GiB holds three products of 256 x 16 x 128 floats for each of 85 tokens in two rows.
    assert 70 < verify._longest_that_fits(model, torch.device("cpu")) <= 85


@pytest.mark.filterwarnings("error:liger_lightning")
def test_an_installed_package_of_kernels_is_left_to_generation(monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as code

    def refuse(*args, chunk_size, D, dt_bias, dt_limit, return_final_states, dt_softplus=False):
        raise RuntimeError("the package ran")

    reference, inputs = hybrid(), batch()
    expected = loss_and_gradients(reference, inputs)
    names = ("mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined")
    monkeypatch.setitem(sys.modules, "kernels_of_a_peer", SimpleNamespace(**dict.fromkeys(names, refuse)))
    for name in names:
        choose = hub_kernels.use_kernel_func_from_hub_with_fallback(name, "kernels_of_a_peer")
        monkeypatch.setattr(code, name, choose(inspect.unwrap(getattr(code, name))))
    report = verifying(reference).stats.report
    assert_same(loss_and_gradients(reference, inputs), expected)
    assert (report.ran["block"], report.ran["mamba"]) == (2, 1)
    with pytest.raises(RuntimeError, match="the package ran"):
        reference.generate(inputs["input_ids"], max_new_tokens=1)


def test_a_convolution_that_is_offloaded_is_fetched_by_the_mixers_own_code():
    accelerate = pytest.importorskip("accelerate")
    reference, inputs = hybrid(), holed()
    offloaded = copy.deepcopy(reference)
    accelerate.cpu_offload(offloaded.model.layers[0].mamba.conv1d, torch.device(DEVICE))
    report = apply(offloaded)
    assert distance(offloaded(**inputs).loss, reference(**inputs).loss) < 2e-5
    assert "unpad" in report.ran and "mamba" not in report.ran


@pytest.mark.parametrize("level", ["none", "cheap", "full"])
def test_the_memory_model_is_what_is_saved(level):
    sizes, growth = {"hidden_size": 128, "head_dim": 32, "mamba_d_head": 64}, []
    for kinds in (["attention"], ["attention", "mamba"]):
        model = hybrid(**sizes, layer_types=kinds, num_hidden_layers=len(kinds))
        apply(model, recompute=level)
        growth.append(saved_bytes(model, batch((30, 30))) - saved_bytes(model, batch((10, 10))))
    expected = bytes_per_token(layer_widths(model)[1], 4, 4, True)[level]
    assert (growth[1] - growth[0]) / 40 == pytest.approx(expected, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bf16", "mixed"])
def test_bf16_at_a_models_head_sizes(launches, autocast):
    sizes = {"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_expand": 32}
    exact, inputs = hybrid(**sizes).bfloat16().float(), batch((700, 64, 129))
    reference, fused = pair(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    truths = loss_and_gradients(exact, inputs)
    ours, theirs = (loss_and_gradients(model, inputs, autocast) for model in (fused, reference))
    for name, truth in truths.items():
        allowed = 2 * max(distance(theirs[name], truth), torch.finfo(torch.bfloat16).eps)
        assert distance(ours[name], truth) <= allowed, name
    assert fused.report.ran["block"] == 2 and "mamba_heads_backward_kernel" in launches


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_an_adapters_bias_lets_left_padding_through():
    reference, fused = pair(with_lora(hybrid("mamba2"), target_modules=["in_proj"], lora_bias=True))
    assert_trains_alike(reference, fused, holed())


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_bias_that_is_added_later_is_noticed():
    reference, fused = pair(hybrid("mamba2"))
    fused(**holed())
    for model in (reference, fused):
        linear = model.backbone.layers[0].mixer.in_proj
        linear.bias = torch.nn.Parameter(torch.linspace(-1, 1, linear.out_features, device=DEVICE))
    assert_trains_alike(reference, fused, holed())
