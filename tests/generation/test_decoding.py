"""The fast path gives the plain model's tokens, eagerly and as a graph, and declines what it cannot run."""

import copy
import gc
import weakref
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import liger_lightning
from benchmarks.workloads import Workload
from liger_lightning import generate
from liger_lightning.generation import decoding, sampler, stacked
from liger_lightning.ops._cache import Cache
from tests.accuracy import DEVICE
from tests.generation.support import assert_from, padded, prompts_of, seeded
from tests.models import BEFORE_5, SIZES, VOCABULARY, pair, tiny
from tests.rewrite.taped import TapedPool

pytestmark = pytest.mark.filterwarnings("error:liger_lightning. generate goes")
PROMPTS = prompts_of(9, 1, 4)
ENDS = list(range(0, VOCABULARY, 8))
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4}
MAMBA |= {"mamba_chunk_size": 8, "num_local_experts": 0, "shared_intermediate_size": 16}
FAMILIES = {
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "olmo2": {},
    "mpt": {"use_cache": True},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "qwen3_5_text": HYBRID,
    "granitemoehybrid": MAMBA,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def sample(model, prompts=PROMPTS, **options):
    defaults = {"max_new_tokens": 12, "num_return_sequences": 2, "eos_token_id": ENDS, "generator": seeded()}
    return generate(model, *padded(prompts), **defaults | options)


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return pair(tiny())


class Undone(TorchDispatchMode):
    """A real capture runs nothing. So this puts back what a taped one has changed in place."""

    def __init__(self):
        super().__init__()
        self.before = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.endswith("_"):
            self.before.append((args[0].detach(), args[0].clone()))
        return func(*args, **kwargs or {})


class CountedPool(TapedPool):
    replays = captures = 0

    @contextmanager
    def capture(self):
        def counted():
            CountedPool.replays += 1
            replay()

        undone = Undone()
        try:
            with undone, super().capture() as replay:
                yield counted
        finally:
            for x, before in reversed(undone.before):
                x.copy_(before)
        CountedPool.captures += 1


@pytest.fixture
def graphs(monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the other tests run real graphs")
    for module in (decoding, sampler):
        monkeypatch.setattr(module, "Pool", CountedPool)
    CountedPool.replays = CountedPool.captures = 0
    return CountedPool


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    if BEFORE_5 and family in ("gpt_oss", "qwen3_5_text", "granitemoehybrid", "lfm2"):
        pytest.skip("needs transformers 5")
    reference, model = pair(tiny(family, **FAMILIES[family]))
    assert_from(reference, PROMPTS, sample(model, temperature=0.8), 0.8)


def test_a_prompt_runs_once_and_ended_replies_stop_running(llama):
    rows = []
    with llama[1].model.embed_tokens.register_forward_hook(lambda _, __, y: rows.append(y.shape[:2])):
        result = sample(llama[1], num_return_sequences=4)
    running = result.mask.sum(0).tolist()
    assert rows[-len(running) :] == [(14, 1), *((count, 1) for count in running[1:])]
    assert running[-1] < 8


def test_the_cache_is_given_back_at_once(llama, monkeypatch):
    held, add = [], Cache.add

    def noting(cache, tensors, by_row):
        held.extend((weakref.ref(x), x.shape) for x in tensors)
        add(cache, tensors, by_row)

    monkeypatch.setattr(Cache, "add", noting)
    gc.disable()
    try:
        sample(llama[1])
        assert not any(x() is not None for x, _ in held)
    finally:
        gc.enable()
    assert [shape for _, shape in held[:4]] == [(2, 14, 8)] * 2 + [(2, 6, 11, 8)] * 2


def test_adapters_of_every_state():
    reference = peft.get_peft_model(tiny(num_hidden_layers=1), peft.LoraConfig(r=2, init_lora_weights=False))
    other = peft.LoraConfig(r=3, init_lora_weights=False, use_dora=True, target_modules=["k_proj", "lm_head"])
    reference.add_adapter("other", other)
    reference.base_model.set_adapter(["default", "other"])
    _, model = pair(reference)
    with reference.disable_adapter(), model.disable_adapter():
        assert_from(reference, PROMPTS, sample(model, max_new_tokens=3))
    assert_from(reference, PROMPTS, sample(model, max_new_tokens=3))


def test_four_bit_weights():
    pytest.importorskip("bitsandbytes")
    settings = SIZES | {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    model = Workload("", settings, 1, 8, "fp32", lora_rank=4, four_bit=True).build(torch.device(DEVICE))
    layers = [module for module in model.modules() if hasattr(module, "compute_dtype")]
    for layer in layers:  # As on a CPU on which an evaluation repacks the weights.
        layer.compute_dtype, layer.support_avx512bf16_for_cpu = torch.float32, True
    packed, expected = layers[0].weight.data.clone(), sample_through_transformers(model)
    assert torch.equal(layers[0].weight.data, packed)
    liger_lightning.apply(model)
    result = sample(model)
    assert torch.equal(result.tokens, expected.tokens)
    torch.testing.assert_close(result.logprobs, expected.logprobs, atol=1e-4, rtol=0)


def sample_through_transformers(model, reason="", **options):
    with pytest.warns(UserWarning, match=f"goes through transformers, because .*{reason}"):
        return sample(model, **options)


def test_under_autocast(llama):
    """Its error is at most twice that of transformers' own decoding."""
    errors = []
    for model, run in zip(llama, (sample_through_transformers, sample), strict=True):
        with torch.autocast(DEVICE, torch.bfloat16):
            tokens, _, logprobs = run(model, prompts=PROMPTS[:1], num_return_sequences=8, eos_token_id=[])
        logits = llama[0](torch.cat([PROMPTS[0].expand(8, -1), tokens], 1)).logits[:, 8:-1]
        errors.append((logits.log_softmax(2).gather(2, tokens[..., None])[..., 0] - logprobs).norm())
    assert 0 < errors[1] <= 2 * errors[0]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_replays_and_fewer_rows(family, graphs, monkeypatch):
    if BEFORE_5 and family != "llama":
        pytest.skip("needs transformers 5")
    monkeypatch.setattr(decoding, "_FREE_ROWS", 1)
    monkeypatch.setattr(decoding, "_STEPS_FOR_A_CAPTURE", 1)
    monkeypatch.setattr(decoding, "_REPLAYS_UNSEEN", 3)
    model = peft.get_peft_model(
        tiny(family, **FAMILIES.get(family, {})),
        peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False),
    )
    reference, model = pair(model)
    result = sample(model, max_new_tokens=24, num_return_sequences=4, top_k=50, top_p=0.9)
    assert graphs.captures > 1 and graphs.replays > 8
    assert_from(reference, PROMPTS, result)


def test_kernels_in_a_replay(graphs, launches, monkeypatch):
    if BEFORE_5:
        pytest.skip("needs transformers 5")
    monkeypatch.setattr(decoding, "_STEPS_FOR_A_CAPTURE", 1)
    settings = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "num_hidden_layers": 1,
    }
    reference, model = pair(tiny("qwen3_moe", **settings), backend="triton")
    result = sample(model, PROMPTS[2:], max_new_tokens=4, eos_token_id=[])
    assert (graphs.replays, launches.count("_decoding_attention_kernel")) == (2, 3)
    assert_from(reference, PROMPTS[2:], result)


def adapted_qwen():
    return peft.get_peft_model(
        tiny("qwen3", num_hidden_layers=1),
        peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False),
    )


def test_a_later_call_captures_at_once_and_sees_new_weights(graphs, launches, monkeypatch):
    monkeypatch.setattr(decoding, "_STEPS_FOR_A_CAPTURE", 1)
    models = pair(adapted_qwen(), backend="triton")
    options = {"prompts": PROMPTS[2:], "max_new_tokens": 3, "eos_token_id": []}
    sample(models[1], **options)
    assert graphs.replays == 1
    for model in models:
        for weight in model.parameters():
            weight.data.mul_(1.2)
    assert_from(models[0], PROMPTS[2:], sample(models[1], **options))
    assert graphs.replays == 3
    assert {"_add_adapters_kernel", "_normed_rope_kernel", "_draw_token_kernel"} <= set(launches)


def test_stacked_weights_give_way_before_the_batch_is_split(llama, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(stacked.Stacked, "forward", out_of_memory)
    monkeypatch.delattr(sampler.Request, "halves")
    assert_from(llama[0], PROMPTS, sample(llama[1]))


def test_a_hook_outside_the_layers_runs_for_each_token(llama, graphs):
    def shift(_, __, y):
        return y + 1

    with (
        llama[0].model.embed_tokens.register_forward_hook(shift),
        llama[1].model.embed_tokens.register_forward_hook(shift),
    ):
        with pytest.warns(UserWarning, match="without a CUDA graph, because a replay would skip a hook"):
            result = sample(llama[1])
        assert_from(llama[0], PROMPTS, result)
    assert not graphs.captures


def test_rope_that_changes_with_length(graphs):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    name = "rope_scaling" if BEFORE_5 else "rope_parameters"
    reference, model = pair(tiny(max_position_embeddings=21, **{name: rope}))
    with pytest.warns(UserWarning, match="without a CUDA graph, because .* waits for the device"):
        assert_from(reference, PROMPTS, sample(model))
    with pytest.warns(UserWarning, match="waits for the device"):  # A capture that failed is no evidence.
        sample(model)
    ours = sample_through_transformers(model, "RoPE changes", max_new_tokens=20)
    assert torch.equal(ours.tokens, sample_through_transformers(reference, max_new_tokens=20).tokens)


@pytest.mark.parametrize(
    ("path", "hook", "reason"),
    [
        ("model.embed_tokens", lambda _, __, y: y.cumsum(1), "other logits for a token alone"),
        ("model.layers.1.mlp", lambda _, __, y: y + 1, "a hook looks"),
    ],
)
def test_hooks_that_need_transformers(llama, path, hook, reason):
    sample(llama[1])  # What was learned without the hook must not count.
    with llama[1].get_submodule(path).register_forward_hook(hook):
        sample_through_transformers(llama[1], reason)


def test_a_mixer_that_cannot_decode():
    reference, model = pair(tiny("mamba", state_size=4))
    assert_from(reference, PROMPTS, sample_through_transformers(model, "no decoding step for MambaMixer"))


def test_a_model_that_counts_columns_gets_no_padding():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(vocab_size=VOCABULARY, encoder_layers=1, dropout=0.0, **sizes)
    model, prompts = transformers.BartForCausalLM(config).to(DEVICE), [*PROMPTS, PROMPTS[0].flip(0)]
    assert_from(model, prompts, sample_through_transformers(model, prompts=prompts))


@pytest.mark.skipif("llama4_text" not in transformers.CONFIG_MAPPING, reason="it needs Llama 4")
def test_a_temperature_that_counts_columns_gets_no_padding():
    """It sets in only during the replies, past the columns that a probe reaches."""
    settings = {"floor_scale": 14, "attn_scale": 1.0, "no_rope_layers": [0, 0], "intermediate_size_mlp": 32}
    reference, model = pair(tiny("llama4_text", num_local_experts=2, **settings))
    for sampled in (reference, model):
        assert_from(reference, PROMPTS, sample_through_transformers(sampled))


def test_a_cache_that_disagrees_with_the_forward_is_not_used(llama):
    with llama[0].model.embed_tokens.register_forward_hook(lambda _, __, y: y.cumsum(1)):
        with pytest.warns(UserWarning) as warned:
            result = sample(llama[0])
        assert_from(llama[0], PROMPTS, result)
    assert any("a whole forward for each token" in str(x.message) for x in warned)


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(TypeError, match="depend on the tokens after it"):
        sample_through_transformers(tiny("xlnet", d_head=8, d_inner=16))


def test_other_models_get_one_padded_batch(llama):
    shapes = []
    with llama[0].model.embed_tokens.register_forward_hook(lambda _, __, y: shapes.append(y.shape[:2])):
        sample_through_transformers(llama[0], "not rewritten")
    assert (6, 9) in shapes


def test_prompt_tuning(llama):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    reference, model = pair(peft.get_peft_model(copy.deepcopy(llama[0]), config))
    ours = sample_through_transformers(model)
    assert torch.equal(ours.tokens, sample_through_transformers(reference).tokens)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:liger_lightning. generate decodes without")
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_a_real_graph_gives_the_eager_tokens_and_frees_its_memory(family):
    eager = tiny(family, **FAMILIES.get(family, {})).bfloat16()
    model = copy.deepcopy(eager)
    liger_lightning.apply(eager, graphs=False), liger_lightning.apply(model)
    options = {"max_new_tokens": 40, "eos_token_id": [], "top_p": 0.9}
    expected = sample(eager, **options).tokens
    assert torch.equal(sample(model, **options).tokens, expected)
    before = torch.cuda.memory_allocated()
    assert torch.equal(sample(model, **options).tokens, expected)  # This call has no eager step.
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:liger_lightning. generate decodes without")
def test_a_real_graph_of_kernels_that_have_never_run():
    """Without the adapters a step runs other builds, and these are first launched in the capture."""
    reference, model = pair(adapted_qwen())
    assert_from(reference, PROMPTS, sample(model))
    with reference.disable_adapter(), model.disable_adapter():
        assert_from(reference, PROMPTS, sample(model))
