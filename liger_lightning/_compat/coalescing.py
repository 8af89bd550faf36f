"""Runs a collective on several tensors at once, by methods that torch.distributed does not document."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# `fsdp_gathers` and `fsdp_sums` were written for these releases' FSDP2, and leave any other as it is.
IS_KNOWN_FSDP = (2, 11) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)
# Each tensor has its own trip round the ranks, so many tensors or ranks are better served by one buffer.
_MOST_TENSORS, _MOST_RANKS = 32, 8
# torch has renamed these.
GATHER, SCATTER = (
    ("all_gather_single_coalesced", "reduce_scatter_single_coalesced")
    if hasattr(dist.ProcessGroup, "all_gather_single_coalesced")
    else ("allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced")
)


def coalesces(ranks: dist.ProcessGroup, device: torch.device, tensors: int) -> bool:
    """Returns whether that many tensors can and should travel in a coalesced collective."""
    found: Any = ranks._get_backend(device)
    if type(found).__name__ == "_ProcessGroupWrapper":  # TORCH_DISTRIBUTED_DEBUG=DETAIL has no such calls.
        return False
    backend = found.name().lower()
    is_able = backend in ("nccl", "fake") or (backend, device.type) == ("gloo", "cpu")
    return is_able and 1 < ranks.size() <= _MOST_RANKS and tensors <= _MOST_TENSORS


def gather_together(outputs: list[Tensor], inputs: list[Tensor], ranks: dist.ProcessGroup) -> None:
    """Does an `all_gather_into_tensor` for each pair. All have one dtype."""
    _run(getattr(ranks, GATHER), outputs, inputs, dist.distributed_c10d.AllgatherOptions())


def scatter_together(
    outputs: list[Tensor], inputs: list[Tensor], ranks: dist.ProcessGroup, op: dist.ReduceOp
) -> None:
    """Does a `reduce_scatter_tensor` for each pair. All have one dtype."""
    options = dist.distributed_c10d.ReduceScatterOptions()
    options.reduceOp = op
    _run(getattr(ranks, SCATTER), outputs, inputs, options)


def _run(collective: Any, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> None:
    options.asyncOp = False  # NCCL then runs on the current stream.
    if (work := collective(outputs, inputs, options)) is not None:
        work.wait()
