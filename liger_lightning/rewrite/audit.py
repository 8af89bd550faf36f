"""This module compares a rewritten part's outputs and gradients with the original's, on its latest input.

The part's weights are swapped for detached aliases, so no `.grad` and no hook of DDP's or FSDP's is touched.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import torch
from torch import Tensor, nn

from .._compat.modules import FLAT_PARAMETER, hooks_of, parameters_of
from .._compat.wrappers import unwrapped
from ..ops._precision import matmul_dtype
from .core.auditing import auditing
from .core.hooks import any_must_run
from .core.patch import is_plain, suspended
from .modules.registry import MIXERS

# The relative error that is always allowed, by the bytes of the products' dtype. TF32 needs fp32's.
_ALLOWED = {2: 3e-2, 4: 4e-3, 8: 4e-3}
# FP8 is allowed this distance, and this part of it as a wrong scale. Rounding adds most to the first.
_ALLOWED_IN_FP8 = 0.25, 0.08
# A gradient that is one number in effect may happen to move little in any one trial.
_NUDGES = 8


class VerificationError(RuntimeError):
    """The rewritten model does not compute what the original does."""


@contextmanager
def _aliased(modules: Sequence[nn.Module]) -> Iterator[dict[str, Tensor]]:
    """Yields the aliases of the trained weights by name."""
    swapped, aliases = [], dict[str, Tensor]()
    try:
        for root in modules:
            for path, module in root.named_modules(prefix=type(root).__name__):
                for holder in (parameters_of(module), vars(module)):  # FSDP1's views are plain attributes.
                    for name, weight in holder.items():
                        if is_plain(weight) and weight.requires_grad and name != FLAT_PARAMETER:
                            swapped.append((holder, name, weight))
                            holder[name] = aliases[f"{path}.{name}"] = nn.Parameter(weight.detach())
        yield aliases
    finally:
        for holder, name, weight in swapped:
            holder[name] = weight


def _has_units_inside(modules: Sequence[nn.Module]) -> bool:
    """Returns whether a sharded unit may be inside, whose gradients a backward pass would reduce."""
    inside = [module for root in modules for module in list(root.modules())[1:]]
    return any(unwrapped(module) is not module or any_must_run(hooks_of(module)) for module in inside)


def _results(
    function: Callable[..., object], real: Tensor, inputs: Sequence[object], weights: dict[str, Tensor] | None
) -> dict[str, Tensor] | None:
    """Returns the function's output and its gradients by name. Without `weights`, there are no gradients."""
    floats = {
        n: x.detach().requires_grad_() for n, x in enumerate(inputs) if is_plain(x) and x.is_floating_point()
    }
    with torch.set_grad_enabled(weights is not None):
        y = function(*(floats[n].clone() if n in floats else x for n, x in enumerate(inputs)))
    torch.clear_autocast_cache()
    if not isinstance(y, Tensor):
        return None
    if y.ndim > 2 and y.shape[:2] == real.shape:  # Where padding is kept, nothing reads its values.
        with torch.enable_grad():
            y = torch.where(real.to(y.device).view(*real.shape, *[1] * (y.ndim - 2)), y, 0)
    found = {"the output": y.detach()}
    if weights is not None and y.requires_grad:
        leaves = {f"input {n}": x for n, x in floats.items()} | weights
        upstream = torch.randn(y.shape, generator=torch.Generator(y.device).manual_seed(0), device=y.device)
        grads = torch.autograd.grad(y, list(leaves.values()), upstream.to(y.dtype), materialize_grads=True)
        found |= {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return found


def _errors(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, list[float]]:
    """Returns each result's relative distance from the original's, and the part that is a wrong scale."""
    rows = []
    for name, expected in theirs.items():
        expected, gap = expected.float(), ours[name].float() - expected
        size = expected.norm().clamp_min(1e-30)
        error = torch.stack([gap.norm() / size, (gap * expected.div(size)).sum().abs() / size])
        rows.append(torch.where(size.isfinite(), error, 0))  # The original has overflowed.
    return dict(zip(theirs, torch.stack(rows).tolist(), strict=True))


def _nudged(x: object, dtype: torch.dtype, seed: int) -> object:
    if not (is_plain(x) and x.is_floating_point()):
        return x
    noise = torch.randn(x.shape, generator=torch.Generator(x.device).manual_seed(seed), device=x.device)
    return (x * (1 + noise * max(torch.finfo(dtype).eps, 1e-4) / 2)).to(x.dtype)


def compare(
    real: Tensor,
    modules: Sequence[nn.Module],
    ours: Callable[..., object],
    theirs: Callable[..., object],
    *inputs: object,
    in_fp8: bool = False,
) -> None:
    if not (inputs and is_plain(inputs[0])):
        return
    dtype, differentiates = matmul_dtype(inputs[0]), not _has_units_inside(modules)
    with auditing(None), _aliased(modules if differentiates else ()) as aliases:
        weights = aliases if differentiates else None
        got = _results(ours, real, inputs, weights)
        with suspended(*modules):
            expected = None if got is None else _results(theirs, real, inputs, weights)
            if got is None or expected is None:
                return
            usual = _ALLOWED[min(dtype.itemsize, inputs[0].element_size())]
            allowed, dtype = (_ALLOWED_IN_FP8, torch.float8_e4m3fn) if in_fp8 else ((usual, usual), dtype)
            errors = _errors(got, expected).items()
            suspects = {name: x for name, x in errors if not (x[0] <= allowed[0] and x[1] <= allowed[1])}
            for strategy, root in product(MIXERS, modules):
                overlooked = [n for n in suspects if strategy.original_rounds_away(root, n, got, expected)]
                suspects = {n: x for n, x in suspects.items() if n not in overlooked}
            del got
            # Some results are mostly rounding. Those move as much when the input moves by its last bit.
            for seed in range(1, 1 + _NUDGES):
                if not suspects:
                    return
                nudged = [_nudged(x, dtype, seed) for x in inputs]
                noise = _errors(_results(theirs, real, nudged, weights) or {}, expected)
                suspects = {n: x for n, x in suspects.items() if not _is_rounding(x, noise[n], allowed)}
    for name, (distance, _) in suspects.items():
        part = type(modules[-1]).__name__ if modules else "A function"
        where = f"{part} with fp8=True" if in_fp8 else part
        raise VerificationError(f"In {where}, {name} is {distance:.1%} away from the original's")


def _is_rounding(error: list[float], noise: list[float], allowed: tuple[float, float]) -> bool:
    (distance, scale), (rounding, rescaling) = error, noise
    is_near = distance <= allowed[0] + 4 * rounding and scale <= allowed[1] + max(rounding, 4 * rescaling)
    # A key's bias has a gradient of zero, so all that is seen of it is rounding.
    return rounding > 0.3 or is_near
