"""`verify` lets FP8's rounding pass, and still catches a wrong model."""

import pytest
import torch
import transformers

from liger_lightning import Options
from liger_lightning.block.fp8 import linear
from liger_lightning.rewrite.runtime.fp8 import choice
from liger_lightning.rewrite.trainers import TrainerRewrite
from liger_lightning.rewrite.verify import VerificationError
from tests.accuracy import DEVICE
from tests.block.fp8.reference import needs_fp8
from tests.models import SIZES, batch
from tests.rewrite.test_verify import reverse_rope

pytestmark = needs_fp8


def scale_the_products(patch, model):
    product = linear.product
    patch.setattr(linear, "product", lambda *args: product(*args) * 0.8)


def lose_some_tokens(patch, model):
    transposed = linear.transposed

    def spoilt(*args):
        factors = transposed(*args)
        factors[1].view(torch.uint8)[:, ::3] = 0
        return factors

    patch.setattr(linear, "transposed", spoilt)


def swap_siblings(patch, model):
    grads = linear.Fp8Siblings._weight_grads
    patch.setattr(
        linear.Fp8Siblings, "_weight_grads", lambda *args: [*(x := grads(*args))[:-2], *x[-2:][::-1]]
    )


@pytest.mark.parametrize("fault", [None, reverse_rope, scale_the_products, lose_some_tokens, swap_siblings])
def test_it_catches(fault, monkeypatch):
    """The batch is too short for FP8 on a GPU. Later ones may not be, so `verify` tries it all the same."""
    monkeypatch.setattr(choice, "LEAST_WIDTH", 0)
    settings = SIZES | {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    model.to(DEVICE, torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    fused, inputs = (
        TrainerRewrite(model, Options(fp8=True), torch.device(DEVICE)).models[model],
        batch((60, 30)),
    )
    with torch.no_grad():
        model.model(inputs["input_ids"], use_cache=False)
    if fault is None:
        assert model(**inputs).loss.isfinite() and fused.loss_is_verified
        return
    fault(monkeypatch, model)
    where = "LlamaDecoderLayer," if fault is reverse_rope else "with fp8=True,"
    with pytest.raises(VerificationError, match=where):
        model(**inputs)
