"""The ranks of a sharded workload: torchrun's if it started the command, and otherwise simulated ones."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from . import machine
from .link import Link
from .workloads import Workload


def launched() -> int:
    """Returns how many ranks torchrun has started, or 0 without it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def is_first() -> bool:
    return not launched() or os.environ["RANK"] == "0"


def take_own_card() -> None:
    if launched() and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class Ranks:
    """It joins the workers that time the same contender, whom `key` names."""

    def __init__(self, workload: Workload, key: str) -> None:
        self.link = None if launched() else Link(workload.ranks)
        if launched():
            store, rank, size = next(dist.rendezvous("env://"))
            backend = "nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, rank=rank, world_size=size, store=dist.PrefixStore(key, store))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on some rank, so that all take the same steps."""
        found = torch.tensor(int(flag), device=machine.device())
        dist.all_reduce(found)
        return bool(found)

    def after_backward(self, weights: list[Tensor]) -> None:
        """Adds the time of DDP's sums, with none of it hidden."""
        if self.link is not None:
            self.link.travel(2 * sum(x.nbytes for x in weights if not isinstance(x, DTensor)))


def _divided(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Does the local part of DDP's averaging, whose own code fails on the fake process group."""
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer().div_(dist.get_world_size()))
    return done


def shard_peer(model: nn.Module, workload: Workload, is_replicated: bool) -> nn.Module:
    """Returns what to call: DDP round the model, or the model under FSDP2's fastest settings."""
    if is_replicated:
        replicated = nn.parallel.DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)
        if not launched():
            replicated.register_comm_hook(None, _divided)
        return replicated
    base = model.get_base_model() if workload.lora_rank else model
    dtype = None if workload.precision == "fp32" else torch.bfloat16
    mesh = init_device_mesh(machine.device().type, (dist.get_world_size(),))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    # Layers that stay gathered are faster. For frozen weights, that would be the replicated peer again.
    reshards = workload.lora_rank is not None
    units = [fully_shard(x, reshard_after_forward=reshards, **options) for x in base.model.layers]
    if not base.config.tie_word_embeddings:
        units.append(fully_shard(base.lm_head, reshard_after_forward=False, **options))
    fully_shard(model, reshard_after_forward=False, **options)
    for number, unit in enumerate([model, *units[:-1]]):
        unit.set_modules_to_forward_prefetch(units[number : number + 2])
    return model
