"""A recipe's optimizer. Each clips inside `step`, so both trainers clip alike, and calls `_after_norm`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers.optimization import Adafactor

from ..._compat.wrappers import local_part
from ...optim import AdamW
from ...optim._shards import gradient_norm
from ..config.schema import Clipping, Optimizer
from ..config.values import Off


def build_optimizer(settings: Optimizer, clipping: Clipping | Off, model: torch.nn.Module) -> Any:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": clipping.clipping_threshold if clipping else math.inf,
    }
    if settings.name == "adafactor":
        return ClippedAdafactor(parameters, **options)
    if settings.name == "decoupled_lionw":
        return Lion(parameters, betas=settings.betas or (0.9, 0.99), **options)
    decoupled = settings.name == "decoupled_adamw"
    beta1, beta2 = settings.betas or (0.9, 0.95 if decoupled else 0.999)
    decay: Any = "composer" if decoupled else "torch"
    return AdamW(parameters, betas=(beta1, beta2), eps=settings.eps or 1e-8, decay=decay, **options)


def _backward_and_clip(optimizer: Any, closure: Callable[[], Any] | None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = gradient_norm(parameters)
    for hook in optimizer._after_norm:
        hook(norm)
    if optimizer.max_grad_norm < math.inf:
        scale = (optimizer.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        for parameter in parameters:
            if parameter.grad is not None:
                local_part(parameter.grad).mul_(scale)
    return loss


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a momentum. Decay follows the schedule but not the rate, as in Composer."""

    def __init__(self, parameters: Iterable[torch.Tensor], *, max_grad_norm: float, **settings: Any) -> None:
        super().__init__(parameters, settings | {"initial_lr": settings["lr"]})
        self.max_grad_norm, self._after_norm = max_grad_norm, ()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _backward_and_clip(self, closure)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                momentum, (beta1, beta2) = self.state[weight]["exp_avg"], group["betas"]
                weight.mul_(1 - group["weight_decay"] * group["lr"] / group["initial_lr"])
                weight.sub_(momentum.lerp(weight.grad, 1 - beta1).sign_(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - beta2)
        return loss


class ClippedAdafactor(Adafactor):
    """transformers' Adafactor at the rate that the schedule gives."""

    def __init__(self, parameters: Iterable[torch.Tensor], *, max_grad_norm: float, **settings: Any) -> None:
        super().__init__(parameters, scale_parameter=False, relative_step=False, **settings)
        self.max_grad_norm, self._after_norm = max_grad_norm, ()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _backward_and_clip(self, closure)
        super().step()
        return loss
