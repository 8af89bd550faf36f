"""Models whose rows cannot be shared are refused. tests/distributed/shared_rows.py trains the others."""

import pytest
from torch import nn

import liger_lightning
from liger_lightning.rewrite.sequence_parallel import CannotShareRows, require_shareable
from tests.models import BEFORE_5, tiny

_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("family", "settings", "options", "ranks", "cause"),
    [
        ("llama", {}, {}, 3, "its 4 attention heads do not divide"),
        ("llama", {}, {"unpad": False}, 2, "unpad=False"),
        ("llama", {}, {"unpad": False, "block": False}, 2, "Leave unpad and block on"),
        ("llama", {"attention_dropout": 0.1}, {}, 2, "LlamaAttention does not run on our attention"),
        ("mixtral", _EXPERTS | {"output_router_logits": True}, {}, 2, "Turn output_router_logits off"),
        pytest.param(
            *("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, 2, "Lfm2ShortConv does not run"),
            marks=pytest.mark.skipif(BEFORE_5, reason="needs transformers 5"),
        ),
    ],
)
def test_refusals(family, settings, options, ranks, cause):
    model = tiny(family, **settings)
    liger_lightning.apply(model, **options)
    with pytest.raises(CannotShareRows, match=cause):
        require_shareable(model, ranks)


def test_a_linear_layer_that_mixes_tokens_is_refused():
    class Mixing(nn.Linear):
        def forward(self, x):
            return super().forward(x + x.mean(-2, keepdim=True))

    model = tiny()
    model.model.layers[0].mlp.up_proj.__class__ = Mixing
    liger_lightning.apply(model)
    with pytest.raises(CannotShareRows, match="Use another kind of adapter or linear layer"):
        require_shareable(model, 2)


def test_a_model_that_is_not_rewritten_is_refused():
    with pytest.raises(CannotShareRows, match="rewritten layers"):
        require_shareable(tiny(), 2)
