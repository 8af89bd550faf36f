"""Batches whose rows open alike, and the models that share their openings."""

import copy
import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import liger_lightning
from liger_lightning.rewrite.core.patch import rewrite_of
from tests.accuracy import DEVICE
from tests.models import (
    BEFORE_5,
    VOCABULARY,
    pair,
    tiny,
)
from tests.rewrite.modules.test_mamba import FAMILIES as MAMBA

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
