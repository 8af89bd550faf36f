"""This module fuses RoPE, a module-level function, for one attention instance."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...ops._rope import PAIRINGS, fits, in_halves, is_interleaved, rotate
from ..core.declined import Declined
from ..core.patch import is_plain, original
from ..core.private_globals import Overrides, call_with_globals, globals_used, with_globals
from ..probing.branches import require_no_branch
from ..probing.code import stateless_code
from ..probing.probe import agrees, observe, sample
from .leaf import Leaf, LeafForm, LeafKind, probed_once


@dataclass
class _AttentionCall:
    """It holds what our RoPE needs during one call of an attention module."""

    backend: str
    was_served: bool = False


_running: ContextVar[_AttentionCall] = ContextVar("rope")
_Rotary = Callable[..., Any]
_HEADS_THIRD = {"unsqueeze_dim": 2}


@dataclass(frozen=True)
class FusedRope(LeafForm):
    """It replaces a rotary function, which attention finds in its globals by `name`."""

    name: str
    pairing: str
    takes_partial: bool
    takes_positions: bool  # The older form takes whole tables of cos and sin, then each token's row in them.
    takes_four_axes: bool = False  # Those whole tables may have two leading axes of size 1.
    alone: bool = False  # It takes q or k, not both, and `unsqueeze_dim` says where the heads lie.

    def rotate(self, space: dict[str, _Rotary], /, *args: Any, **kwargs: object) -> object:
        theirs = space[self.name]
        if self.alone:
            return self._rotate_one(theirs, args, kwargs)
        if kwargs or len(args) != (5 if self.takes_positions else 4) or not all(map(is_plain, args)):
            return theirs(*args, **kwargs)
        q, k, cos, sin = args[:4]
        if self.takes_positions:
            if (
                self.takes_four_axes
                and cos.ndim == sin.ndim == 4
                and cos.shape[:2] == sin.shape[:2] == (1, 1)
            ):
                cos, sin = cos[0, 0], sin[0, 0]
            if cos.ndim != 2 or sin.ndim != 2:
                return theirs(*args)
            cos, sin = cos[args[4]], sin[args[4]]
        cos, sin = in_halves(cos, self.pairing), in_halves(sin, self.pairing)
        if not fits(q, k, cos, sin) or (cos.shape[-1] != q.shape[-1] and not self.takes_partial):
            return theirs(*args)
        call = _running.get()
        call.was_served, backend = True, call.backend
        return rotate(q, k, cos, sin, is_interleaved(self.pairing), backend)

    def _rotate_one(self, theirs: _Rotary, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> object:
        if kwargs != _HEADS_THIRD or len(args) != 3 or not all(map(is_plain, args)) or args[0].ndim != 4:
            return theirs(*args, **kwargs)
        x, cos, sin = args[0].transpose(1, 2), *(in_halves(table, self.pairing) for table in args[1:])
        if not fits(x, x, cos, sin) or cos.shape[-1] != x.shape[-1]:
            return theirs(*args, **kwargs)
        call = _running.get()
        call.was_served, backend = True, call.backend
        # The kernel turns two tensors, so one head stands for the second.
        turned, _ = rotate(x, x[:, :1].detach(), cos, sin, is_interleaved(self.pairing), backend)
        return turned.transpose(1, 2)


@dataclass(frozen=True)
class _Replacement:
    """It makes our rotary function from attention's real globals. It is hashable, so that can be cached."""

    fused: FusedRope

    def __call__(self, space: dict[str, _Rotary]) -> _Rotary:
        return partial(self.fused.rotate, space)


class RopeLeaf(Leaf):
    """It runs an attention module's own code, with our RoPE in that code's globals."""

    def watched_below(self, module: nn.Module) -> list[nn.Module]:
        return []

    def __call__(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        return self.run_own_code(module, module, (), args, kwargs)

    def run_own_code(
        self,
        module: nn.Module,
        view: nn.Module,
        overrides: Overrides,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Any:
        """Runs the forward on a view of the module, with `overrides` in its globals too."""
        form = self.current(module)
        if not isinstance(form, FusedRope):
            return call_with_globals(view, overrides, args, kwargs)
        call = _AttentionCall(self.options.backend)
        token = _running.set(call)
        try:
            result = call_with_globals(view, ((form.name, _Replacement(form)), *overrides), args, kwargs)
        finally:
            _running.reset(token)
        self.stats.note(self.name, self, int(call.was_served))
        return result


def _rotary_functions(module: nn.Module) -> dict[str, _Rotary]:
    """Returns the global functions that the module's forward uses and that may rotate."""
    return {name: x for name, x in globals_used(type(module).forward).items() if _may_rotate(name, x)}


def _may_rotate(name: str, value: object) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    arguments = (
        value.__code__.co_varnames[: value.__code__.co_argcount] if isinstance(value, FunctionType) else ()
    )
    return "rotary" in name or "rope" in name or {"cos", "sin"} <= set(arguments)


def is_candidate(module: nn.Module) -> bool:
    return bool(_rotary_functions(module))


def recognise(module: nn.Module) -> FusedRope:
    for name, theirs in _rotary_functions(module).items():
        if (getattr(theirs, "__module__", None) or "").startswith("liger_kernel"):
            raise Declined("Liger-Kernel has already patched its RoPE")
        code = stateless_code(theirs)
        code.require_one_mode()
        if fused := _form_of(name, theirs, code.is_foreign):
            with_globals(type(module).forward, ((name, _Replacement(fused)),))
            return fused
    raise Declined("its RoPE is not a form that we know")


def _form_of(name: str, theirs: _Rotary, is_foreign: bool) -> FusedRope | None:
    matches = partial(_matches, is_foreign)
    for pairing, positions in product(PAIRINGS, (False, True)):
        if matches(theirs, pairing, 8, positions):
            four_axes = positions and matches(partial(_with_four_axes, theirs), pairing, 8, True)
            return FusedRope(name, pairing, matches(theirs, pairing, 4, positions), positions, four_axes)
    for pairing in PAIRINGS:
        if matches(partial(_one_by_one, theirs), pairing, 8, False):
            return FusedRope(name, pairing, False, False, alone=True)
    return None


def _with_four_axes(
    theirs: _Rotary, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
) -> object:
    return theirs(q, k, cos[None, None], sin[None, None], positions)


def _one_by_one(theirs: _Rotary, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [theirs(x.transpose(1, 2), cos, sin, **_HEADS_THIRD).transpose(1, 2) for x in (q, k)]


def _matches(is_foreign: bool, theirs: _Rotary, pairing: str, rotary: int, takes_positions: bool) -> bool:
    q, k, positions = sample(2, 6, 5, 8), sample(2, 3, 5, 8), torch.randint(9, (2, 5))
    cos, sin = sample(2, 9, rotary // 2 if pairing.endswith("short table") else rotary).detach()
    given = (cos, sin, positions) if takes_positions else (cos[positions], sin[positions])
    try:
        seen = observe(partial(theirs, q, k, *given), [q, k])
    except Declined:
        return False

    def ours() -> tuple[Tensor, Tensor]:
        tables = in_halves(cos[positions], pairing), in_halves(sin[positions], pairing)
        return rotate(q, k, *tables, is_interleaved(pairing), "torch")

    if not agrees(seen, ours, [q, k]):
        return False
    if is_foreign:
        require_no_branch(theirs, (q, k, *given), {}, positions.shape)
    return True


KIND = LeafKind("rope", is_candidate, probed_once(recognise), RopeLeaf)
