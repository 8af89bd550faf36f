"""Blocks that share keys and values, take per-layer inputs and scale their output, as Gemma 4's do."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from liger_lightning import Options, generate
from liger_lightning.block import memory, tiles
from liger_lightning.rewrite.discovery.widths import layer_widths
from liger_lightning.rewrite.trainers import TrainerRewrite
from tests.accuracy import DEVICE, assert_accurate
from tests.block.fp8.fixtures import any_size as any_size
from tests.block.test_block import LEVELS, blocks_run, saved_bytes, with_lora
from tests.models import VOCABULARY, assert_same, assert_trains_alike, batch, loss_and_gradients, pair, tiny
from tests.rewrite.runtime.shared_rows import forked, stats_of

pytestmark = pytest.mark.skipif("gemma4_text" not in CONFIG_MAPPING, reason="this transformers lacks Gemma 4")

# Layers 0 and 1 lend their keys. Two layers borrow the first one's, and one the second one's.
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
    "num_kv_shared_layers": 3,
    "sliding_window": 4,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": VOCABULARY,
    "use_double_wide_mlp": True,
}
# The larger models share nothing. In their full layers, one projection makes the keys and the values.
LARGER = {"num_hidden_layers": 2, "layer_types": SHARING["layer_types"][:2], "num_kv_shared_layers": 0}
LARGER |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
PAIR = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16}


def gemma(**settings):
    model = tiny("gemma4_text", **SHARING | settings)
    with torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            layer.layer_scalar.fill_(0.6 + 0.2 * number)
        # Sharp scores and branches as large as the stream would magnify rounding, in the original too.
        for name, weight in model.named_parameters():
            weight.mul_(0.3 if ".q_norm" in name or ".post_" in name else 1)
    return model


@pytest.mark.parametrize("settings", [{}, LARGER], ids=["sharing", "larger"])
def test_every_level_trains_alike_and_keeps_less(settings):
    reference, inputs, kept = gemma(**settings), batch(), []
    for level in LEVELS:
        fused = pair(reference, recompute=level, strict=True)[1]
        assert blocks_run(fused(**inputs).loss) == len(reference.model.layers)
        assert_trains_alike(reference, fused, inputs)
        kept.append(saved_bytes(fused, inputs))
    assert kept == sorted(set(kept), reverse=True)
    for other in (batch((9, 9)), batch((5, 9, 1), "left")):
        assert_trains_alike(reference, fused, other)


@pytest.mark.parametrize("level", LEVELS)
def test_the_memory_model_counts_what_the_layers_save(level):
    model = pair(gemma(hidden_size_per_layer_input=16), recompute=level)[1]

    def saved(length):
        storages, pending, seen = {}, [(loss := model(**batch((length, 3))).loss).grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                for x in node.saved_tensors if node.name() == "_BlockBackward" else ():
                    storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        assert loss.requires_grad
        return sum(storages.values())

    counted = sum(memory.bytes_per_token(widths, 4, 4, True)[level] for widths in layer_widths(model))
    # The model leaves out what two layers lend, which shows only where they keep nothing else.
    counted += 2 * 2 * (8 + 16) * 4 if level == "full" else 0
    assert counted == pytest.approx((saved(20) - saved(10)) / 10, rel=0.1)


def test_packed_examples_give_what_they_do_alone():
    reference, fused = pair(gemma(), strict=True)
    rows = batch((7, 7))
    packed = {name: rows[name].view(1, -1) for name in ("input_ids", "labels")}
    packed["position_ids"] = torch.arange(7, device=DEVICE).repeat(2)[None]
    assert_same(loss_and_gradients(fused, packed), loss_and_gradients(reference, rows))
    assert fused.report.ran["block"] == 5


@pytest.mark.parametrize("wrapped", [False, True], ids=["alone", "in its wrapper"])
def test_shared_prefixes(wrapped):
    model = gemma(pad_token_id=0)
    if wrapped:
        config = AutoConfig.for_model("gemma4", text_config=model.config.to_dict())
        text, model = model.model, AutoModelForCausalLM.from_config(config).to(DEVICE).train()
        model.model.language_model.load_state_dict(text.state_dict())
    reference, fused = pair(model, strict=True)
    assert_trains_alike(reference, fused, forked((6, 9, 0)))
    assert fused.report.ran["block"] == 5 and stats_of(fused).repeats


@pytest.mark.filterwarnings("error:liger_lightning")
def test_generate_gives_the_originals_log_probabilities():
    reference, fused = pair(gemma().eval())
    prompt = batch((6,))["input_ids"]
    found = generate(fused, prompt, max_new_tokens=5, temperature=1.0, eos_token_id=[])
    logits = reference(torch.cat([prompt, found.tokens], 1)).logits[:, 5:-1]
    expected = logits.log_softmax(-1).gather(2, found.tokens[..., None])[..., 0]
    torch.testing.assert_close(found.logprobs, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("level", ["cheap", "full"])
def test_lora_on_the_kernels(level, launches):
    reference, fused = pair(with_lora(gemma(**PAIR)), recompute=level, backend="triton", loss=False)
    assert_trains_alike(reference, fused, batch((3, 2)))
    assert fused.report.ran["block"] == 2 and {"lora_mlp_backward_kernel", "rope_kernel"} <= set(launches)


@pytest.mark.parametrize("trained", ["layers.0.self_attn.k_proj", "layers.3.", "per_layer_model_projection"])
def test_gradients_reach_one_trained_part(trained):
    reference = gemma()
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_trains_alike(*pair(reference), batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_checkpoints_keep_the_gradients_of_shared_keys(reentrant):
    """The reference has no checkpoints: transformers' own reentrant ones lose those gradients."""
    reference, fused = pair(gemma(), strict=True)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = dict(vars(fused.model.layers[0]))
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 5 and vars(fused.model.layers[0]) == before


def test_a_forward_with_no_backward_leaves_no_keys_behind(monkeypatch):
    from transformers.models.gemma4 import modeling_gemma4

    fused, lent = pair(gemma())[1], []
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    fused(**batch())
    if not hasattr(modeling_gemma4, "KVSharingDict"):
        pytest.skip("this transformers uses a plain dict")

    def note(self, key, entry):
        self.data[key] = entry
        lent.append(weakref.ref(self))

    monkeypatch.setattr(modeling_gemma4.KVSharingDict, "__setitem__", note)
    fused(**batch())
    gc.collect()
    assert len(lent) == 2 and not any(x() for x in lent)


@pytest.mark.parametrize("level", ["cheap", "full"])
def test_backward_twice(level):
    results, inputs = [], batch()
    for model in pair(gemma(), recompute=level):
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        results.append(loss_and_gradients(model, lambda _, loss=loss: loss))
    assert_same(*results)


@pytest.mark.parametrize("level", ["mlp", "full"])
def test_the_mlp_in_tiles(level, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ROWS", 8)
    assert_trains_alike(*pair(gemma(), recompute=level), batch())


@pytest.mark.parametrize("level", ["cheap", "full"])
@pytest.mark.parametrize("settings", [LARGER, {}], ids=["larger", "sharing"])
def test_experts(settings, level):
    reference, fused = pair(gemma(**settings | EXPERTS), recompute=level, strict=True)
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == fused.report.ran["experts"] == len(fused.model.layers)


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize("layer", [0, 2], ids=["lender", "borrower"])
def test_one_layer_that_calls_its_children_shares_with_blocks(layer):
    model = with_lora(gemma(), use_dora=True, target_modules=[f"layers.{layer}.self_attn.q_proj"])
    reference, fused = pair(model.requires_grad_())
    assert_trains_alike(reference, fused, batch())
    assert fused.report.ran["block"] == 4


def test_the_factor_is_read_at_each_call_and_may_come_to_be_trained():
    reference, fused = pair(gemma())
    for change in (lambda x: x.mul_(2), lambda x: x.requires_grad_()):
        factors = [change(model.model.layers[1].layer_scalar) for model in (reference, fused)]
        assert_trains_alike(reference, fused, batch())
    assert_same({"factor": factors[1].grad}, {"factor": factors[0].grad})


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_backbone_that_cuts_its_rows_between_layers_runs_as_it_is():
    inputs = batch((9, 9))
    kept = inputs["labels"][:, -3:].contiguous()
    inputs |= {"logits_to_keep": 3, "labels": kept, "shift_labels": kept}
    assert_trains_alike(*pair(gemma(), unpad="always"), inputs)


@pytest.mark.parametrize("settings", [{}, EXPERTS], ids=["blocks", "half blocks"])
def test_verify_passes_and_leaves_the_gradients_whole(settings):
    fused = copy.deepcopy(reference := gemma(**settings))
    rewrite = TrainerRewrite(fused, Options(), torch.device(DEVICE))
    assert_trains_alike(reference, fused, batch())
    assert rewrite.models[fused].loss_is_verified


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "pure"])
def test_bf16_is_as_good_as_pytorch(autocast):
    sizes = {"hidden_size": 128, "head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 32}
    model = gemma(**sizes, intermediate_size=128, sliding_window=20)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.mul_(0.3)
    reference, fused = pair(model if autocast else model.bfloat16())
    # cuDNN can give the original NaN gradients at a width of 64, or where a window holds only padding.
    inputs, work = batch((70, 55)), torch.bfloat16 if autocast else None
    truth = loss_and_gradients(copy.deepcopy(reference).double(), inputs)
    plain, ours = (loss_and_gradients(model, inputs, work) for model in (reference, fused))
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name], name, torch.bfloat16)


@pytest.mark.usefixtures("any_size")
def test_fp8_leaves_the_third_branch_alone():
    model = gemma(hidden_size_per_layer_input=16)
    report = TrainerRewrite(model, Options(fp8=True, recompute="full"), torch.device(DEVICE)).report
    results = loss_and_gradients(model, batch())  # The first batch is verified.
    assert report.ran["fp8"] == 2 * 7 + 3 * 5 and all(x.isfinite().all() for x in results.values())
