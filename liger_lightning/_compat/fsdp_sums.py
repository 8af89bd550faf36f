"""Spares an FSDP2 unit the copy of its gradients into one buffer, or makes that copy faster.

A unit takes that buffer from its reduce-scatter's allocator. Ours hands out a placeholder, which knows
FSDP2's private operator for the copy, and so gets the gradients themselves.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .coalescing import IS_KNOWN_FSDP, coalesces, scatter_together

# It gets contiguous gradients, and the buffer with a row for each rank.
Fill = Callable[[Sequence[Tensor], Tensor], None]


def sum_in_place(unit: Any, fill: Fill | None, widens: bool) -> None:
    """Changes a unit that has just been made, if its torch allows.

    Gradients that are made in the sum's dtype are summed where they lie. `fill` copies others as
    `torch._chunk_cat` does. With `widens`, autograd is asked for gradients in fp32 if that saves the copy.
    """
    group = unit._get_fsdp_state()._fsdp_param_group
    if not (IS_KNOWN_FSDP and group) or (ranks := group._reduce_scatter_process_group).size() == 1:
        return
    records, policy = group.fsdp_params, group.mp_policy
    is_direct = coalesces(ranks, group.device, len(records))
    is_even = all(x._orig_size[0] % ranks.size() == 0 for x in records)
    if widens and is_direct and is_even and policy.reduce_dtype == torch.float32:
        for record in records:
            record.__class__ = _with_wide_gradient(record.__class__)
    else:
        # All ranks must choose alike, and a gradient that waited from an earlier microbatch may have been
        # cast on only some of them. So the choice is made here, and not from the gradients.
        made = {policy.param_dtype or x.sharded_param.dtype for x in records if x.sharded_param.requires_grad}
        is_direct = is_direct and all(policy.reduce_dtype in (None, dtype) for dtype in made)
    unit.set_custom_reduce_scatter(_subclass(group._reduce_scatter_comm.__class__)(fill, is_direct))


@cache
def _with_wide_gradient(default: Any) -> Any:
    """Returns a subclass of FSDP2's record of a weight, whose whole gradient is in fp32."""

    class Record(default):
        def init_unsharded_param(self) -> None:
            is_new = not hasattr(self, "_unsharded_param")
            super().init_unsharded_param()
            if is_new:
                self.unsharded_param.grad_dtype = torch.float32

        @property
        def unsharded_zero_grad_data(self) -> Tensor:
            """`set_reduce_scatter_unused_params` sums this for a weight with no gradient."""
            return super().unsharded_zero_grad_data.float()

    return Record


class _Placeholder(Tensor):
    """It has the buffer's size and no memory. FSDP2 keeps it, and so `parts`, until the sum has ended."""

    parts: list[Tensor]
    parts_of: Callable[[Sequence[Tensor], Tensor], list[Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.fsdp.chunk_cat:
            rows = kwargs["out"]
            rows.whole.parts = rows.whole.parts_of(args[0], rows.as_subclass(Tensor))
            return None
        result = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.view:
            result.whole = args[0]
        return result


@cache
def _subclass(default: Any) -> Any:
    """Returns a subclass of FSDP2's own reduce-scatter, which its other settings then still accept."""

    class ReduceScatter(default):
        def __init__(self, fill: Fill | None, is_direct: bool) -> None:
            self._fill, self._is_direct, self._has_input = fill, is_direct, False

        def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
            """FSDP2 asks for the input and then for the output. It divides an input in fp16 itself."""
            has_input, self._has_input = self._has_input, False
            if not has_input and dtype in (torch.float32, torch.bfloat16):
                empty = torch.empty(1, dtype=dtype, device=device).expand(size).as_subclass(_Placeholder)
                # The `backward` of a loss that is a tensor subclass turns `__torch_function__` off.
                if torch.overrides.has_torch_function_unary(empty):
                    empty.parts_of = self._parts_of
                    return empty
            return super().allocate(size, dtype=dtype, device=device)

        def _parts_of(self, gradients: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
            """Returns what to sum: the gradients, or a buffer like `rows` that holds them."""
            is_plain = all(type(x) is Tensor for x in gradients)
            if self._is_direct and is_plain and all(len(x) % len(rows) == 0 for x in gradients):
                parts = [x.to(rows.dtype).contiguous().view(-1) for x in gradients]
            else:
                buffer = rows.new_empty(rows.shape)
                if self._fill and is_plain and all(x.is_contiguous() for x in gradients):
                    self._fill(gradients, buffer)
                else:
                    torch._chunk_cat(list(gradients), 0, len(rows), out=buffer)
                parts = [buffer.view(-1)]
            self._has_input = True
            return parts

        def __call__(
            self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: dist.ReduceOp
        ) -> None:
            parts = input_tensor.parts if type(input_tensor) is _Placeholder else [input_tensor]
            if len(parts) == 1:
                super().__call__(output_tensor, parts[0], group, op)
            else:
                outputs = output_tensor.split_with_sizes([len(x) // group.size() for x in parts])
                scatter_together(list(outputs), parts, group, op)

    return ReduceScatter
