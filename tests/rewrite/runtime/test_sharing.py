"""Tokens that open several examples alike run once, and every result is that of each row run alone."""

import copy
import random
from contextlib import nullcontext
from functools import cache, wraps

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

import liger_lightning
from benchmarks.small_families import TOKENS, build
from liger_lightning._compat.host_copies import on_host, send_batch
from liger_lightning.ops import _convolution
from liger_lightning.rewrite.core.batch_info import start_reading
from liger_lightning.rewrite.core.patch import rewrite_of
from tests.accuracy import DEVICE, distance
from tests.models import (
    BEFORE_5,
    VOCABULARY,
    assert_same,
    assert_trains_alike,
    loss_and_gradients,
    pair,
    tiny,
)
from tests.rewrite.modules.test_adapters import quantised
from tests.rewrite.modules.test_mamba import FAMILIES as MAMBA

pytestmark = pytest.mark.filterwarnings("error:liger_lightning")
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 11},
    "mpt": {},
    # With few experts, the gradient of the router's bias is as good as one number, which may nearly cancel.
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 11},
    "qwen3_5_text": HYBRID,
    "bamba": MAMBA["bamba"],
    "falcon_h1": MAMBA["falcon_h1"],
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gptj": {"rotary_dim": 4},
}
FORKING = dict.fromkeys(["bamba", "falcon_h1"], "mamba_states_kernel")
FORKING |= {"qwen3_5_text": "delta_scan_backward_kernel", "lfm2": "convolution_kernel"}


def with_slow_decays(model):
    """A fast one would hide the shared opening, and transformers would round its gradient away."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-2.0)
    return model


@cache
def _made(family, **options):
    if BEFORE_5 and family in ("qwen3_5_text", "bamba", "falcon_h1", "lfm2"):
        pytest.skip("needs transformers 5")
    return pair(with_slow_decays(tiny(family, **FAMILIES[family])), **options)


def models(family="llama", **options):
    return copy.deepcopy(_made(family, **options))


def stats_of(model):
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return rewrite_of(base).stats


def line_of(model):
    return stats_of(model).line(liger_lightning.Options())


def random_rows(seed):
    """Each row goes on from some point of an earlier one, which may be its end, or stops there."""
    draw = random.Random(seed)
    rows = [draw.choices(range(3, VOCABULARY), k=draw.randint(18, 28))]
    rows.append(rows[0][:10] + draw.choices(range(3, VOCABULARY), k=draw.randint(0, 12)))
    for _ in range(draw.randint(0, 4)):
        earlier = draw.choice(rows)
        opening = earlier[: draw.choice([0, len(earlier), draw.randint(1, len(earlier))])]
        more = draw.choice([0, 3, 10] if len(opening) > 2 else [3, 10])
        rows.append(opening + draw.choices(range(3, VOCABULARY), k=more))
    draw.shuffle(rows)
    return [torch.tensor(row, device=DEVICE) for row in rows]


def random_labels(rows, seed):
    """A shared token is a target in some rows only, and of other classes."""
    generator = torch.Generator().manual_seed(seed)
    labels = [torch.randint(-40, VOCABULARY, row.shape, generator=generator).to(DEVICE) for row in rows]
    for own in labels:
        own[own < 0], own[0], own[1] = -100, -100, 5
    return labels


def collated(rows, labels, layout="right"):
    positions = [torch.arange(len(row), device=DEVICE) for row in rows]
    fields = {"input_ids": rows, "labels": labels, "position_ids": positions}
    if layout == "packed":
        return {name: torch.cat(parts)[None] for name, parts in fields.items()}
    fields["attention_mask"] = [torch.ones_like(row) for row in rows]
    if layout == "right":
        del fields["position_ids"]
    return {
        name: pad_sequence(parts, True, -100 if name == "labels" else 0, padding_side=layout)
        for name, parts in fields.items()
    }


def alone(rows, labels):
    def loss(model):
        logits = torch.cat([model(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows])
        return F.cross_entropy(logits.float(), torch.cat([own[1:] for own in labels]))

    return loss


def forked(lengths=(6, 9, 0), opening=12):
    start = torch.randint(3, VOCABULARY, (opening,), device=DEVICE)
    # The rows differ from their first own token on.
    rows = [torch.cat([start, torch.arange(n, device=DEVICE) + 3 + i]) for i, n in enumerate(lengths)]
    return collated(rows, rows)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"block": False}),
        ("llama", {"recompute": "full"}),
        ("qwen3_5_text", {"block": False}),
    ],
    ids=str,
)
def test_random_trees_train_as_each_row_alone(family, options):
    reference, fused = models(family, **options)
    for seed in range(6):
        rows, layout = random_rows(seed), ("right", "packed", "left")[seed % 3]
        labels = random_labels(rows, seed)
        ours = loss_and_gradients(fused, collated(rows, labels, layout))
        assert_same(ours, loss_and_gradients(reference, alone(rows, labels)))
        # GPT-J's attention runs its own code, which takes no packed rows.
        assert stats_of(fused).repeats >= 10 or (family, layout) == ("gptj", "packed"), line_of(fused)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_on_the_kernels(family, launches):
    reference, fused = models(family, backend="triton", loss=False)
    assert_trains_alike(reference, fused, forked())
    assert "_attention_sum_visits_kernel" in launches


@pytest.mark.gpu
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gptj"])
def test_random_trees_in_bf16(family, launches):
    """The error against fp32 is at most twice the original's in bf16."""
    reference, fused = models(family)
    ours, theirs = [], []
    for seed in range(6):
        rows = random_rows(seed)
        labels = random_labels(rows, seed)
        truth = loss_and_gradients(reference, alone(rows, labels))
        for errors, model, inputs in (
            (ours, fused, collated(rows, labels)),
            (theirs, reference, alone(rows, labels)),
        ):
            found = loss_and_gradients(model, inputs, torch.bfloat16)
            errors += [distance(found[name], x) for name, x in truth.items() if x is not None]
        assert stats_of(fused).repeats
    assert sum(ours) <= 2 * sum(theirs)
    assert FORKING.get(family, "_attention_sum_visits_kernel") in launches


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "lfm2"])
def test_each_node_is_convolved_once(family, monkeypatch):
    fused, tokens, convolve = models(family, backend="torch")[1], [], _convolution.definition
    fused(**forked())
    monkeypatch.setattr(
        _convolution, "definition", lambda x, *a, **k: tokens.append(len(x)) or convolve(x, *a, **k)
    )
    fused(**forked((6, 9, 0), 12)).loss.backward()
    assert set(tokens) == {12 + 6 + 9}


def test_a_mixer_that_must_run_its_own_code_gets_each_rows_tokens():
    accelerate = pytest.importorskip("accelerate")
    reference, inputs = models("bamba")[0], forked()
    offloaded = copy.deepcopy(reference)
    accelerate.cpu_offload(offloaded.model.layers[0].mamba.conv1d, torch.device(DEVICE))
    liger_lightning.apply(offloaded)
    assert distance(offloaded(**inputs).loss, reference(**inputs).loss) < 2e-5
    assert stats_of(offloaded).repeats == 24


def test_each_node_is_multiplied_once():
    fused = models()[1]

    def products(inputs):
        inputs["labels"][:, 2:] = -100
        with FlopCounterMode(display=False) as counter:
            fused(**inputs).loss.backward()
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)

    assert products(forked((6, 9, 0), 12)) == products(forked((9, 9, 9), 0))


def test_the_line_says_how_much_was_shared(readouts):
    fused = models()[1]
    fused(**forked((6, 9, 0), 12))
    readouts.clear()
    fused(**forked((6, 9, 0), 12))
    assert len(readouts) == 1
    # 51 real tokens in 63 slots, of which 24 repeat.
    assert "19% of the batch was padding" in line_of(fused) and "47% of the batch's" in line_of(fused)
    for inputs in forked((6, 9, 1), 7), forked((90, 80), 8):
        fused(**inputs)
        assert "No prefix was shared, because too few tokens" in line_of(fused)


def test_turned_off():
    reference, fused = models(share_prefixes=False)
    assert_trains_alike(reference, fused, forked())
    assert "because share_prefixes or unpad is off" in line_of(fused)


@pytest.mark.parametrize("lengths", [(5, 5, 5), (0, 0), (6, 9, 0)])
def test_logits_keep_their_shape_and_take_any_weights(lengths):
    reference, fused = models()
    inputs = forked(lengths)
    weights = torch.randn(*inputs["input_ids"].shape, VOCABULARY, device=DEVICE)
    assert_trains_alike(reference, fused, lambda model: (model(**inputs).logits * weights).square().mean())
    assert stats_of(fused).repeats


def test_a_router_loss_counts_each_rows_tokens():
    settings = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    reference, fused = pair(tiny("mixtral", **settings))
    for inputs in forked(), forked((4, 4, 4)):
        assert_trains_alike(reference, fused, inputs)
        assert stats_of(fused).repeats == 24


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_the_users_checkpointing(reentrant):
    reference, fused = pair(with_lora(tiny()))
    for model in (reference, fused):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    first, second = forked(), forked((3, 0, 12))
    assert_trains_alike(reference, fused, lambda model: model(**first).loss + model(**second).loss)
    assert stats_of(fused).repeats == 24


def test_qlora_as_peft_prepares_it(tmp_path):
    reference, fused = pair(quantised(tmp_path, torch.float32, True))
    assert_trains_alike(reference, fused, forked())
    assert stats_of(fused).repeats == 24


def _assert_apart(reference, fused, inputs, cause):
    results = []
    for model in (fused, reference):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, inputs))
    assert_same(*results)
    assert not stats_of(fused).repeats and cause in line_of(fused)


def test_rows_stay_apart_under_noise_from_a_hook():
    reference, fused = models()
    fused(**forked())
    for model in (reference, fused):
        model.get_input_embeddings().register_forward_hook(lambda _, __, y: y + torch.rand_like(y))
    _assert_apart(reference, fused, forked(), "a hook on Embedding")


def test_rows_stay_apart_under_an_embedding_of_the_users():
    class Noisy(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (1 + torch.arange(len(ids), device=ids.device))[:, None, None]

    model = tiny()
    model.set_input_embeddings(Noisy(VOCABULARY, 32, device=DEVICE))
    _assert_apart(*pair(model), forked(), "Noisy has code")


def test_embeddings_that_are_given_get_a_gradient_in_each_row():
    reference, fused = models()
    inputs, grads = forked(), []
    ids = inputs.pop("input_ids")
    for model in (fused, reference):
        embedded = model.get_input_embeddings()(ids).detach().requires_grad_()
        grads += torch.autograd.grad(model(inputs_embeds=embedded, **inputs).loss, embedded)
    assert distance(*grads) < 2e-5 and "given embeddings" in line_of(fused)


def test_hidden_states_get_a_gradient_in_each_row():
    inputs, grads = forked((4, 4)), []
    for model in models():
        output = model(**inputs, output_hidden_states=True)
        grads += torch.autograd.grad(output.loss, output.hidden_states[0])
    assert distance(*grads) < 2e-5


def test_rows_stay_apart_at_other_positions():
    reference, fused = models()
    inputs = forked((4, 4))
    inputs["position_ids"] = torch.arange(16, device=DEVICE) * torch.tensor([[1], [3]], device=DEVICE)
    _assert_apart(reference, fused, inputs, "too few tokens")


def test_left_padding_without_positions_shares_only_within_a_column():
    reference, fused = pair(tiny("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
    rows = [
        row[mask > 0]
        for row, mask in zip(*map(forked((4, 7, 4)).get, ("input_ids", "attention_mask")), strict=True)
    ]
    inputs = collated(rows, random_labels(rows, 0), "left")
    del inputs["position_ids"]
    assert_trains_alike(reference, fused, inputs)
    assert stats_of(fused).repeats == 12


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda: with_lora(tiny(), lora_dropout=0.1), "Dropout"),
        (lambda: tiny(attention_dropout=0.1), "LlamaAttention"),
        (lambda: tiny("xglm", ffn_dim=48, dropout=0.1, attention_dropout=0.0), "XGLMModel"),
    ],
)
def test_rows_stay_apart_while_random_numbers_are_drawn(make, culprit):
    reference, fused = pair(make())
    fused(**forked())
    assert not stats_of(fused).repeats and f"{culprit} draws random numbers" in line_of(fused)
    for model in (reference, fused):
        for name, weight in model.eval().named_parameters():
            if name.endswith("k_proj.bias"):  # Its true gradient is zero.
                weight.requires_grad_(False)
    assert_trains_alike(reference, fused, forked())
    assert stats_of(fused).repeats == 24


@pytest.mark.parametrize("path", ["layers.0", "layers.0.mlp", "layers.0.self_attn", "norm", "embed_tokens"])
def test_a_function_round_a_forward_sees_the_whole_batch(path):
    reference, fused = pair(tiny(tie_word_embeddings=True))
    fused(**forked())

    def wrap(module):
        inner = module.forward

        @wraps(inner)
        def by_row(*args, **kwargs):
            y = inner(*args, **kwargs)
            first = y[0] if isinstance(y, tuple) else y
            first = first * (1 + torch.arange(len(first), device=DEVICE))[:, None, None]
            return (first, *y[1:]) if isinstance(y, tuple) else first

        module.forward = by_row

    for model in (reference, fused):
        wrap(model.model.get_submodule(path))
    with nullcontext() if path == "embed_tokens" else pytest.warns(match="a function wraps a forward"):
        for inputs in forked((4, 4, 4)), forked(), forked((5, 9, 2), 0):
            assert_trains_alike(reference, fused, inputs)


def test_rows_stay_apart_at_fractional_positions():
    inputs = forked((4, 4))
    inputs["position_ids"] = torch.arange(16, device=DEVICE) * torch.tensor([[1.0], [1.04]], device=DEVICE)
    _assert_apart(*models(), inputs, "not whole numbers")


def test_the_ids_of_a_recipes_packed_batch_are_read_from_their_copy_on_the_host():
    given = {"ids": torch.arange(3, 15).repeat(2, 2), "positions": torch.arange(12).repeat(2, 2)}
    sent = send_batch(given, torch.device("meta"))
    batch = start_reading((2, 24), None, *on_host(sent["positions"]), None, tokens=sent["ids"]).result
    assert batch.prefixes(False).repeats == 36


@pytest.mark.parametrize(
    ("family", "name"), [("gemma3", "token_type_ids"), ("qwen3_vl", "mm_token_type_ids")]
)
def test_a_vision_wrapper_shares_text(family, name):
    if BEFORE_5:
        pytest.skip("needs transformers 5")
    reference, fused = pair(build(family, False).to(DEVICE))
    inputs = forked()
    inputs["input_ids"] = inputs["input_ids"] % (TOKENS - 3) + 3
    inputs |= {name: torch.zeros_like(inputs["input_ids"]), "labels": inputs["labels"].clamp_max(TOKENS - 1)}
    assert_trains_alike(reference, fused, inputs)
    assert stats_of(fused).repeats == 24, line_of(fused)
