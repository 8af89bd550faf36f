"""The rewrites of single modules. Each holds only while the module is as it was probed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._compat.modules import flattened_shapes, whole_shape
from ..._compat.wrappers import unwrapped
from ..core.calls import Arguments
from ..core.patch import foreign_patch, install, original
from ..core.private_globals import Overrides, with_globals
from ..core.stats import Stats
from ..probing import stand_in
from ..probing.fingerprint import Watch, down_to_linears, forget_changed_classes, verdict
from ..probing.probe import Declined
from . import experts, mlp, norm, rope
from .delta_rule import form as delta_rule

# A module that changes at every call would spend its time in probes.
MOST_CHANGES_IN_A_ROW = 8
Recogniser = Callable[[nn.Module], Any]


def recognise_experts(module: nn.Module, hidden_shapes: Any = None) -> Any:
    base = stand_in.base_of(module)
    shapes = tuple(
        (name, (hidden_shapes or {}).get((id(base), name)) or whole_shape(getattr(base, name)) or ())
        for name in stand_in.own_weights(base)
    )
    return verdict(experts.recognise, base, shapes)


# By the name of the option: which modules to try, and how.
KINDS: dict[str, tuple[Callable[[nn.Module], bool], Recogniser]] = {
    "delta_rule": (delta_rule.is_candidate, partial(verdict, delta_rule.recognise)),
    "norm": (norm.is_candidate, partial(verdict, norm.recognise)),
    "rope": (rope.is_candidate, partial(verdict, rope.recognise)),
    "mlp": (mlp.is_candidate, partial(verdict, mlp.recognise)),
    "experts": (experts.is_candidate, recognise_experts),
}


class Leaf:
    def __init__(self, kind: str, recognise: Recogniser, fused: Any, stats: Stats) -> None:
        self.kind, self.recognise, self.fused, self.stats = kind, recognise, fused, stats
        self.watch: Watch | None = None
        self.changes = 0

    def current(self, module: nn.Module) -> Any:
        """What the module is now, or None if that is nothing of ours."""
        if self.watch is not None and self.watch.holds(module):
            self.changes = 0
        elif self.changes <= MOST_CHANGES_IN_A_ROW:
            self.changes += 1
            try:
                if self.changes > MOST_CHANGES_IN_A_ROW:
                    raise Declined("it changes at every call")
                self.fused = self.recognise(module)
            except Declined as reason:
                self.fused = None
                self.stats.slow(
                    f"{type(module).__name__} has changed since the rewrite, and runs its own code: {reason}."
                )
            self.watch = Watch(module, [] if self.kind == "rope" else list(down_to_linears(module))[1:])
        return self.fused

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The compiler fuses the module's own code with its neighbours.
            return original(module, *args, **kwargs)
        if self.kind == "rope":
            return self.run_own_code(module, module, (), args, kwargs)
        fused, stats = self.current(module), self.stats
        if fused is None:
            return original(module, *args, **kwargs)
        if self.kind == "experts":
            forget_changed_classes()
        if (
            self.kind == "delta_rule"
            and not args
            and (given := Arguments.of(module, args, kwargs)).x is not None
        ):
            args, kwargs = (given.pop(given.first),), dict(given)  # The audit takes inputs by position.
        run = partial(fused, module, stats.options.backend, **kwargs)
        if stats.audit is not None:
            stats.audit([module], run, partial(original, module, **kwargs), *args)
        result = run(*args)
        stats.note(self.kind, self, int(result is not NotImplemented))
        if result is NotImplemented and self.kind == "experts":
            stats.slow(
                "experts that are quantised, sharded apart, hooked or doubly adapted run their own code.",
                False,
            )
        return original(module, *args, **kwargs) if result is NotImplemented else result

    def run_own_code(self, module: Any, view: Any, overrides: Overrides, args: Any, kwargs: Any) -> Any:
        """An attention module's forward on a view of it, with our RoPE and `overrides` in its globals."""
        fused = self.current(module)
        if fused is None:
            return own_code(view, overrides, args, kwargs)
        result, served = fused.run(view, self.stats.options.backend, overrides, args, kwargs)
        self.stats.note("rope", self, int(served))
        return result


def own_code(module: Any, overrides: Overrides, args: Any, kwargs: Any) -> Any:
    forward = with_globals(type(module).forward, overrides) if overrides else type(module).forward
    return forward(module, *args, **kwargs)


def require_unpatched(module: nn.Module) -> None:
    if reason := foreign_patch(module):
        raise Declined(reason)


def rewrite_leaves(model: nn.Module, stats: Stats) -> Iterator[tuple[str, str, str | None]]:
    """Yields each candidate's kind and path, and the reason if it was declined."""
    modules = [(path, module) for path, module in model.named_modules() if unwrapped(module) is module]
    shapes, inside_mixers = flattened_shapes(model), set[nn.Module]()
    for kind, (is_candidate, recognise) in KINDS.items():
        for path, module in modules if getattr(stats.options, kind) else ():
            is_inner = kind == "experts" and path.endswith(".base_layer")
            if is_inner or module in inside_mixers or not is_candidate(module):
                continue
            try:
                require_unpatched(module)
                if kind == "mlp" and (found := mlp.activation_in(module)):
                    module, leaf = (
                        found[0],
                        Leaf(kind, partial(verdict, mlp.recognise_activation), found[1], stats),
                    )
                    require_unpatched(module)
                else:
                    fused = recognise_experts(module, shapes) if kind == "experts" else recognise(module)
                    leaf = Leaf(kind, recognise, fused, stats)
                install(module, leaf, stats.options)
                if kind == "delta_rule":  # Its gated norm is part of it.
                    inside_mixers.update(map(unwrapped, module.children()))
                yield kind, path, None
            except Declined as reason:
                yield kind, path, str(reason)
