"""Stock llm-foundry, in an environment of its own. docs/composer.md has the commands."""

import copy
import warnings

import pytest
import torch

from tests.models import VOCABULARY, assert_same, batch, tiny
from tests.peaks import full_logits

pytest.importorskip("llmfoundry")
from composer import Evaluator, Trainer
from llmfoundry.utils.builders import build_algorithm, build_composer_model

MPT = {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "vocab_size": VOCABULARY}
MPT |= {"attn_config": {"attn_impl": "torch", "alibi": True}, "loss_fn": "torch_crossentropy"}
MODELS = {
    "tied": {},
    "own head": {"tie_word_embeddings": False, "no_bias": True},
    "scaled and capped": {"logit_scale": 0.5, "final_logit_softcapping": 2.0},
    "gated": {"ffn_config": {"ffn_type": "mptglu", "ffn_act_fn": {"name": "silu"}}, "norm_type": "rmsnorm"},
}


def fit(model, rows, *algorithms):
    loader = torch.utils.data.DataLoader(rows, batch_size=4)
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), 0.3),
        algorithms=list(algorithms),
        train_dataloader=loader,
        eval_dataloader=Evaluator(label="eval", dataloader=loader, metric_names=list(model.train_metrics)),
        max_duration="2ep",
        device_train_microbatch_size=4,
        progress_bar=False,
        precision="fp32",
    )
    with full_logits(VOCABULARY, 4 * 12) as built, warnings.catch_warnings():
        warnings.filterwarnings("error", "liger_lightning")
        trainer.fit()
    groups = trainer.state.train_metrics, trainer.state.eval_metrics["eval"]
    return [{name: metric.compute().item() for name, metric in group.items()} for group in groups], built


@pytest.mark.parametrize("name", [*MODELS, "hugging face"])
def test_norms_activation_and_loss_are_fused_and_the_metrics_stay(name, tmp_path):
    kind, settings = "mpt_causal_lm", MPT | MODELS.get(name, {})
    if name == "hugging face":
        tiny().save_pretrained(tmp_path)
        kind, settings = "hf_causal_lm", {"pretrained_model_name_or_path": str(tmp_path), "pretrained": True}
    reference = build_composer_model(kind, settings, tokenizer=None)
    fused, inputs = copy.deepcopy(reference), batch((12, 4, 9, 11, 5, 12, 3, 10))
    inputs["labels"] = torch.where(inputs["labels"] < 0, -100, inputs["labels"] % 2)
    rows = [{key: x[row] for key, x in inputs.items()} for row in range(8)]
    liger = build_algorithm("liger", {})
    (expected, their_logits), (metrics, logits) = fit(reference, rows), fit(fused, rows, liger)
    assert liger.report.fused.keys() >= {"norm", "mlp", "loss"}, liger.report
    assert their_logits and not logits
    assert expected[0]["TokenAccuracy"] > 0 and len(expected[0]) == 3
    for ours, theirs in zip(metrics, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert_same(fused.state_dict(), reference.state_dict())
