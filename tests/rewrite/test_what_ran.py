"""`Report.ran`, the first step's line, and `strict`."""

import pytest
import torch
import transformers

from liger_lightning import Options, apply
from liger_lightning.rewrite.trainers import TrainerRewrite
from tests.accuracy import DEVICE
from tests.block.test_block import blocks_run, with_lora
from tests.models import SIZES, batch, tiny

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")


def test_ran_follows_the_latest_training_forward():
    model, inputs = tiny(), batch()
    report = apply(model)
    assert report.ran == {}
    assert blocks_run(model(**inputs).loss) == 2 and report.ran == report.fused
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
        with torch.no_grad():
            model(**inputs)
        assert report.ran == report.fused
        assert blocks_run(model(**inputs).loss) == 0 and not {"block", "unpad"} & report.ran.keys()
    model.gradient_checkpointing_enable()
    model(**inputs).loss.backward()
    assert report.ran == report.fused


def usual(model, inputs):
    return model(**inputs).loss


def reads_logits(model, inputs):
    output = model(**inputs)
    return output.loss + output.logits.square().mean()


def own_loss(model, inputs):
    return model(inputs["input_ids"], inputs["attention_mask"]).logits.mean()


def reward(model, inputs):
    return model(**inputs | {"labels": torch.ones(3, device=DEVICE)}).loss


def with_reward_head():
    config = transformers.LlamaConfig(**SIZES | {"pad_token_id": 0, "num_labels": 1})
    return transformers.LlamaForSequenceClassification(config).to(DEVICE)


def first_step(model, loss_of, **options):
    session = TrainerRewrite(model, Options(**options), torch.device(DEVICE))
    loss_of(model, batch((12, 6, 9))).backward()
    session.after_step(True)
    return session.report._first_step


def test_the_line_of_a_fast_step(capsys):
    line = first_step(tiny(), usual, strict=True)
    assert "2 of 2 layers ran as blocks, 25% of the batch was padding" in line and "Slow" not in line
    assert capsys.readouterr().out.count(line) == 1


@pytest.mark.parametrize(
    ("make", "loss_of", "cause"),
    [
        (tiny, reads_logits, "logits"),
        (tiny, own_loss, "the call has no labels"),
        (with_reward_head, reward, "its head is not a language model's. Use unpad='always'"),
        (lambda: with_lora(tiny(), use_dora=True), usual, "DoRA"),
    ],
)
def test_a_slow_path_is_named_and_strict_stops_at_it(make, loss_of, cause):
    assert cause in first_step(make(), loss_of).partition("Slow: ")[2]
    with pytest.raises(RuntimeError, match="strict=True"):
        first_step(make(), loss_of, strict=True)
