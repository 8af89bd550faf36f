"""The fused block: precision, recomputation and adapters."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING

from liger_lightning import apply
from liger_lightning.block import memory
from liger_lightning.block.recompute import Recompute
from tests.accuracy import BACKENDS, DEVICE, assert_accurate
from tests.models import BEFORE_5, assert_trains_alike, batch, loss_and_gradients, pair, tiny

LEVELS = ["none", "cheap", "mlp", "full"]
FAMILIES = {"qwen2": {}, "qwen3": {}, "phi3": {}, "mpt": {"attn_config": {"clip_qkv": 1.0}}}
FAMILIES |= {
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8, "attn_implementation": "eager"},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.3, "hidden_act": "relu2"},
    "gpt_neox": {},
    "cohere": {},
    "glm": {},
}
CAPPED = FAMILIES["gemma2"]
# Wide enough for rounding errors to average out, and with a head size that the GPU's attention kernels take.
WIDER = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.0}
HALVES = [torch.bfloat16, torch.float16] if DEVICE == "cuda" else [torch.bfloat16]


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    settings = {
        "r": 8,
        "lora_alpha": 12,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    } | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def blocks_run(loss):
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return sum(node.name() == "_BlockBackward" for node in nodes)


def saved_bytes(model, inputs):
    storages = {}

    def note(x):
        if type(x) is torch.Tensor:
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model(**inputs).loss
    assert loss.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_level_trains_alike_and_keeps_less(family):
    reference, inputs, kept = tiny(family, **FAMILIES[family]), batch(), []
    for level in LEVELS:
        fused = pair(reference, recompute=level)[1]
        assert blocks_run(fused(**inputs).loss) == 2
        assert_trains_alike(reference, fused, inputs)
        kept.append(saved_bytes(fused, inputs))
        fused.gradient_checkpointing_enable()
        assert_trains_alike(reference, fused, batch((4, 3)))
        assert saved_bytes(fused, inputs) <= kept[-1]
    assert kept == sorted(set(kept), reverse=True)


@pytest.mark.parametrize(("family", "level"), list(zip(FAMILIES, LEVELS * 3, strict=False)))
def test_on_the_kernels(family, level, launches):
    assert_trains_alike(
        *pair(tiny(family, **FAMILIES[family]), recompute=level, backend="triton"), batch((4, 3))
    )
    assert "activation_backward_kernel" in launches


def test_a_level_that_cannot_be_honoured_is_said_aloud():
    model = tiny()
    model.model.layers = torch.nn.Sequential(*model.model.layers)
    with pytest.warns(UserWarning, match="recompute='full' has no effect"):
        assert "recompute='full' has no effect" in str(apply(model, recompute="full"))


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_full_recomputation_holds_on_the_padded_path():
    reference, fused = pair(tiny(), recompute="full")
    inputs = batch()
    inputs["labels"] = inputs["input_ids"]
    assert_trains_alike(reference, fused, inputs)
    assert saved_bytes(fused, inputs) < saved_bytes(reference, inputs) / 4


@pytest.mark.parametrize("options", [{}, {"block": False, "unpad": False}], ids=["blocks", "leaves"])
@pytest.mark.parametrize("lengths", [(96, 96), (96, 41, 70)], ids=["dense", "ragged"])
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "pure"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("family", ["qwen2", "mistral", "mpt", "lora"])
def test_half_precision_is_as_good_as_pytorch(family, dtype, autocast, lengths, options):
    check_half_precision(family, dtype, autocast, lengths, options)


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "pure"])
@pytest.mark.parametrize("family", ["gemma2", "olmo2", "granite", "gpt_neox", "glm"])
def test_other_layers_in_bf16(family, autocast):
    check_half_precision(family, torch.bfloat16, autocast, (96, 41, 70), {})


@pytest.mark.skipif("gemma4_text" not in CONFIG_MAPPING, reason="this transformers does not have it")
def test_gemma_4s_wide_heads_have_finite_gradients_in_bf16():
    """With these head sizes, no scale and a mask, cuDNN's attention gives NaN."""
    heads = {"head_dim": 256, "global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"]}
    model = tiny("gemma4_text", **heads, sliding_window=32, hidden_size_per_layer_input=0).bfloat16()
    report, inputs = apply(model), batch((96, 41, 70))
    results = loss_and_gradients(model, inputs)
    assert report.ran["unpad"] and all(x.isfinite().all() and x.any() for x in results.values())


@pytest.mark.parametrize(
    ("level", "frozen"), [("none", ["k_proj.bias"]), ("mlp", ["up_proj"]), ("full", ["_proj.weight"])]
)
def test_projections_that_are_cast_together_train_apart(level, frozen):
    check_half_precision("qwen2", torch.bfloat16, True, (96, 41), {"recompute": level}, frozen)


def test_gradients_of_projections_that_are_cast_together_accumulate():
    fused, inputs = pair(tiny("qwen2"))[1], batch()
    totals = []
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = fused(**inputs).loss
        loss.backward()
        totals.append([parameter.grad.clone() for parameter in fused.model.layers.parameters()])
    torch.testing.assert_close(totals[1], [2 * grad for grad in totals[0]])


def check_half_precision(family, dtype, autocast, lengths, options, frozen=()):
    if BEFORE_5 and family == "mpt":
        pytest.skip("transformers 4 cannot run MPT in float64")
    settings = {
        "mpt": {"d_model": 128, "n_heads": 2, "max_seq_len": 128},
        "mistral": WIDER | {"sliding_window": 50},
        "gemma2": WIDER | CAPPED | {"query_pre_attn_scalar": 64, "sliding_window": 60},
        "granite": WIDER | FAMILIES["granite"] | {"attention_multiplier": 0.125},
        "gpt_neox": WIDER | {"num_attention_heads": 2},
    }
    model = tiny("qwen3" if family == "lora" else family, **settings.get(family, WIDER))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= 0.4 if parameter.ndim == 2 else 1
            parameter.requires_grad_(not any(part in name for part in frozen))
    model = model if autocast else model.to(dtype)
    reference, fused = pair(with_lora(model) if family == "lora" else model, **options)
    inputs, work = batch(lengths), dtype if autocast else None

    def scaled(model):
        return model(**inputs).loss * 1024

    truth = loss_and_gradients(copy.deepcopy(reference).double(), scaled)
    plain, ours = loss_and_gradients(reference, scaled, work), loss_and_gradients(fused, scaled, work)
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name], name, dtype)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("level", ["cheap", "full"])
@pytest.mark.parametrize("family", ["qwen2", "mpt", "olmo2"])
def test_lora_is_fused(family, level, backend):
    reference, fused = pair(with_lora(tiny(family)), recompute=level, backend=backend, strict=True)
    assert blocks_run(fused(**batch((3,))).loss) == 2
    assert_trains_alike(reference, fused, batch((4, 3)))


def test_lora_added_later_disabled_doubled_and_merged():
    reference, fused = pair(tiny())
    reference, fused = (
        with_lora(model, target_modules=["v_proj", "down_proj"]) for model in (reference, fused)
    )
    for model in (reference, fused):
        model.add_adapter("second", model.peft_config["default"])
    fused.load_state_dict(reference.state_dict())
    inputs = batch()
    assert blocks_run(fused(**inputs).loss) == 2
    assert_trains_alike(reference, fused, inputs)
    with reference.disable_adapter(), fused.disable_adapter():
        torch.testing.assert_close(fused(**inputs).loss, reference(**inputs).loss)
    for model in (reference, fused):
        model.base_model.set_adapter(["default", "second"])
    assert_trains_alike(reference, fused, inputs)
    torch.testing.assert_close(fused.merge_and_unload()(**inputs).loss, reference(**inputs).loss)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["input_layernorm"]}], ids=str)
def test_other_adapters_are_called_as_modules(settings):
    reference, fused = pair(with_lora(tiny(), **settings))
    assert "block" not in fused.report.fused and "unpad" in fused.report.fused
    assert_trains_alike(reference, fused, batch())


def test_some_weights_frozen():
    reference = tiny("qwen2")
    for number, parameter in enumerate(reference.parameters()):
        parameter.requires_grad_(number % 3 == 1)
    assert_trains_alike(*pair(reference), batch())


def test_auto_picks_the_least_that_fits():
    layer = memory.LayerBytes({"cheap": 7, "mlp": 3, "full": 1, "offload": 0}, working=9, new_grads=0)
    # At "cheap" the peak is 7 + 7 + 9. Otherwise 1.05 * (2 + 9 + what all three keep) must fit.
    choices = {room: memory.choose([layer] * 3, room, loss=2) for room in (23, 22, 19, 17, 1)}
    assert choices == {
        23: ("cheap", "cheap", "cheap"),
        22: ("mlp", "mlp", "mlp"),
        19: ("full", "mlp", "mlp"),
        17: ("full", "full", "mlp"),
        1: ("full", "full", "full"),
    }
    # The host is used only where "full", which takes 1 + 1 + 9, does not fit.
    lean = {room: set(memory.choose([layer] * 3, room, 2, leanest=Recompute.OFFLOAD)) for room in (11, 10)}
    assert lean == {11: {"full"}, 10: {"full", "offload"}}
    # Where gradients set the peak, no level would help.
    assert set(memory.choose([layer._replace(new_grads=1000)] * 3, 100, 2)) == {"cheap"}


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_auto_fits_a_small_card():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "head_dim": 128}
    model = tiny(**sizes)
    report, optimizer = apply(model), torch.optim.AdamW(model.parameters(), fused=True)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 6 * 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        choices = []
        for length in (256, 2048, 4096):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**batch((length,) * 6)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            choices.append("".join(note for note in report.notes if "recompute" in note))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not choices[0] and choices[2] and choices[1] != choices[2]
