"""These are torch's private functions on CUDA graphs, their memory pools and the state of autograd."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def borrowed(x: Tensor) -> Tensor:
    """Returns a tensor on x's memory that does not keep it from being freed."""
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """Returns copies of the tensors, made in a few launches however many they are."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def backward_keeps_its_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_observed() -> bool:
    """Returns whether something watches operators or saved tensors, or a backward pass runs this forward."""
    if torch._C._len_torch_dispatch_stack() or torch._C._current_graph_task_id() != -1:
        return True
    return (
        saved_tensors_are_hooked()
        or torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def saved_tensors_are_hooked() -> bool:
    """Returns whether a checkpoint or an offloader takes what is saved for the backward pass."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def leave_pool(device: torch.device, pool: Any) -> None:
    """After a capture that CUDA has voided, torch's allocator still believes that it is under way."""
    module: Any = torch._C
    end = getattr(module, "_cuda_endAllocateToPool", None) or module._cuda_endAllocateCurrentStreamToPool
    with suppress(RuntimeError):  # This torch has done it itself.
        end(device.index, pool)
        module._cuda_releasePool(device.index, pool)
