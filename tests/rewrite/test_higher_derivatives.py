"""On a whole rewritten model, second derivatives and torch.func are right, or an error whose advice works."""

import pytest
import torch

from liger_lightning import revert
from tests.models import assert_same, batch, gradients, pair, tiny

pytestmark = pytest.mark.filterwarnings("ignore:liger_lightning")


def penalty_on(name, reads_logits=False):
    def script(model, inputs):
        output = model(**inputs)
        loss = output.logits.square().mean() if reads_logits else output.loss
        (grad,) = torch.autograd.grad(loss, model.get_parameter(name), create_graph=True)
        (loss + 10 * grad.square().sum()).backward()
        return gradients(model)

    return script


def by_torch_func(model, inputs):
    weights = {name: x.detach() for name, x in model.named_parameters()}
    return torch.func.grad(lambda own: torch.func.functional_call(model, own, (), inputs).loss)(weights)


@pytest.mark.parametrize("options", [{}, {"block": False}, {"loss": False}, {"unpad": False}], ids=str)
@pytest.mark.parametrize(
    "script",
    [
        penalty_on("lm_head.weight"),
        penalty_on("lm_head.weight", reads_logits=True),
        penalty_on("model.embed_tokens.weight"),
        penalty_on("model.norm.weight", reads_logits=True),
        by_torch_func,
    ],
)
def test_right_or_refused(script, options):
    (reference, fused), inputs = pair(tiny(attn_implementation="eager"), **options), batch()
    try:
        ours = script(fused, inputs)
    except RuntimeError as error:
        assert "revert(model)" in str(error)
        fused.zero_grad()
        revert(fused)
        ours = script(fused, inputs)
    assert_same(ours, script(reference, inputs), 1e-4)
