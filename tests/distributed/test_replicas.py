import pytest
import torch
import torch.distributed as dist
from torch import nn

from liger_lightning.distributed.replicas import Replicas


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_step_on_gradients_that_were_not_averaged_is_refused_before_it_moves(one_rank):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2)
    model.register_forward_hook(Replicas(list(model.parameters()), finds_unused=False))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model(x).sum().backward()
    model(x)  # No backward pass need follow.
    optimizer.step()
    model[0].requires_grad_(False)
    model(x).sum().backward()
    torch.optim.SGD(nn.Linear(2, 2).parameters(), 1.0).step()  # It is another model's.
    before = model[1].weight.clone()
    with pytest.raises(RuntimeError, match="not averaged over the ranks"):
        optimizer.step()
    assert torch.equal(model[1].weight, before)
