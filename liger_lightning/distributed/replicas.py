"""Averages the gradients of the weights that every rank holds, with DDP's reducer."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._compat.fsdp_replicas import awaits_gradients

T = TypeVar("T")


class _Holder(nn.Module):
    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, output: T) -> T:
        return output


def _average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Unlike DDP's own, this divides a bucket at a time, and runs on torch's fake process group too."""
    gradients = bucket.buffer().div_(dist.get_world_size())
    return dist.all_reduce(gradients, async_op=True).get_future().then(partial(_once_done, gradients))


def _once_done(gradients: Tensor, done: torch.futures.Future[object]) -> Tensor:
    done.value()  # It raises the collective's error, if there was one.
    return gradients


def _require_averaged(
    reference: "weakref.ref[DistributedDataParallel]", optimizer: Optimizer, *_: object
) -> None:
    """DDP itself would fail only in the next forward pass, when the ranks' weights already differ."""
    if (ddp := reference()) is None or not awaits_gradients(ddp):
        return
    if not set(ddp.parameters()).isdisjoint(x for group in optimizer.param_groups for x in group["params"]):
        raise RuntimeError(
            "These gradients are not averaged over the ranks, since the backward pass has not reached every "
            "weight that trained when the model was sharded. Freeze weights, and any that the loss does not "
            "use, before sharding. Step only after a backward pass has ended."
        )


class Replicas:
    """This is a forward hook for the model's root, after which the backward pass averages `weights`.

    DDP wraps the weights alone, since it cannot wrap a model that FSDP has a part of. So the layers get no
    hook or wrapper, and can be replayed as CUDA graphs.
    """

    def __init__(self, weights: Sequence[nn.Parameter], finds_unused: bool) -> None:
        self.ddp = DistributedDataParallel(
            _Holder(weights),
            init_sync=False,
            find_unused_parameters=finds_unused,
            gradient_as_bucket_view=True,
        )
        self.ddp.register_comm_hook(None, _average)
        self._is_armed = False
        weights[-1].register_post_accumulate_grad_hook(self._require_armed)
        check = register_optimizer_step_pre_hook(partial(_require_averaged, weakref.ref(self.ddp)))
        weakref.finalize(self.ddp, check.remove)

    def __call__(self, module: nn.Module, args: object, output: T) -> T:
        return self.arm(output)

    def arm(self, output: T) -> T:
        """Has the next backward pass, from `output`, average the gradients."""
        if not torch.is_grad_enabled():
            return output
        self._is_armed = self.ddp.require_backward_grad_sync
        return self.ddp(output)

    def _require_armed(self, weight: Tensor) -> None:
        was_armed, self._is_armed = self._is_armed, False
        if self.ddp.require_backward_grad_sync and not was_armed:
            raise RuntimeError(
                "These gradients would not be averaged over the ranks. Call the model that was sharded, and "
                "not its `forward` or a part of it, anew before each backward pass. Add losses up for one "
                "pass."
            )
