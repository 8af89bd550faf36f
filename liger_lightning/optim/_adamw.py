"""This AdamW folds clipping, unscaling and rounding into one pass over memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import kernels
from .._compat.wrappers import local_part
from ..block import weight_memory
from ..ops._backend import KERNEL_DTYPES, Backend, use_triton
from . import _state
from ._applied import AppliedGradient, clear, refusal
from ._in_backward import BackwardHooks, release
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
_SETTINGS = ("max_grad_norm", "decay", "backend", "state_bits", "in_backward")
# One launch serves tensors of one group, device, sharding and layout, and of the same two dtypes.
_Kind = tuple[int, torch.device, Shards, bool, torch.dtype, torch.dtype]


@dataclass
class _EarlyUpdates:
    """This is what the step's backward pass has updated so far, and with which settings of each group."""

    places: dict[Tensor, tuple[int, int]] = field(default_factory=dict)
    settings: list[tuple[float, ...]] = field(default_factory=list)
    params: list[Tensor] = field(default_factory=list)
    squares: list[Tensor] = field(default_factory=list)


class AdamW(torch.optim.Optimizer):
    """Runs AdamW in one pass over memory, with no host sync. Its state is interchangeable with torch's.

    `max_grad_norm` clips the norm of all gradients together, and leaves `.grad` unclipped; `grad_norm` is
    then the last step's norm before that. `decay="torch"` shrinks weights by `lr * weight_decay` a step, and
    `decay="composer"` by `lr / initial_lr * weight_decay`. Half-precision values are rounded at random.
    The moments of fp16 weights are fp32, since a gradient's square would underflow.

    `state_bits=8` keeps both moments in a byte each. `in_backward=True` updates each weight during the
    backward pass and frees its gradient, whose use is then an error until the `step` that must follow.
    """

    # GradScaler then hands over `grad_scale` and `found_inf` as device tensors, and does not sync.
    _step_supports_amp_scaling = True
    # These get the norm before the update is queued, and may set `found_inf` to cancel it.
    _after_norm: tuple[Callable[[Tensor], None], ...] = ()
    _latest: tuple[list[object], list[Bucket]] | None = None
    # In a backward pass, this gets the parameters that are about to be updated, and returns a `found_inf`.
    _gate: Callable[[list[Tensor]], Tensor] | None = None
    _hooks: BackwardHooks | None = None
    # Pickles from before these options have neither.
    state_bits: int | None = None
    in_backward = False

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
        state_bits: Literal[8] | None = None,
        in_backward: bool = False,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm={max_grad_norm!r} must be above 0. Use None for no clipping.")
        if decay not in ("torch", "composer"):
            raise ValueError(f"decay={decay!r} is unknown. Use 'torch' or 'composer'.")
        if backend not in ("auto", "triton", "torch"):
            raise ValueError(f"backend={backend!r} is unknown. Use 'auto', 'triton' or 'torch'.")
        if state_bits not in (None, 8):
            raise ValueError(f"state_bits={state_bits!r} is unknown. Use 8, or None for the weights' dtype.")
        if not isinstance(in_backward, bool):
            raise ValueError(f"in_backward={in_backward!r} must be True or False.")
        self.max_grad_norm, self._decay, self._backend = max_grad_norm, decay, backend
        self.state_bits, self.in_backward = state_bits, in_backward
        if in_backward:
            self._refuse_clipping()
        self.grad_norm: Tensor | None = None
        # `fused` tells whoever loads this state that step counts live on the device.
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay, "fused": True}
        super().__init__(params, defaults)
        weight_memory.declare(self)

    def __getstate__(self) -> dict[str, Any]:
        names = ("max_grad_norm", "grad_norm", "_decay", "_backend", "state_bits", "in_backward")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        weight_memory.declare(self)
        if self.in_backward and self._hooks is None:
            self._watch(self._params())

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _coming_bytes(self, param: Tensor) -> float:
        return 0 if self.state.get(param) else _state.size_for(param, bool(self.state_bits))

    def _watch(self, params: list[Tensor]) -> None:
        if self._hooks is None:
            self._hooks, self._early = BackwardHooks(self._update_in_backward), _EarlyUpdates()
        self._hooks.watch(params)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group, self.state_bits)
        super().add_param_group(param_group)
        if self._decay == "composer":
            param_group.setdefault("initial_lr", param_group["lr"])
        release(param_group["params"])
        if self.in_backward:
            self._watch(param_group["params"])

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if self.state_bits:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            params = dict(zip(keys, self._params(), strict=True))
            saved["state"] = {key: _state.stored(own, params[key]) for key, own in saved["state"].items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [group | {"fused": True} for group in state_dict["param_groups"]]
        rest, converted = dict(state_dict["state"]), {}
        for saved, own in zip(groups, self.param_groups, strict=False):
            _check_group(saved, self.state_bits)
            if self._decay == "composer":
                saved.setdefault("initial_lr", own["initial_lr"])
            for key, param in zip(saved["params"], own["params"], strict=False):
                # torch would cast these to their weight's dtype, and bring all to its device at once.
                given = rest.get(key)
                if given and (self.state_bits or param.dtype is torch.float16 or _state.PACKED[0] in given):
                    converted[param] = _state.loaded(rest.pop(key), param, bool(self.state_bits))
        super().load_state_dict(state_dict | {"param_groups": groups, "state": rest})
        self.state.update(converted)

    @torch.no_grad()
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params = self._params()
        earlier = self._end_backward() if self.in_backward else []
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
            else self._clipping(buckets, earlier, params, unscale, self.max_grad_norm)
        )
        if self.max_grad_norm is not None and self.grad_norm is not None:
            for hook in self._after_norm:
                hook(self.grad_norm)
        self._update(buckets, scale, unscale, getattr(self, "found_inf", None))
        # A kernel's write is invisible to autograd, which must learn that saved weights are stale.
        torch.autograd.graph.increment_version(
            [x for x, grad in zip(params, grads, strict=True) if grad is not None]
        )
        if self.in_backward:  # A gradient that no backward pass made must not be applied twice.
            self.zero_grad()
        return loss

    def _update(
        self, buckets: list[Bucket], scale: Tensor | None, unscale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        for number, device, _, _, tensors in buckets:
            skip = None if found_inf is None else _scalar(found_inf, device)
            factor, inverse = (None if x is None else x.to(device) for x in (scale, unscale))
            tensors.update(factor, inverse, skip, *self._settings(self.param_groups[number]))

    def _settings(self, group: dict[str, Any]) -> tuple[float, float, float, float, float]:
        beta1, beta2 = map(float, group["betas"])
        return float(group["lr"]), self._shrink(group), beta1, beta2, float(group["eps"])

    @torch.no_grad()
    def _update_in_backward(self, params: list[Tensor]) -> None:
        early = self._early
        if not early.places:
            self._refuse_clipping()
            early.places = {param: (number, place) for number, place, param in self._places()}
            early.settings = list(map(self._settings, self.param_groups))
        skip = self._gate(params) if self._gate else None
        buckets = self._sorted((*early.places[param], param) for param in params)
        squares: dict[int, Tensor] = {}
        for bucket in buckets if self.max_grad_norm is not None else ():
            parts = bucket.tensors.squares_of_each()
            squares.update(zip(bucket.places, parts, strict=True))
            early.squares.append(torch.cat(parts).sum())
        self._update(buckets, None, None, skip)
        for param in params:
            assert param.grad is not None
            param.grad = AppliedGradient(param.grad, squares.get(early.places[param][1]))
        early.params += params
        torch.autograd.graph.increment_version(params)

    def _end_backward(self) -> list[Tensor]:
        """Returns the sums of squares of the gradients that have been applied, and starts the next step."""
        assert self._hooks
        early, self._early = self._early, _EarlyUpdates()
        self._hooks.reset()
        clear(early.params)
        if early.params and early.settings != list(map(self._settings, self.param_groups)):
            what = "this step ran on the learning rate and settings from before the backward pass"
            raise RuntimeError(refusal(what, "Change them before it"))
        if any(param.grad is not None for param in early.params):
            what = "a gradient that is written afterwards comes too late"
            raise RuntimeError(refusal(what, "Leave .grad alone"))
        return early.squares

    def _refuse_clipping(self) -> None:
        if self.max_grad_norm not in (None, math.inf):
            what = f"it cannot clip by the norm of all, as max_grad_norm={self.max_grad_norm} asks"
            raise ValueError(refusal(what, "Pass max_grad_norm=float('inf'), which only measures it"))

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
        keys = _state.PACKED if self.state_bits else _state.FULL
        if latest and latest[0] == layout_of(self.param_groups, params, grads, self.state, keys):
            for bucket in latest[1]:
                assert not isinstance(bucket.tensors, Plain)
                bucket.tensors.point_at(
                    [grad for place in bucket.places if (grad := grads[place]) is not None]
                )
            self._latest = latest
            return latest[1]
        buckets = self._sorted(self._places())
        has_tables = not any(type(bucket.tensors) is Plain for bucket in buckets)
        if has_tables and not any(map(is_sharded, params)):
            layout = layout_of(self.param_groups, params, grads, self.state, keys)
            self._latest = None if layout is None else (layout, buckets)
        return buckets

    def _places(self) -> Iterator[tuple[int, int, Tensor]]:
        """Yields each parameter after its group's number and its place among all."""
        places = itertools.count()
        for number, group in enumerate(self.param_groups):
            yield from ((number, next(places), param) for param in group["params"])

    def _sorted(self, params: Iterable[tuple[int, int, Tensor]]) -> list[Bucket]:
        dtensor, is_packed = dtensor_types(), bool(self.state_bits)
        may_be_flat = self.max_grad_norm is not None and has_ranks()
        writes_grads = getattr(self, "grad_scale", None) is not None  # A copy cannot then stand for one.
        kinds: dict[_Kind, tuple[list[Slot], list[Tensor]]] = defaultdict(lambda: ([], []))
        for number, place, param in params:
            grad, shards = param.grad, Shards()
            if grad is None:
                continue
            if grad.is_sparse:
                raise RuntimeError("AdamW takes no sparse gradients. Build embeddings with sparse=False.")
            step, mean, square, *own_scales = _state.ready(self.state[param], param, is_packed)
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
            slots, scales = kinds[number, param.device, shards, dense, param.dtype, grad.dtype]
            slots.append((param, grad.contiguous() if dense else grad, mean, square, step, place + 1))
            scales += own_scales
        buckets = []
        for (number, device, shards, dense, _, grad_dtype), (slots, scales) in kinds.items():
            where = number, device, shards, [slot[5] - 1 for slot in slots]
            if not (use_triton(self._backend, slots[0][0]) and dense and grad_dtype in KERNEL_DTYPES):
                buckets.append(Bucket(*where, Plain(slots, scales)))
            elif is_packed:
                buckets.append(Bucket(*where, kernels.adamw_8bit.Table(slots, scales)))
            else:
                buckets.append(Bucket(*where, kernels.adamw.Table(slots)))
        return buckets

    def _clipping(
        self,
        buckets: list[Bucket],
        earlier: list[Tensor],
        params: list[Tensor],
        unscale: Tensor | None,
        limit: float,
    ) -> Tensor | None:
        """Sets `grad_norm`, and returns the one factor that unscales and clips every gradient."""
        squares = [(bucket.shards, bucket.tensors.sum_squares()) for bucket in buckets]
        norm = norm_over_ranks(params, squares + [((), x) for x in earlier])
        self.grad_norm = norm = norm if unscale is None else norm * unscale
        if limit == math.inf:
            return unscale
        clip = (limit / (norm + 1e-6)).clamp_(max=1.0)
        return clip if unscale is None else clip * unscale


def _scalar(x: Tensor | float, device: torch.device) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float32, device=device).reshape(())


def _check_group(group: dict[str, Any], state_bits: int | None) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name}={group[name]!r} must be 0 or more.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas={group['betas']!r} must be two numbers, each at least 0 and below 1.")
    if state_bits and group["betas"][1] < group["betas"][0] ** 2:
        raise ValueError(
            f"betas={group['betas']!r} put no bound on a step, which state_bits=8 needs. "
            "Raise the second to at least the square of the first."
        )
    for name in ("amsgrad", "maximize", "differentiable"):
        if group.get(name):
            raise ValueError(f"AdamW has no {name}=True. Use torch.optim.AdamW for these parameters.")
    for name in _SETTINGS:
        if name in group:
            raise ValueError(
                f"{name} holds for the whole optimizer. Pass it to AdamW, not in a parameter group."
            )
