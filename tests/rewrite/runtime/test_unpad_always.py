"""With `unpad="always"`, calls without a language model's labels skip their padding too."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.accuracy import DEVICE
from tests.models import SIZES, assert_same, assert_trains_alike, batch, pair, tiny


def products(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def unlabelled(lengths=(12, 7, 9), side="right"):
    inputs = batch(lengths, side)
    return inputs, inputs.pop("labels")


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_reward_head(side):
    config = transformers.LlamaConfig(**SIZES | {"pad_token_id": 0}, num_labels=1, initializer_range=0.2)
    model = transformers.LlamaForSequenceClassification(config).to(DEVICE)
    reference, fused = pair(model, unpad="always")
    inputs = unlabelled(side=side)[0] | {"labels": torch.tensor([0.5, -1.0, 2.0], device=DEVICE)}
    inputs["input_ids"] *= inputs["attention_mask"]
    assert_trains_alike(reference, fused, inputs)
    assert (fused.report.ran["unpad"], fused.report.ran["block"]) == (1, 2)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_loss_written_by_hand(side):
    (reference, fused), (inputs, labels) = pair(tiny(), unpad="always"), unlabelled(side=side)

    def loss(model):
        return F.cross_entropy(model(**inputs).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    assert_trains_alike(reference, fused, loss)
    assert (fused.report.ran["unpad"], fused.report.ran["block"]) == (1, 2)


@torch.no_grad()
def test_a_reference_pass_gives_the_real_tokens_logits_for_less_work():
    (reference, fused), (inputs, _) = pair(tiny().eval(), unpad="always"), unlabelled((30, 3, 3))
    real = inputs["attention_mask"].bool()
    assert_same({"logits": fused(**inputs).logits[real]}, {"logits": reference(**inputs).logits[real]})
    assert products(fused.model, inputs) == products(fused.model, unlabelled((12, 12, 12))[0])


@pytest.mark.parametrize("read", [lambda x: x.logits, lambda x: x.hidden_states[1]], ids=["logits", "states"])
def test_a_gradient_at_a_pad_position_is_an_error_that_names_the_option(read):
    fused = pair(tiny(), unpad="always")[1]
    output = fused(**unlabelled()[0], output_hidden_states=True)
    with pytest.raises(RuntimeError, match="reached a pad position, which unpad='always' never computed"):
        read(output).sum().backward()


def test_generation_is_the_originals():
    (reference, fused), (inputs, _) = pair(tiny().eval(), unpad="always"), unlabelled(side="left")
    ours, theirs = (x.generate(**inputs, max_new_tokens=5, pad_token_id=0) for x in (fused, reference))
    assert torch.equal(ours, theirs)
