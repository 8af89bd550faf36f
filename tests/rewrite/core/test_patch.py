"""Generation runs the model's own code, for that call and thread alone."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from liger_lightning.rewrite.modules import leaf
from tests.models import assert_trains_alike, batch, pair, tiny


def generated(model, inputs):
    given = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    output = model.generate(**given, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


def test_generation_checks_no_module_and_is_the_originals_bit_for_bit(monkeypatch):
    (reference, fused), inputs = pair(tiny(pad_token_id=0)), batch(side="left")
    with monkeypatch.context() as patch:
        patch.delattr(leaf.Leaf, "current")
        assert torch.equal(generated(fused, inputs), generated(reference, inputs))
    assert_trains_alike(reference, fused, inputs)
    assert fused.report.ran["block"] == 2


def test_another_thread_trains_fused_meanwhile():
    (_, generating), (_, training) = pair(tiny(pad_token_id=0)), pair(tiny())
    with ThreadPoolExecutor(1) as threads:

        def train(*_):
            threads.submit(lambda: training(**batch())).result()

        generating.get_input_embeddings().register_forward_hook(train)
        generated(generating, batch((4,)))
    assert training.report.ran["block"] == 2


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_shallow_copy_generates_with_its_own_weights():
    (reference, fused), inputs = pair(tiny(pad_token_id=0)), batch((4,))
    for model in (reference, fused):
        model.earlier, model.model.norm = [model.model.norm], copy.copy(model.model.norm)
        model.model.norm._parameters = {"weight": torch.nn.Parameter(model.earlier[0].weight * 2)}
    assert torch.equal(generated(fused, inputs), generated(reference, inputs))
