"""Tokens that open several examples alike run once, and every result is that of each row run alone."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import liger_lightning
from benchmarks.small_families import TOKENS, build
from liger_lightning._compat.host_copies import on_host, send_batch
from liger_lightning.ops import _convolution
from liger_lightning.rewrite.core.batch_info import start_reading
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
from tests.rewrite.runtime.shared_rows import (
    FAMILIES,
    FORKING,
    alone,
    collated,
    forked,
    line_of,
    models,
    random_labels,
    random_rows,
    stats_of,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("error:liger_lightning")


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
