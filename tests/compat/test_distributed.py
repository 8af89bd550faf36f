"""Each private name behind sharding does what we use it for."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from liger_lightning._compat import distributed as compat
from liger_lightning._compat.fsdp_gradients import before_sum
from liger_lightning._compat.modules import is_flattened, is_fsdp_unit
from tests.models import tiny


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_the_store_is_the_groups_own(one_rank):
    before = one_rank.num_keys()
    compat.rendezvous_store("ours").set("key", "value")
    assert one_rank.num_keys() == before + 1


def test_fsdp1s_flat_parameters(one_rank):
    layer = torch.nn.Linear(3, 2, bias=False)
    assert not is_fsdp_unit(layer) and not is_flattened(layer.weight)
    wrapped = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
    assert is_fsdp_unit(layer) and is_flattened(layer.weight)
    assert set(compat.flattened_weights(wrapped)) == {(layer, "weight", (2, 3), True)}
    assert dict(compat.flat_shard_owners())[layer.weight] == ()


def test_fsdp2_sums_what_a_hook_has_given(one_rank):
    layer, seen = torch.nn.Linear(3, 2, bias=False), []
    layer.unused = torch.nn.Parameter(torch.ones(4))
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,)))

    def hook(weights):
        seen.extend(weight.has_gradient for weight in weights)
        weights[1].give_zeros()

    before_sum(layer, set(layer.parameters()), hook)
    layer(torch.ones(3)).sum().backward()
    assert seen == [True, False] and torch.equal(layer.unused.grad.to_local(), torch.zeros(4))


def test_a_checkpointed_layer_runs_twice():
    layer, calls = torch.nn.Tanh(), []
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    compat.checkpointed(layer)(torch.ones(1, requires_grad=True)).backward()
    assert len(calls) == 2


def test_transformers_initialises_a_module_again():
    model = tiny()
    assert compat.has_initialiser(model) and not compat.has_initialiser(model.lm_head)
    model.lm_head.weight.data.zero_()
    model.lm_head.weight._is_hf_initialized = True
    compat.forget_initialisation(model.lm_head.weight)
    compat.initialise(model, model.lm_head)
    assert model.lm_head.weight.any()
