"""Reads gradients without a host sync, and keeps an optimizer from applying them."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat import training
from .models import gradient_of, local_values


class GradientNorms:
    """It takes the norm of this rank's share of each gradient, in one pass."""

    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        groups = defaultdict(list)
        for parameter in parameters:
            if (whole := gradient_of(parameter)) is not None and (gradient := local_values(whole)).numel():
                groups[gradient.device, gradient.dtype].append((parameter, gradient))
        self.parameters = [parameter for group in groups.values() for parameter, _ in group]
        norms = [torch.zeros(0, dtype=torch.float32, device=device)]
        with torch.no_grad():
            for (_, dtype), group in groups.items():
                # A norm overflows fp16 long before its terms.
                wide = torch.promote_types(dtype, torch.float32)
                found = training.norms([gradient for _, gradient in group], wide)
                norms.append(torch.stack(list(found)).to(device, torch.float32))
        self.values = torch.cat(norms)


def shares_its_norm(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer clips, and hands that norm to its `_after_norm` hooks, as ours do."""
    return hasattr(type(optimizer), "_after_norm") and getattr(optimizer, "max_grad_norm", None) is not None


def skips_on_device(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer obeys a `found_inf` attribute, as it would from a GradScaler."""
    # Not fused SGD: a skipped first step leaves its momentum uninitialised.
    is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
        group["fused"] for group in optimizer.param_groups
    )
    return is_fused_adam or hasattr(type(optimizer), "_after_norm")


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Every optimizer passes over a parameter that has none, its decay and moments included."""
    for parameter in parameters:
        parameter.grad = None
