"""Builds a recipe's optimizer. Each clips inside `step`, for both trainers, and calls `_after_norm`."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT
from transformers.optimization import Adafactor

from ..._compat.wrappers import local_part
from ...optim import AdamW
from ...optim._plain import round_to_bf16, rounding_noise
from ...optim._shards import gradient_norm
from ..config.schema import Clipping, Optimizer
from ..config.values import Off
from ..model.weight_groups import grouped, hidden_matrices

Closure = Callable[[], torch.Tensor]
Group = dict[str, Any]


def build_optimizer(
    settings: Optimizer, clipping: Clipping | Off, model: torch.nn.Module, step: Callable[[], int] = int
) -> "AdamW | Lion | ClippedAdafactor | Muon":
    """Returns the optimizer. `step` gives the current step's number, which seeds the rounding to bf16."""
    groups = _groups(settings, model)
    options: dict[str, Any] = {
        "lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": clipping.clipping_threshold if clipping else math.inf,
    }
    if settings.name == "adafactor":
        return ClippedAdafactor(groups, run_step=step, **options)
    if settings.name == "decoupled_lionw":
        return Lion(groups, betas=settings.betas or (0.9, 0.99), run_step=step, **options)
    beta1, beta2 = settings.betas or (0.9, 0.999 if settings.name == "adamw" else 0.95)
    options |= {"betas": (beta1, beta2), "eps": settings.eps or 1e-8}
    if settings.name == "muon":
        return Muon(groups, hidden_matrices(model), run_step=step, **options)
    decay: Literal["composer", "torch"] = "composer" if settings.name == "decoupled_adamw" else "torch"
    in_backward = bool(settings.in_backward)
    return AdamW(groups, decay=decay, state_bits=settings.state_bits, in_backward=in_backward, **options)


def _groups(settings: Optimizer, model: torch.nn.Module) -> list[Group]:
    """Returns the groups that have weights. Each has its rate as a share of the recipe's."""
    asked = settings.param_groups or []
    changes = [
        {key: x for key, x in vars(group).items() if x is not None and key != "param_str_match"}
        for group in asked
    ]
    return [
        own | {"params": weights, "lr_share": own.get("lr", settings.lr) / settings.lr}
        for own, weights in zip([{}, *changes], grouped(model, asked), strict=True)
        if weights
    ]


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Gives each group its share of the schedule's rate."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_share"]


def _with_gradients(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, Group, torch.Tensor]]:
    """Yields each weight that has a gradient, after its number and its group."""
    pairs = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
    return ((number, *pair) for number, pair in enumerate(pairs) if pair[1].grad is not None)


def _backward_and_clip(
    optimizer: "Lion | ClippedAdafactor | Muon", closure: Closure | None
) -> torch.Tensor | None:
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
        parameters: ParamsT,
        *,
        max_grad_norm: float,
        run_step: Callable[[], int] = int,
        **settings: object,
    ) -> None:
        super().__init__(parameters, settings)
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]
        self.max_grad_norm, self._run_step = max_grad_norm, run_step
        self._after_norm: tuple[Callable[[torch.Tensor], None], ...] = ()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _backward_and_clip(self, closure)
        for number, group, stored in _with_gradients(self):
            assert stored.grad is not None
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

    param_groups: list[Group]

    def __init__(
        self,
        parameters: ParamsT,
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
        groups = self.param_groups
        # torch wraps each optimizer's `step` in its hooks, which must run once and not for each weight.
        update = inspect.unwrap(Adafactor.step)
        try:
            for number, group, weight in _with_gradients(self):
                self.param_groups, stored = [group | {"params": [weight]}], weight.data
                is_narrow = stored.dtype == torch.bfloat16
                weight.data = stored.float() if is_narrow else stored
                with torch.no_grad():
                    update(self)
                if is_narrow:
                    _store(stored, weight.data, self._run_step(), number)
                weight.data = stored
        finally:
            self.param_groups = groups
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state with its statistics in fp32, which torch would round to their weight's dtype."""
        super().load_state_dict(state_dict)
        for number, weight in enumerate(x for group in self.param_groups for x in group["params"]):
            for key, value in state_dict["state"].get(number, {}).items():
                if isinstance(value, torch.Tensor):
                    self.state[weight][key] = value.to(weight.device, copy=True)


class Muon(torch.optim.Optimizer):
    """Runs torch's Muon on `matrices`, and our AdamW on the other weights.

    Muon's steps are scaled to the size of AdamW's, so one rate serves both. `betas` and `eps` are AdamW's.
    """

    def __init__(
        self,
        groups: list[Group],
        matrices: set[torch.Tensor],
        *,
        max_grad_norm: float,
        run_step: Callable[[], int] = int,
        **settings: object,
    ) -> None:
        parts = [
            group | {"params": weights, "muon": is_matrix}
            for group in groups
            for is_matrix in (True, False)
            if (weights := [weight for weight in group["params"] if (weight in matrices) == is_matrix])
        ]
        super().__init__(
            parts, settings | {"fused": True}
        )  # As for our AdamW, step counts are on the device.
        self.max_grad_norm, self._run_step = max_grad_norm, run_step
        self._after_norm: tuple[Callable[[torch.Tensor], None], ...] = ()
        self._adamw = AdamW([{"params": []}])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _backward_and_clip(self, closure)
        for number, group, weight in _with_gradients(self):
            if group["muon"]:
                self._orthogonal_step(number, group, weight)
        self._adamw.param_groups = [group for group in self.param_groups if not group["muon"]]
        self._adamw.state = self.state
        inspect.unwrap(AdamW.step)(self._adamw)  # torch's hooks must run once a step.
        return loss

    def _orthogonal_step(self, number: int, group: Group, stored: torch.Tensor) -> None:
        """Steps in fp32, since torch would round a small update to a bf16 weight away."""
        assert stored.grad is not None
        if not self.state[stored]:
            self.state[stored]["momentum_buffer"] = torch.zeros_like(stored)
        tensors = stored, self.state[stored]["momentum_buffer"], stored.grad
        wide = [x.detach().float() for x in tensors]
        # Each expert's matrix is orthogonalised on its own.
        weights, momenta, grads = (x.unbind() if x.ndim == 3 else [x] for x in wide)
        muon = torch.optim.Muon(  # type: ignore[attr-defined]
            weights, group["lr"], group["weight_decay"], adjust_lr_fn="match_rms_adamw"
        )
        for weight, momentum, grad in zip(weights, momenta, grads, strict=True):
            weight.grad, muon.state[weight]["momentum_buffer"] = grad, momentum
        inspect.unwrap(type(muon).step)(muon)
        if stored.dtype == torch.bfloat16:  # Negative seeds are apart from AdamW's.
            _store(stored, wide[0], self._run_step(), -2 * number - 1)
            _store(tensors[1], wide[1], self._run_step(), -2 * number - 2)
