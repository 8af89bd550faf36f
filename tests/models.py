"""Tiny Hugging Face models on default configs, batches for them, and comparisons with the original."""

import copy

import pytest
import torch
import transformers

import liger_lightning
from tests.accuracy import DEVICE, distance

BEFORE_5 = int(transformers.__version__.split(".")[0]) < 5
BEFORE_4_53 = BEFORE_5 and int(transformers.__version__.split(".")[1]) < 53
MPT_IN_FLOAT64 = pytest.param(
    "mpt", marks=pytest.mark.skipif(BEFORE_5, reason="MPT's own mask overflows in the float64 reference")
)
VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OTHER_SIZES = {
    "mpt": {"vocab_size": VOCABULARY, "d_model": 48, "n_heads": 3, "n_layers": 2, "max_seq_len": 64},
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}


def tiny(family="llama", **settings):
    """Weights are large enough for attention to matter, and norm weights are not ones."""
    config = transformers.AutoConfig.for_model(family, **OTHER_SIZES.get(family, SIZES) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.15))
    return model.to(DEVICE).train()


def pair(model, **options):
    """The model as it is, and a rewritten copy."""
    fused = copy.deepcopy(model)
    fused.report = liger_lightning.apply(fused, **options)
    return model, fused


def batch(lengths=(12, 7, 9), side="right", prompt=2):
    """Padded rows whose first `prompt` tokens are no targets."""
    width = max(lengths)
    tokens = torch.randint(3, VOCABULARY, (len(lengths), width))
    column, lengths = torch.arange(width), torch.tensor(lengths)[:, None]
    offset = column if side == "right" else column - (width - lengths)
    mask = (offset >= 0) & (offset < lengths)
    labels = tokens.masked_fill(~mask | (offset < prompt), -100)
    return {
        "input_ids": tokens.to(DEVICE),
        "attention_mask": mask.long().to(DEVICE),
        "labels": labels.to(DEVICE),
    }


def gradients(model):
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad(set_to_none=True)
    return grads


def loss_and_gradients(model, inputs, autocast=None):
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        loss = inputs(model) if callable(inputs) else model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


def assert_same(ours, theirs, tolerance=2e-5):
    """For fp32: each value is within `tolerance` of the other's norm."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name] is None) == (expected is None), name
        if expected is not None:
            assert ours[name].dtype == expected.dtype, name
            error = distance(ours[name], expected)
            assert error <= tolerance, f"{name}: error {error:.3g}, allowed {tolerance:.3g}"


def assert_trains_alike(reference, fused, inputs):
    assert_same(loss_and_gradients(fused, inputs), loss_and_gradients(reference, inputs))
