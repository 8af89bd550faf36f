import pytest
import torch
from torch import nn

from liger_lightning.distributed.later_weights import refuse_later_weights


def test_a_step_on_a_weight_that_was_unfrozen_later_is_refused_before_it_moves():
    model, other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2)
    model[0].requires_grad_(False)
    refuse_later_weights(model, list(model[1].parameters()))
    optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], 1.0)
    other(model(torch.ones(2))).sum().backward()
    optimizer.step()
    model.requires_grad_(True)(torch.ones(2)).sum().backward()
    before = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"0\.weight was added or unfrozen after"):
        optimizer.step()
    assert torch.equal(model[0].weight, before)
