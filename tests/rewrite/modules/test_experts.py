"""Whole models with experts: their routers' outputs, their adapters, and what they keep."""

import pytest
import torch

from tests.models import BEFORE_5, assert_same, assert_trains_alike, batch, pair, tiny

pytestmark = pytest.mark.skipif(BEFORE_5, reason="each expert was an MLP of its own")
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4},
}


def mixture(family, **settings):
    return tiny(family, num_experts_per_tok=2, experts_implementation="eager", **MIXTURES[family] | settings)


@pytest.mark.parametrize("family", MIXTURES)
def test_router_logits_and_their_loss_are_the_originals(family):
    (reference, fused), inputs = pair(mixture(family, router_aux_loss_coef=0.5)), batch(side="left")
    inputs["output_router_logits"] = True
    real = inputs["attention_mask"].flatten().bool()

    def routed(model):
        output = model(**inputs)
        return {"loss": output.aux_loss} | {n: x[real] for n, x in enumerate(output.router_logits)}

    assert_same(routed(fused), routed(reference))
    assert_trains_alike(reference, fused, inputs)
    assert (fused.report.ran["unpad"], fused.report.ran["experts"]) == (1, 2)


@pytest.mark.parametrize(
    ("family", "level", "backend"),
    [("qwen3_moe", "cheap", "torch"), ("qwen3_moe", "full", "torch"), ("gpt_oss", "cheap", "triton")],
)
def test_adapters_on_experts_are_pefts_with_no_merged_copy(family, level, backend, launches):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = mixture(family, num_hidden_layers=1)
    sizes = {x.numel() for x in model.parameters() if x.ndim == 3}
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **targets))
    (reference, fused), inputs = pair(model, recompute=level, backend=backend), batch((7, 4))
    assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["experts"] == 1 and bool(launches) == (backend == "triton")

    def copies(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            model(**inputs)
        own = {x.untyped_storage().data_ptr() for x in model.parameters()}
        held = [x.untyped_storage() for x in saved]
        return [x for x in held if x.nbytes() // 4 in sizes and x.data_ptr() not in own]

    assert copies(reference) and not copies(fused)
