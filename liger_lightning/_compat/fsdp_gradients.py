"""Reaches the gradients that an FSDP2 unit is about to sum. torch has no hook for that moment."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn


class GatheredWeight:
    """This is one of a unit's weights, as the backward pass has left it."""

    def __init__(self, record: Any) -> None:
        self._record = record

    @property
    def has_gradient(self) -> bool:
        whole = getattr(self._record, "_unsharded_param", None)
        return self._record.unsharded_accumulated_grad is not None or getattr(whole, "grad", None) is not None

    def give_zeros(self) -> None:
        whole = self._record.unsharded_param
        whole.grad = whole.new_zeros(whole.shape, dtype=getattr(whole, "grad_dtype", None))


def before_sum(
    unit: Any, weights: Collection[nn.Parameter], hook: Callable[[list[GatheredWeight]], None]
) -> None:
    """Calls `hook` with those of `weights` that are the unit's own, whenever it sums their gradients."""
    group = unit._get_fsdp_state()._fsdp_param_group
    records = [x for x in group.fsdp_params if x.sharded_param in weights] if group else []
    if not records:
        return
    post_backward, gathered = group.post_backward, [GatheredWeight(x) for x in records]
    must_cast = hasattr(records[0], "to_accumulated_grad_if_needed")  # torch 2.16 sums any mix of dtypes.

    def hooked(*args: object) -> None:
        if group.reduce_grads:
            hook(gathered)
            # The sum takes one dtype, and gradients that waited from an earlier microbatch are in its own.
            if must_cast and any(x.unsharded_accumulated_grad is not None for x in group.fsdp_params):
                for record in records:
                    if record.unsharded_accumulated_grad is None:
                        record.to_accumulated_grad_if_needed()
        post_backward(*args)

    group.post_backward = hooked
