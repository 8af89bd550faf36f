"""Has an FSDP2 unit gather straight into its weights, by the private names of its parameter group.

FSDP2 gathers a unit into one buffer, and copies each weight out of it. One coalesced collective needs neither
the buffer nor the copy. FSDP2 still says when a unit is gathered and freed, and owns the tensors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .coalescing import IS_KNOWN_FSDP, coalesces, gather_together
from .tensors import is_transformed


def gather_in_place(unit: Any) -> None:
    """Changes a unit that has just been made with no offloading, if its torch and its back end allow."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if (
        IS_KNOWN_FSDP
        and group
        and coalesces(group._all_gather_process_group, group.device, len(group.fsdp_params))
    ):
        gather = _Gather(group)
        group.unshard, group.wait_for_unshard = gather.start, gather.finish


class _Started(NamedTuple):
    """FSDP2 reads these two names to end a prefetch that nothing has used."""

    all_gather_event: Any
    all_gather_work: None = None


class _Gather:
    """Its two methods stand for a parameter group's `unshard` and `wait_for_unshard`.

    The weights' memory belongs to the computing stream, as in FSDP2. So the gathering stream waits for that
    one after the memory is taken, and that one waits for the gather before it reads or frees the memory.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._ranks = group, group._all_gather_process_group
        self._unshard, self._wait, self._comm = group.unshard, group.wait_for_unshard, group._all_gather_comm
        self._known: list[Tensor] | None = None
        self._outputs: list[Tensor] = []
        self._own_parts: list[Tensor] = []

    def start(self, async_op: bool = False) -> None:
        group = self._group
        if group._all_gather_result is not None or group.is_unsharded:
            return
        is_usual = group.is_sharded and group.unshard_in_backward and group._all_gather_comm is self._comm
        if async_op or not is_usual or torch.compiler.is_compiling() or is_transformed() or not self._take():
            self._unshard(async_op)
            return
        shards = [x._sharded_param_data for x in group.fsdp_params]
        stream = group.comm_ctx.get_all_gather_streams(False, group._training_state)[1]
        stream.wait_stream(group.device_handle.current_stream())
        with torch.no_grad(), group.device_handle.stream(stream):
            if any(x.dtype != self._outputs[0].dtype for x in shards):
                torch._foreach_copy_(self._own_parts, shards)
                shards = self._own_parts
            gather_together(self._outputs, shards, self._ranks)
            group._all_gather_result = _Started(stream.record_event())

    def finish(self) -> None:
        group = self._group
        if type(group._all_gather_result) is not _Started:
            self._wait()
            return
        # A unit that took FSDP2's own way leaves its buffer for the next one to free.
        if earlier := getattr(group.comm_ctx, "all_gather_state", None):
            group._wait_all_gather_streams_on_event(earlier.event)
            group.comm_ctx.all_gather_state = None
        if (event := group._all_gather_result.all_gather_event) is not None:
            group.device_handle.current_stream().wait_event(event)
        for weight in group.fsdp_params:
            weight.init_unsharded_param()
        group._to_unsharded()
        group._all_gather_result = None

    def _take(self) -> bool:
        """Allocates the whole weights. Returns False, with nothing done, unless they are plain and alike."""
        weights, size = self._group.fsdp_params, self._ranks.size()
        if self._known is weights[0].all_gather_outputs:
            for output in self._outputs:
                if (storage := output.untyped_storage()).nbytes() == 0:
                    storage.resize_(output.nbytes)
            return True
        dtypes = {x.param_dtype or x._sharded_param_data.dtype for x in weights}
        if len(dtypes) > 1 or any(type(x._sharded_param_data) is not Tensor for x in weights):
            return False
        for x in weights:
            x.init_all_gather_outputs([x._sharded_param_data.numel()], [*dtypes], size, self._group.device)
            x.alloc_all_gather_outputs()
        # `.data` has a version of its own, so autograd does not take a second gather for a change.
        self._outputs = [x.all_gather_outputs[0].data for x in weights]
        self._own_parts = [x.view(size, x.numel() // size)[self._ranks.rank()] for x in self._outputs]
        self._known = weights[0].all_gather_outputs
        return True
