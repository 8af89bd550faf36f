"""Frees what FSDP has gathered. FSDP1 has only a private function for that."""

from torch import nn


def reshard(model: nn.Module) -> None:
    """Frees the weights that a forward keeps gathered for its backward pass. They would miss an update."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.fsdp._runtime_utils import _reshard

    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
        elif isinstance(unit, FullyShardedDataParallel):
            handle = unit._handle
            if handle is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
                _reshard(unit, handle, True)
