"""Uses the private names of torch and peft that the monitors and the recipes' steps need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# peft's layers read these in each forward.
ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "scaling")


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Returns each tensor's 2-norm, in one launch."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def sparse_values(tensor: Tensor) -> Tensor:
    """Returns its values even if it is not coalesced, as an embedding's gradient is not."""
    return tensor._values()


def viewed(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def hide_from_ddp(root: nn.Module, names: list[str]) -> None:
    """Makes a DDP round `root` neither broadcast these weights nor ask where they are."""
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, names)


def switch_adapters(layer: Any, on: bool) -> None:
    """peft's own switch also changes `requires_grad`, which FSDP cannot follow within a step."""
    layer._disable_adapters = not on
