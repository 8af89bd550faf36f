import copy
import os
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn

from liger_lightning.optim import AdamW
from liger_lightning.recipe.ranks import leave_process_group
from tests.accuracy import distance


def check_eight_bits(backend, layouts, place, folder):
    """Two ranks save with torch's tools. They go on bit for bit, and one process goes on as float64 does."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as tools

    def models(values):
        return nn.ParameterList(place(x, how) for x, (_, how) in zip(values, layouts, strict=True))

    def step(*pairs):
        grads = [torch.randn(shape) for shape, _ in layouts]
        for model, optimizer in pairs:
            for x, grad, (_, how) in zip(model, grads, layouts, strict=True):
                x.grad = place(grad, how) if hasattr(x, "placements") else grad.to(x.dtype)
            optimizer.step()
            optimizer.zero_grad()

    def values(model):
        return torch.cat([(x.full_tensor() if hasattr(x, "placements") else x).flatten() for x in model])

    def with_optimizer(model):
        return model, AdamW(model.parameters(), 0.1, state_bits=8, backend=backend)

    start = [torch.zeros(shape) for shape, _ in layouts]
    ours, truth = with_optimizer(models(start)), nn.ParameterList(x.double() for x in start)
    reference = truth, torch.optim.AdamW(truth.parameters(), 0.1)
    step(ours, reference), step(ours, reference)
    assert ours[1].state[ours[0][0]]["exp_avg_codes"].shape == ours[0][0].to_local().shape
    dcp.save(tools.get_optimizer_state_dict(*ours), checkpoint_id=folder)
    again = with_optimizer(copy.deepcopy(ours[0]))
    dcp.load(saved := tools.get_optimizer_state_dict(*again), checkpoint_id=folder)
    tools.set_optimizer_state_dict(*again, saved)
    whole = tools.StateDictOptions(full_state_dict=True)
    alone = with_optimizer(nn.ParameterList(tools.get_model_state_dict(ours[0], options=whole).values()))
    alone = with_optimizer(copy.deepcopy(alone[0]))
    tools.set_optimizer_state_dict(
        *alone, tools.get_optimizer_state_dict(*ours, options=whole), options=whole
    )
    back = with_optimizer(copy.deepcopy(ours[0]))
    whole.broadcast_from_rank0 = True  # Without it, torch takes only the keys that it expects.
    tools.set_optimizer_state_dict(*back, tools.get_optimizer_state_dict(*alone), options=whole)
    for _ in range(2):
        step(ours, again, alone, back, reference)
    assert torch.equal(values(ours[0]), values(again[0]))
    for model, _ in (ours, alone, back):
        assert distance(values(model), values(truth)) < 0.03


def check_eight_bits_under_fsdp1(model):
    from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType

    # FSDP1 counts on the copy to the host to keep the two moments apart, and on a CPU there is none.
    on_device = FullOptimStateDictConfig(offload_to_cpu=False)
    type(model).set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=on_device)
    first, second = (AdamW(model.parameters(), state_bits=8) for _ in range(2))
    first.step()
    saved = type(model).optim_state_dict(model, first)
    second.load_state_dict(type(model).optim_state_dict_to_load(model, second, saved))
    assert saved["state"]["bias"]["exp_avg"].shape == (4,)
    if model.bias.numel():
        torch.testing.assert_close(second.state_dict()["state"][1], first.state_dict()["state"][1])


def check_rank(rank, store):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    # Uneven shards, a shard that is empty on rank 1, a replicated DTensor and a plain tensor.
    layouts = [((5, 4), Shard(0)), ((1, 4), Shard(0)), ((3,), Replicate()), ((6,), None)]

    def place(x, placement):
        return x.clone() if placement is None else distribute_tensor(x.clone(), mesh, [placement])

    for backend in ["torch", "triton"] if os.environ.get("TRITON_INTERPRET") == "1" else ["torch"]:
        torch.manual_seed(0)
        whole = [nn.Parameter(torch.randn(shape)) for shape, _ in layouts]
        split = [nn.Parameter(place(x.detach(), how)) for x, (_, how) in zip(whole, layouts, strict=True)]
        optimizer = AdamW(split, 0.1, eps=0.1, max_grad_norm=1.0, backend=backend)
        reference = torch.optim.AdamW(whole, 0.1, eps=0.1)
        for _ in range(2):
            for x, shard, (_, how) in zip(whole, split, layouts, strict=True):
                x.grad = torch.randn_like(x)
                shard.grad = place(x.grad, how)
            optimizer.step()
            torch.testing.assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(whole, 1.0))
            reference.step()
        for x, shard in zip(whole, split, strict=True):
            torch.testing.assert_close(shard.full_tensor() if isinstance(shard, DTensor) else shard, x)

        check_eight_bits(backend, layouts, place, store.with_name(backend))

    split[2].grad = DTensor.from_local(torch.ones(3), mesh, [Partial()])
    with pytest.raises(RuntimeError, match="redistribute"):
        optimizer.step()
    for use_orig_params, strategy in product((False, True), ("FULL_SHARD", "NO_SHARD")):
        torch.manual_seed(0)
        plain = nn.Linear(4, 4)
        # Only rank 1 then holds a piece of a gradient.
        plain.weight.requires_grad_(not use_orig_params)
        model = FullyShardedDataParallel(
            copy.deepcopy(plain),
            sharding_strategy=ShardingStrategy[strategy],
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        optimizer, rows = AdamW(model.parameters(), max_grad_norm=1.0), torch.randn(2, 4)
        model(rows[rank]).square().mean().backward()
        plain(rows).square().mean().backward()
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(plain.parameters(), 1.0))
        if use_orig_params and strategy == "FULL_SHARD":
            check_eight_bits_under_fsdp1(model)
    early = AdamW(plain.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match="other ranks"):
        plain(rows).sum().backward()
    assert not early.state
    with pytest.raises(RuntimeError, match="ZeRO"):
        AdamW([torch.ones(2, requires_grad=True)], max_grad_norm=1.0).step()
    leave_process_group()


def test_the_norm_spans_all_shards_or_is_refused(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
