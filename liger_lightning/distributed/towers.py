"""Keeps ranks in step when only some of them run a tower, as when only some have images.

Ranks must make the same collectives in the same order. So a tower is no FSDP2 unit: the root gathers it on
every rank. A trained one needs two more things, which `keep_in_step` adds.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.fsdp_gradients import GatheredWeight, before_sum
from ..ops._autograd import Context, FusedFunction, Gradients
from .unused_weights import towers

_MARK = "_liger_in_step"


def keep_in_step(root: nn.Module, averaged: Sequence[nn.Parameter] = ()) -> None:
    """Prepares a model that has been sharded. DDP averages `averaged`, and looks for unused weights."""
    from torch.distributed.fsdp import FSDPModule

    for wrapper, weights in towers(root).items():
        trained = {weight for weight in weights if weight.requires_grad}
        if not trained or hasattr(wrapper, _MARK):
            continue
        setattr(wrapper, _MARK, True)
        hook = partial(_reach, [weight for weight in averaged if weight in trained])
        wrapper.get_input_embeddings().register_forward_hook(hook)  # type: ignore[operator]
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                before_sum(unit, trained, partial(_fill_gaps, next(iter(trained)).device))


class _Reach(FusedFunction):
    """Leads the backward pass from the embeddings to some weights, and gives those no gradient."""

    has_second_derivative = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, *weights: Tensor) -> Tensor:
        return x.clone()  # Some wrappers write the images into it.

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


def _reach(weights: Sequence[Tensor], embedding: nn.Module, args: object, output: Tensor) -> Tensor:
    """Has a rank with no image go back through every layer, and only then tell DDP of the tower's weights."""
    if not torch.is_grad_enabled() or (output.requires_grad and not weights):
        return output
    return _Reach.apply(output, *(weights or [output.new_empty(0).requires_grad_()]))


def _fill_gaps(device: torch.device, weights: list[GatheredWeight]) -> None:
    """Gives zeros to each weight that only other ranks have used. One that none has used gets no gradient."""
    own = [weight.has_gradient for weight in weights]
    anywhere = torch.tensor(own, dtype=torch.int32).to(device, non_blocking=True)
    dist.all_reduce(anywhere)
    if all(own):
        return  # The host need not wait for the answer.
    for weight, is_used_here, users in zip(weights, own, anywhere.tolist(), strict=True):
        if users and not is_used_here:
            weight.give_zeros()
