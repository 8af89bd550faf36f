"""Fuse RoPE, a module-level function, for one attention instance."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..ops._rope import PAIRINGS, fits, in_halves, rotate
from .patch import is_plain, original
from .private_globals import globals_used, with_global
from .probe import Declined, agrees, observe, sample


@dataclass(frozen=True)
class FusedRope:
    name: str
    pairing: str
    takes_partial: bool
    takes_positions: bool  # The older form: whole tables of cos and sin, and then each token's row in them.
    backend: str

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return _private_forward(type(module).forward, self)(module, *args, **kwargs)

    def rotate(self, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4 + self.takes_positions or not all(map(is_plain, args)):
            return theirs(*args, **kwargs)
        q, k, cos, sin = args[:4]
        if self.takes_positions:
            if cos.ndim != 2 or sin.ndim != 2:
                return theirs(*args)
            cos, sin = cos[args[4]], sin[args[4]]
        if not fits(q, k, cos, sin) or (cos.shape[-1] != q.shape[-1] and not self.takes_partial):
            return theirs(*args)
        return _rotate(q, k, cos, sin, self.pairing, self.backend)


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, pairing: str, backend: str
) -> tuple[Tensor, Tensor]:
    return rotate(q, k, in_halves(cos, pairing), in_halves(sin, pairing), pairing != "halves", backend)


@cache
def _private_forward(forward: Any, fused: FusedRope) -> FunctionType:
    return with_global(forward, fused.name, fused.rotate)


@cache
def _rotary_functions(forward: Any) -> dict[str, Any]:
    """The global functions that `forward` uses and that may rotate."""
    return {name: value for name, value in globals_used(forward).items() if _may_rotate(name, value)}


def _may_rotate(name: str, value: Any) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    arguments = (
        value.__code__.co_varnames[: value.__code__.co_argcount] if isinstance(value, FunctionType) else ()
    )
    return "rotary" in name or "rope" in name or {"cos", "sin"} <= set(arguments)


def is_candidate(module: nn.Module) -> bool:
    return bool(_rotary_functions(type(module).forward))


def recognise(module: nn.Module, backend: str) -> FusedRope:
    forward = type(module).forward
    for name, theirs in _rotary_functions(forward).items():
        if (getattr(theirs, "__module__", None) or "").startswith("liger_kernel"):
            raise Declined("Liger-Kernel has already patched its RoPE")
        for pairing, positions in product(PAIRINGS, (False, True)):
            if _matches(theirs, pairing, 8, positions):
                fused = FusedRope(name, pairing, _matches(theirs, pairing, 4, positions), positions, backend)
                _private_forward(forward, fused)
                return fused
    raise Declined("its RoPE is not a form that we know")


def _matches(theirs: Callable[..., Any], pairing: str, rotary: int, takes_positions: bool) -> bool:
    q, k, positions = sample(2, 6, 5, 8), sample(2, 3, 5, 8), torch.randint(9, (2, 5))
    cos, sin = sample(2, 9, rotary).detach()
    angles = (cos, sin, positions) if takes_positions else (cos[positions], sin[positions])
    try:
        seen = observe(partial(theirs, q, k, *angles), [q, k])
    except Declined:
        return False
    return agrees(seen, partial(_rotate, q, k, cos[positions], sin[positions], pairing, "torch"), [q, k])
