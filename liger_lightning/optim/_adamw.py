"""This AdamW folds clipping, unscaling and rounding into one pass over memory."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import kernels
from .._compat.wrappers import local_part
from ..ops._backend import KERNEL_DTYPES, Backend, use_triton
from ._plain import Plain, Slot
from ._shards import (
    Shards,
    dtensor_types,
    flat_shard_groups,
    has_ranks,
    is_sharded,
    norm_over_ranks,
    refuse_hidden_shards,
    shard_groups,
)
from ._unchanged import Bucket, layout_of

_Loss = TypeVar("_Loss")
_SETTINGS = ("max_grad_norm", "decay", "backend")


class AdamW(torch.optim.Optimizer):
    """Runs AdamW in one pass over memory, with no host sync. Its state is interchangeable with torch's.

    `max_grad_norm` clips the norm of all gradients together, and leaves `.grad` unclipped; `grad_norm` is
    then the last step's norm before that. `decay="torch"` shrinks weights by `lr * weight_decay` a step, and
    `decay="composer"` by `lr / initial_lr * weight_decay`. Half-precision values are rounded at random.
    The moments of fp16 weights are fp32, since a gradient's square would underflow.
    """

    # GradScaler then hands over `grad_scale` and `found_inf` as device tensors, and does not sync.
    _step_supports_amp_scaling = True
    # These get the norm before the update is queued, and may set `found_inf` to cancel it.
    _after_norm: tuple[Callable[[Tensor], None], ...] = ()
    _latest: tuple[list[object], list[Bucket]] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        decay: Literal["torch", "composer"] = "torch",
        backend: Backend = "auto",
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm={max_grad_norm!r} must be above 0. Use None for no clipping.")
        if decay not in ("torch", "composer"):
            raise ValueError(f"decay={decay!r} is unknown. Use 'torch' or 'composer'.")
        if backend not in ("auto", "triton", "torch"):
            raise ValueError(f"backend={backend!r} is unknown. Use 'auto', 'triton' or 'torch'.")
        self.max_grad_norm, self._decay, self._backend = max_grad_norm, decay, backend
        self.grad_norm: Tensor | None = None
        # `fused` tells whoever loads this state that step counts live on the device.
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "fused": True}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("max_grad_norm", "grad_norm", "_decay", "_backend")}
        return super().__getstate__() | ours

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if self._decay == "composer":
            param_group.setdefault("initial_lr", param_group["lr"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [group | {"fused": True} for group in state_dict["param_groups"]]
        for saved, own in zip(groups, self.param_groups, strict=False):
            _check_group(saved)
            if self._decay == "composer":
                saved.setdefault("initial_lr", own["initial_lr"])
        super().load_state_dict(state_dict | {"param_groups": groups})
        # torch has cast each moment to its weight's dtype, which loses those of fp16 weights.
        for saved, own in zip(groups, self.param_groups, strict=True):
            for key, param in zip(saved["params"], own["params"], strict=True):
                given = state_dict["state"].get(key, {})
                if param.dtype is torch.float16 and "exp_avg" in given:
                    for name in ("exp_avg", "exp_avg_sq"):
                        self.state[param][name] = given[name].to(param.device, torch.float32)

    @torch.no_grad()
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params = [param for group in self.param_groups for param in group["params"]]
        if self.max_grad_norm is not None:
            refuse_hidden_shards(params)
        grads = [param.grad for param in params]
        buckets = self._buckets(params, grads)
        loss_scale = getattr(self, "grad_scale", None)
        unscale = (
            None if loss_scale is None or not params else _scalar(loss_scale, params[0].device).reciprocal()
        )
        scale = (
            unscale
            if self.max_grad_norm is None or not params
            else self._clipping(buckets, params, unscale, self.max_grad_norm)
        )
        if self.max_grad_norm is not None and self.grad_norm is not None:
            for hook in self._after_norm:
                hook(self.grad_norm)
        found_inf = getattr(self, "found_inf", None)
        for number, device, _, _, tensors in buckets:
            group = self.param_groups[number]
            lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
            skip = None if found_inf is None else _scalar(found_inf, device)
            factor, inverse = (None if x is None else x.to(device) for x in (scale, unscale))
            tensors.update(factor, inverse, skip, lr, self._shrink(group), beta1, beta2, float(group["eps"]))
        # A kernel's write is invisible to autograd, which must learn that saved weights are stale.
        torch.autograd.graph.increment_version(
            [x for x, grad in zip(params, grads, strict=True) if grad is not None]
        )
        return loss

    def _shrink(self, group: dict[str, Any]) -> float:
        rate = float(group["lr"])
        if self._decay == "composer":
            rate = rate / float(group["initial_lr"]) if group["initial_lr"] else 1.0
        return rate * float(group["weight_decay"])

    def _buckets(self, params: list[Tensor], grads: list[Tensor | None]) -> list[Bucket]:
        """Returns the step's launches.

        They are the last step's, unless someone has replaced a tensor's storage.
        """
        latest, self._latest = self._latest, None
        if latest and latest[0] == layout_of(self.param_groups, params, grads, self.state):
            for bucket in latest[1]:
                assert not isinstance(bucket.tensors, Plain)
                bucket.tensors.point_at(
                    [grad for place in bucket.places if (grad := grads[place]) is not None]
                )
            self._latest = latest
            return latest[1]
        buckets = self._sorted()
        has_tables = not any(type(bucket.tensors) is Plain for bucket in buckets)
        if has_tables and not any(map(is_sharded, params)):
            layout = layout_of(self.param_groups, params, grads, self.state)
            self._latest = None if layout is None else (layout, buckets)
        return buckets

    def _sorted(self) -> list[Bucket]:
        buckets, seed, dtensor = [], 0, dtensor_types()
        may_be_flat = self.max_grad_norm is not None and has_ranks()
        writes_grads = getattr(self, "grad_scale", None) is not None  # A copy cannot then stand for one.
        for number, group in enumerate(self.param_groups):
            kinds: dict[tuple[torch.device, Shards, bool, torch.dtype, torch.dtype], list[Slot]] = (
                defaultdict(list)
            )
            for param in group["params"]:
                seed += 1
                grad, shards = param.grad, Shards()
                if grad is None:
                    continue
                if grad.is_sparse:
                    raise RuntimeError("AdamW takes no sparse gradients. Build embeddings with sparse=False.")
                mean, square, step = self._state_of(param)
                if isinstance(param, dtensor):
                    shards = shard_groups(param, grad)
                    param, grad, mean, square = map(local_part, (param, grad, mean, square))
                elif may_be_flat:
                    shards = flat_shard_groups(param)
                dense = (
                    param.is_contiguous()
                    and mean.is_contiguous()
                    and square.is_contiguous()
                    and grad.numel() == param.numel()
                    and grad.device == param.device
                    and (grad.is_contiguous() or not writes_grads)
                )
                slot = (param, grad.contiguous() if dense else grad, mean, square, step, seed)
                kinds[param.device, shards, dense, param.dtype, grad.dtype].append(slot)
            for (device, shards, dense, _, grad_dtype), slots in kinds.items():
                where = number, device, shards, [slot[5] - 1 for slot in slots]
                if use_triton(self._backend, slots[0][0]) and dense and grad_dtype in KERNEL_DTYPES:
                    buckets.append(Bucket(*where, kernels.adamw.Table(slots)))
                else:
                    buckets.append(Bucket(*where, Plain(slots)))
        return buckets

    def _state_of(self, param: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the moments and the step count.

        A kernel reaches them by address, so they must fit `param`.
        """
        state, device = self.state[param], param.device
        dtype = torch.float32 if param.dtype is torch.float16 else param.dtype
        if "exp_avg" not in state:
            if param.is_complex():
                raise TypeError("AdamW takes no complex parameters. Use torch.optim.AdamW for those.")
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(param, dtype=dtype) for _ in range(2))
        mean, square, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
        if not mean.shape == square.shape == param.shape:
            raise RuntimeError(
                f"AdamW holds state of shape {tuple(mean.shape)} for a parameter of {tuple(param.shape)}. "
                "Load the state that was saved with this model, or build a new optimizer."
            )
        if not (mean.dtype is square.dtype is dtype and mean.device == square.device == device):
            mean = state["exp_avg"] = mean.to(device, dtype)
            square = state["exp_avg_sq"] = square.to(device, dtype)
        if type(step) is not Tensor or step.dtype is not torch.float32 or step.device != device:
            step = state["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
        return mean, square, step

    def _clipping(
        self, buckets: list[Bucket], params: list[Tensor], unscale: Tensor | None, limit: float
    ) -> Tensor | None:
        """Sets `grad_norm`, and returns the one factor that unscales and clips every gradient."""
        norm = norm_over_ranks(params, ((bucket.shards, bucket.tensors.sum_squares()) for bucket in buckets))
        self.grad_norm = norm = norm if unscale is None else norm * unscale
        if limit == math.inf:
            return unscale
        clip = (limit / (norm + 1e-6)).clamp_(max=1.0)
        return clip if unscale is None else clip * unscale


def _scalar(x: Tensor | float, device: torch.device) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float32, device=device).reshape(())


def _check_group(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name}={group[name]!r} must be 0 or more.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas={group['betas']!r} must be two numbers, each at least 0 and below 1.")
    for name in ("amsgrad", "maximize", "differentiable"):
        if group.get(name):
            raise ValueError(f"AdamW has no {name}=True. Use torch.optim.AdamW for these parameters.")
    for name in _SETTINGS:
        if name in group:
            raise ValueError(
                f"{name} holds for the whole optimizer. Pass it to AdamW, not in a parameter group."
            )
