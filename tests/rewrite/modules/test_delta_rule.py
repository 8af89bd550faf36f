"""Models whose layers mix tokens by a gated delta rule, or by attention with an output gate."""

import copy
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from liger_lightning import apply
from liger_lightning.block.delta_rule import DeltaRule
from liger_lightning.block.memory import bytes_per_token
from liger_lightning.monitor.flops import flop_costs
from liger_lightning.rewrite.discovery.widths import layer_widths
from liger_lightning.rewrite.verify import VerificationError
from tests.accuracy import DEVICE, distance
from tests.block.test_block import saved_bytes
from tests.models import SIZES, assert_same, batch, loss_and_gradients, pair, tiny
from tests.rewrite.test_verify import verifying

pytestmark = pytest.mark.skipif(not hasattr(transformers, "Qwen3_5ForCausalLM"), reason="needs Qwen3.5")

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,  # With less, the norm of a first token's tiny output blows rounding up.
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
PROJECTIONS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj", "o_proj"]


def hybrid(family="qwen3_5_text", **settings):
    model = tiny(family, **HYBRID | ({} if family == "qwen3_5_text" else EXPERTS) | settings)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A slow decay, so that a token's past matters.
            weight.data.uniform_(-3, -1)
    return model


def assert_trains_alike(reference, fused, inputs):
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same(loss_and_gradients(fused, inputs), loss_and_gradients(reference, inputs))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_both_kinds_of_layer_are_blocks_on_any_padding(family):
    reference, fused = pair(hybrid(family), strict=True)
    holed = batch((12, 9))
    holed["attention_mask"][0, 4:6], holed["labels"][0, 4:7] = 0, -100
    for inputs in (batch((70, 1, 9)), batch(side="left"), holed, batch((8, 8))):
        assert_trains_alike(reference, fused, inputs)
        assert fused.report.ran == fused.report.fused
    assert (fused.report.ran["block"], fused.report.ran["delta_rule"]) == (2, 1)


@pytest.mark.parametrize("recompute", ["none", "mlp", "full", "offload"])
def test_every_level_of_recompute(recompute):
    reference, fused = pair(hybrid(), recompute=recompute)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 2


@pytest.mark.parametrize(
    ("options", "scans"), [({"recompute": "none"}, 2), ({"recompute": "full"}, 3), ({"block": False}, 2)]
)
def test_on_the_kernels(launches, options, scans):
    reference, fused = pair(hybrid(**ONE_HEAD), backend="triton", loss=False, **options)
    inputs = batch((5, 3))
    if "block" not in options:
        inputs["attention_mask"][0, 1], inputs["labels"][0, 2] = 0, -100
    assert_trains_alike(reference, fused, inputs)
    assert launches.count("delta_scan_kernel") == scans
    assert launches.count("gated_norm_backward_kernel") == 2


def test_packed_examples_start_afresh():
    reference, fused = pair(hybrid(), strict=True)
    apart = batch((7, 5, 2), prompt=1)
    real = apart["attention_mask"].bool()
    packed = {name: apart[name][real][None] for name in ("input_ids", "labels")}
    packed["position_ids"] = (real.cumsum(1) - 1)[real][None]
    assert_same(loss_and_gradients(fused, packed), loss_and_gradients(reference, apart))


@pytest.mark.parametrize("recompute", ["cheap", "full"])
def test_lora(recompute):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=PROJECTIONS, init_lora_weights=False)
    reference, fused = pair(peft.get_peft_model(hybrid(), config), recompute=recompute, strict=True)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 2


def test_a_batch_that_keeps_its_padding_still_has_the_fused_mixer():
    reference, fused = pair(hybrid())
    inputs = batch(side="left")
    inputs["labels"] = inputs["input_ids"]
    with pytest.warns(UserWarning, match="predicted from a pad position"):
        assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["delta_rule"] == 1 and "block" not in fused.report.ran


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_mixer_that_is_a_short_convolution_runs_on_real_tokens(launches, backend):
    model = tiny("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
    reference, fused = pair(model, backend=backend, loss=False)
    inputs = batch((6, 4), side="left", prompt=1)
    inputs["attention_mask"][0, 2], inputs["labels"][0, 2:4] = 0, -100
    for given in (inputs, batch((4, 4)), batch((5, 3))):
        assert_trains_alike(reference, fused, given)
    assert launches.count("convolution_kernel") == 9 * (backend == "triton")


def test_generation_takes_the_models_own_path():
    reference, fused = (model.eval() for model in pair(hybrid()))
    inputs = batch(side="left")
    del inputs["labels"]
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        for model in (fused, reference)
    )
    assert distance(torch.stack(ours.logits), torch.stack(theirs.logits)) < 2e-5


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU leaves products this small out of FP8")
def test_with_fp8():
    sizes = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "head_dim": 16}
    (reference, fused), inputs = pair(hybrid(**sizes), fp8=True), batch((12, 7))
    ours, theirs = (loss_and_gradients(model, inputs) for model in (fused, reference))
    assert fused.report.ran["fp8"] == fused.report.fused["fp8"] and not fused.report.skipped
    errors = [distance(ours[name], x) for name, x in theirs.items() if x.ndim == 2]
    assert min(errors) > 0.01 and max(errors) < 0.4


def test_the_option_turns_it_off():
    reference, fused = pair(hybrid(), delta_rule=False)
    assert_trains_alike(reference, fused, batch())
    assert "delta_rule" not in fused.report.fused | fused.report.ran
    assert (fused.report.ran["block"], fused.report.ran["half_block"]) == (1, 1)


@pytest.mark.parametrize("change", ["beta", "eps", "decay's gradient", "gate"])
def test_a_mixer_that_computes_something_else_is_declined(monkeypatch, change):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as code

    model, rule, l2norm = hybrid(), code.torch_chunk_gated_delta_rule, code.l2norm

    def other_rule(*args, g, beta, **kwargs):
        g, beta = (g, 2 * beta) if change == "beta" else (g.detach() + 0 * g, beta)
        return rule(*args, g=g, beta=beta, **kwargs)

    if change == "eps":
        monkeypatch.setattr(code, "l2norm", lambda x, dim, eps: l2norm(x, dim, 1e-7))
    elif change == "gate":
        model.model.layers[0].linear_attn.norm.activation = "gelu"
    else:
        monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", other_rule)
    reference, fused = pair(model)
    assert any(reason.startswith("delta_rule:") for _, reason in fused.report.skipped)
    assert_trains_alike(reference, fused, batch())
    assert "delta_rule" not in fused.report.ran


def test_one_layer_that_differs_by_its_number_is_declined(monkeypatch):
    model = hybrid(layer_types=["linear_attention"] * 2 + ["full_attention"], num_hidden_layers=3)
    kind = type(model.model.layers[0].linear_attn)
    forward = kind.forward

    def scaled(self, hidden_states, attention_mask=None, **kwargs):
        return forward(self, hidden_states, attention_mask=attention_mask, **kwargs) * (1 + self.layer_idx)

    monkeypatch.setattr(kind, "forward", scaled)
    reference, fused = pair(model)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.fused["delta_rule"] == fused.report.ran["delta_rule"] == 1


def test_in_its_vision_wrapper_with_an_image():
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    }
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 4, "patch_size": 2, "temporal_patch_size": 1}
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=SIZES | HYBRID | {"rope_parameters": rope},
        vision_config=vision,
        image_token_id=0,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(hybrid().model.state_dict())
    reference, fused = pair(model.to(DEVICE).train())
    inputs = batch(prompt=6)
    inputs["input_ids"][0, 1:5] = 0
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image = {name: x.to(DEVICE) for name, x in image.items()}
    assert_trains_alike(
        reference, fused, inputs | image | {"mm_token_type_ids": (inputs["input_ids"] == 0).int()}
    )
    assert (fused.report.ran["block"], fused.report.ran["delta_rule"]) == (2, 1)


def test_verify_sees_a_wrong_gradient_of_the_decay(monkeypatch):
    verifying(model := hybrid())
    model(**batch())
    backward = DeltaRule.backward

    def halved(*args):
        dparts, y, grads = backward(*args)
        return dparts, y, [*grads[:-1], grads[-1] / 2]

    monkeypatch.setattr(DeltaRule, "backward", halved)
    verifying(model := hybrid())
    with pytest.raises(VerificationError, match="dt_bias"):
        model(**batch())


@pytest.mark.filterwarnings("error:liger_lightning")
def test_verify_accepts_decays_so_near_0_that_the_original_loses_their_gradient():
    model = hybrid()
    mixer = model.model.layers[0].linear_attn
    mixer.A_log.data.fill_(2.5), mixer.dt_bias.data.fill_(1.0), mixer.in_proj_a.weight.data.mul_(0.05)
    report = verifying(model).stats.report
    model(**batch())
    assert report.ran["delta_rule"] == 1


@pytest.mark.filterwarnings("error:liger_lightning")
def test_an_installed_package_of_kernels_is_left_to_generation(monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.qwen3_5 import modeling_qwen3_5 as code

    def refuse(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
        raise RuntimeError("the package ran")

    reference, inputs = hybrid(), batch()
    expected = loss_and_gradients(reference, inputs)
    monkeypatch.setitem(sys.modules, "kernels_of_a_peer", SimpleNamespace(rule=refuse))
    choose = hub_kernels.use_kernel_func_from_hub_with_fallback("rule", "kernels_of_a_peer")
    chooser = choose(inspect.unwrap(code.torch_chunk_gated_delta_rule))
    monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", chooser)
    report = verifying(reference).stats.report
    assert_same(loss_and_gradients(reference, inputs), expected)
    assert (report.ran["block"], report.ran["delta_rule"]) == (2, 1)
    with pytest.raises(RuntimeError, match="the package ran"):
        reference.generate(inputs["input_ids"], max_new_tokens=1)


def test_a_convolution_that_is_offloaded_is_fetched_by_the_mixers_own_code():
    accelerate = pytest.importorskip("accelerate")
    reference, inputs = hybrid(), batch(side="left")
    offloaded = copy.deepcopy(reference)
    accelerate.cpu_offload(offloaded.model.layers[0].linear_attn.conv1d, torch.device(DEVICE))
    report = apply(offloaded)
    assert distance(offloaded(**inputs).loss, reference(**inputs).loss) < 2e-5
    assert "unpad" in report.ran and "delta_rule" not in report.ran


@pytest.mark.parametrize("level", ["none", "cheap", "full"])
@pytest.mark.parametrize("kind", HYBRID["layer_types"])
def test_the_memory_model_is_what_is_saved(kind, level):
    sizes, growth = {"hidden_size": 128, "head_dim": 64, "linear_value_head_dim": 64}, []
    for kinds in (["full_attention"], ["full_attention", kind]):
        model = hybrid(**sizes, layer_types=kinds, num_hidden_layers=len(kinds))
        apply(model, recompute=level)
        growth.append(saved_bytes(model, batch((30, 30))) - saved_bytes(model, batch((10, 10))))
    expected = bytes_per_token(layer_widths(model)[1], 4, 4, True)[level]
    assert (growth[1] - growth[0]) / 40 == pytest.approx(expected, rel=0.02)


def test_flops_count_the_state_and_no_pairs_in_a_delta_rule():
    model = hybrid()
    matrices = sum(x.numel() for name, x in model.named_parameters() if x.ndim > 1 and "embed" not in name)
    costs = flop_costs(model)
    assert (costs.per_token, costs.per_pair) == (6 * matrices + 18 * 4 * 8 * 6, 12 * 4 * 16)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["bf16", "mixed"])
def test_bf16_at_a_models_head_sizes(launches, autocast):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    sizes |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
    exact, inputs = hybrid(**sizes).bfloat16().float(), batch((700, 64, 129))
    reference, fused = pair(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    truths = loss_and_gradients(exact, inputs)
    ours, theirs = (loss_and_gradients(model, inputs, autocast) for model in (fused, reference))
    for name, truth in truths.items():
        allowed = 2 * max(distance(theirs[name], truth), torch.finfo(torch.bfloat16).eps)
        assert distance(ours[name], truth) <= allowed, name
    assert fused.report.ran["block"] == 2 and "delta_scan_backward_kernel" in launches
