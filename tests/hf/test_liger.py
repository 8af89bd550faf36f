"""The callback for transformers' Trainer."""

import pytest
import torch
import transformers

from liger_lightning.hf import Liger
from tests.models import VOCABULARY, assert_same, batch, tiny
from tests.peaks import full_logits

pytest.importorskip("accelerate")


def accuracy(result):
    targets = result.label_ids[:, 1:]
    right = result.predictions[:, :-1].argmax(-1) == targets
    return {"accuracy": right[targets != -100].mean()}


def run(folder, *callbacks, **settings):
    torch.manual_seed(0)
    model, inputs = tiny(), batch((12, 4, 9, 11, 5, 12, 3, 10))
    inputs["labels"] = torch.where(inputs["labels"] < 0, -100, inputs["labels"] % 2)
    rows = [{name: x[row].cpu() for name, x in inputs.items()} for row in range(8)]
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    settings |= {"optim": "sgd", "learning_rate": 0.3, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(folder, use_cpu=not torch.cuda.is_available(), **settings)
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=accuracy,
        callbacks=list(callbacks),
    )
    with full_logits(VOCABULARY, 2 * 12) as built:
        trainer.train()
    scores = trainer.evaluate()
    return model.state_dict(), (scores["eval_loss"], scores["eval_accuracy"]), built


@pytest.mark.filterwarnings("error:liger_lightning")
def test_accumulation_and_metrics_are_the_same(tmp_path):
    weights, scores, built = run(tmp_path)
    assert built and scores[1] > 0
    fused_weights, fused_scores, built = run(tmp_path, Liger(verify=False))
    assert_same(fused_weights, weights)
    assert fused_scores == pytest.approx(scores, rel=1e-5) and not built


@pytest.mark.filterwarnings("error:liger_lightning")
def test_mixed_precision_stays_fused(tmp_path, capsys):
    liger = Liger(verify=False)
    try:
        assert not run(tmp_path, liger, bf16=True)[2]
    finally:
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
    # On a GPU, a note on graphs joins the report later.
    assert capsys.readouterr().out.count(str(liger.report).partition("\n  note     No CUDA")[0]) == 1
