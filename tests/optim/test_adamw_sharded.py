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
    with pytest.raises(RuntimeError, match="ZeRO"):
        AdamW([torch.ones(2, requires_grad=True)], max_grad_norm=1.0).step()
    leave_process_group()


def test_the_norm_spans_all_shards_or_is_refused(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
