"""Builds a recipe's optimizer. Each clips inside `step`, for both trainers, and calls `_after_norm`."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from transformers.optimization import Adafactor

from ..._compat.wrappers import local_part
from ...optim import AdamW
from ...optim._plain import round_to_bf16, rounding_noise
from ...optim._shards import gradient_norm
from ..config.schema import Clipping, Optimizer
from ..config.values import Off

Closure = Callable[[], torch.Tensor]


def build_optimizer(
    settings: Optimizer, clipping: Clipping | Off, model: torch.nn.Module, step: Callable[[], int] = int
) -> "AdamW | Lion | ClippedAdafactor":
    """Returns the optimizer. `step` gives the current step's number, which seeds the rounding to bf16."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": clipping.clipping_threshold if clipping else math.inf,
    }
    if settings.name == "adafactor":
        return ClippedAdafactor(parameters, run_step=step, **options)
    if settings.name == "decoupled_lionw":
        return Lion(parameters, betas=settings.betas or (0.9, 0.99), run_step=step, **options)
    decoupled = settings.name == "decoupled_adamw"
    beta1, beta2 = settings.betas or (0.9, 0.95 if decoupled else 0.999)
    decay: Literal["composer", "torch"] = "composer" if decoupled else "torch"
    return AdamW(parameters, betas=(beta1, beta2), eps=settings.eps or 1e-8, decay=decay, **options)


def _backward_and_clip(optimizer: "Lion | ClippedAdafactor", closure: Closure | None) -> torch.Tensor | None:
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


def _store(narrow: torch.Tensor, wide: torch.Tensor, step: int, seed: int) -> None:
    """Rounds `wide` into a bf16 tensor at random, which keeps small updates. Replicas round alike."""
    narrow, wide = local_part(narrow), local_part(wide)
    noise = rounding_noise(wide, torch.full((), step, device=wide.device), seed)
    narrow.copy_(round_to_bf16(wide, noise >> 16))


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a momentum. Decay follows the schedule but not the rate, as in Composer."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        max_grad_norm: float,
        run_step: Callable[[], int] = int,
        **settings: object,
    ) -> None:
        super().__init__(parameters, settings | {"initial_lr": settings["lr"]})
        self.max_grad_norm, self._run_step = max_grad_norm, run_step
        self._after_norm: tuple[Callable[[torch.Tensor], None], ...] = ()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _backward_and_clip(self, closure)
        for group in self.param_groups:
            for number, stored in enumerate(group["params"]):
                if stored.grad is None:
                    continue
                if not self.state[stored]:
                    self.state[stored]["exp_avg"] = torch.zeros_like(stored)
                tensors, (beta1, beta2) = (stored, self.state[stored]["exp_avg"], stored.grad), group["betas"]
                is_narrow = stored.dtype == torch.bfloat16
                weight, momentum, grad = (x.float() if is_narrow else x for x in tensors)
                weight.mul_(1 - group["weight_decay"] * group["lr"] / group["initial_lr"])
                weight.sub_(momentum.lerp(grad, 1 - beta1).sign_(), alpha=group["lr"])
                momentum.lerp_(grad, 1 - beta2)
                if is_narrow:
                    _store(stored, weight, self._run_step(), 2 * number)
                    _store(tensors[1], momentum, self._run_step(), 2 * number + 1)
        return loss


class ClippedAdafactor(Adafactor):
    """This is transformers' Adafactor at the rate that the schedule gives."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        max_grad_norm: float,
        run_step: Callable[[], int] = int,
        **settings: object,
    ) -> None:
        super().__init__(parameters, scale_parameter=False, relative_step=False, **settings)
        self.max_grad_norm, self._run_step = max_grad_norm, run_step
        self._after_norm: tuple[Callable[[torch.Tensor], None], ...] = ()

    def step(self, closure: Closure | None = None) -> torch.Tensor | None:
        loss = _backward_and_clip(self, closure)
        (group,) = self.param_groups
        weights = group["params"]
        # torch wraps each optimizer's `step` in its hooks, which must run once and not for each weight.
        update = inspect.unwrap(Adafactor.step)
        try:
            for number, weight in enumerate(weights):
                group["params"], stored = [weight], weight.data
                is_narrow = stored.dtype == torch.bfloat16
                weight.data = stored.float() if is_narrow else stored
                with torch.no_grad():
                    update(self)
                if is_narrow:
                    _store(stored, weight.data, self._run_step(), number)
                weight.data = stored
        finally:
            group["params"] = weights
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state with its statistics in fp32, which torch would round to their weight's dtype."""
        super().load_state_dict(state_dict)
        for number, weight in enumerate(self.param_groups[0]["params"]):
            for key, value in state_dict["state"].get(number, {}).items():
                if isinstance(value, torch.Tensor):
                    self.state[weight][key] = value.to(weight.device, copy=True)
