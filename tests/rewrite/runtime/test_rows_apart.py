"""Rows with equal ids stay apart wherever their values may differ."""

from contextlib import nullcontext
from functools import wraps

import pytest
import torch

from tests.accuracy import DEVICE, distance
from tests.models import (
    VOCABULARY,
    assert_same,
    assert_trains_alike,
    loss_and_gradients,
    pair,
    tiny,
)
from tests.rewrite.runtime.shared_rows import (
    collated,
    forked,
    line_of,
    models,
    random_labels,
    stats_of,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("error:liger_lightning")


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
