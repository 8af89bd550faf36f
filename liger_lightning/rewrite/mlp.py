"""Recognise an MLP and fuse its activation. Its linear layers are still called as modules."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from operator import ge
from typing import Any

from torch import Tensor, nn

from .._wrappers import unwrapped
from ..ops._activation import KINDS, activate, definition
from . import stand_in
from .patch import can_bypass, is_plain, original, rewrite_of
from .probe import Declined, agrees, observe, sample

# Large values show a clamp.
_SCALES = (1.0, 1e4)


@dataclass(frozen=True)
class FusedMlp:
    """`output(f(gate) * up)`. `inputs` names the gate and up layers, or one layer that makes both."""

    inputs: tuple[str, ...]
    output: str
    gated: bool
    kind: str
    backend: str

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self.can_bypass_the_rest(module):
            return original(module, *args, **kwargs)
        parts = [getattr(module, name)(args[0]) for name in self.inputs]
        gate, up = (parts[0], None) if not self.gated else parts if len(parts) == 2 else parts[0].chunk(2, -1)
        y = activate(gate, up, self.kind, self.backend) if is_plain(gate) else definition(gate, up, self.kind)
        return getattr(module, self.output)(y)

    def can_bypass_the_rest(self, module: nn.Module) -> bool:
        return all(
            child is None or name in self.inputs or name == self.output or can_bypass(child)
            for name, child in module._modules.items()
        )


@dataclass(frozen=True)
class FusedActivation:
    kind: str
    backend: str

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not is_plain(args[0]):
            return original(module, *args, **kwargs)
        return activate(args[0], None, self.kind, self.backend)


def layouts(module: nn.Module, backend: str) -> Iterator[FusedMlp]:
    """Every MLP that the widths of the module's linear children allow."""
    linears = stand_in.linear_children(module)
    for *inputs, output in permutations(linears) if len(linears) in (2, 3) else ():
        inner, hidden = linears[output]
        made = {linears[name] for name in inputs}
        if made == {(hidden, inner)} or (len(inputs) == 1 and made == {(hidden, 2 * inner)}):
            gated = len(inputs) == 2 or made == {(hidden, 2 * inner)}
            yield from (FusedMlp(tuple(inputs), output, gated, kind, backend) for kind in KINDS)


def recognised(module: nn.Module) -> FusedMlp | None:
    """What the leaf's probe found. A whole layer is too coarse a probe to tell the two GELUs apart."""
    fused = rewrite_of(module)
    if isinstance(fused, FusedMlp):
        return fused
    kinds = [
        found.kind for child in module.children() if isinstance(found := rewrite_of(child), FusedActivation)
    ]
    return next(
        (layout for layout in layouts(module, "torch") if kinds == [layout.kind] and not layout.gated), None
    )


def is_candidate(module: nn.Module) -> bool:
    is_adapter = stand_in.widths(module) or isinstance(module, nn.ModuleDict)
    if is_adapter or next(layouts(module, "torch"), None) is None:
        return False
    # Attention with one projection for q, k and v can have an MLP's widths.
    return "attention_mask" not in inspect.signature(type(module).forward).parameters


def recognise(module: nn.Module, backend: str) -> tuple[str, FusedMlp | FusedActivation]:
    """The rewrite, and the child that takes it: a plain MLP's activation module, or else "" for the MLP."""
    candidates = list(layouts(module, "torch"))
    if not any(layout.gated for layout in candidates) and (found := _activation(module, backend)):
        return found
    # Without a gate, widths alone do not say which layer is first. An MLP widens, and then narrows.
    widths = stand_in.linear_children(module)
    candidates = [x for x in candidates if x.gated] or [x for x in candidates if ge(*widths[x.output])]
    twin = stand_in.miniature(module, widths[candidates[0].output][1])
    inputs = [sample(2, 3, stand_in.WIDTH, scale=scale) for scale in _SCALES]
    seen = [observe(partial(twin, x), [x]) for x in inputs]
    for layout in candidates:
        if all(agrees(theirs, partial(layout, twin, x), [x]) for x, theirs in zip(inputs, seen, strict=True)):
            return "", replace(layout, backend=backend)
    raise Declined("it is not an MLP with SiLU, GELU or squared ReLU")


def _activation(module: nn.Module, backend: str) -> tuple[str, FusedActivation] | None:
    inputs: list[Tensor] = [sample(2, 3, stand_in.WIDTH, scale=2 * scale) for scale in _SCALES]
    for name, child in module.named_children():
        if unwrapped(child)._modules or stand_in.own_weights(child) or getattr(child, "inplace", False):
            continue
        try:
            seen = [observe(partial(stand_in.shell(child), x), [x]) for x in inputs]
        except Declined:
            continue
        for kind in KINDS:
            if all(
                agrees(y, partial(definition, x, None, kind), [x]) for x, y in zip(inputs, seen, strict=True)
            ):
                return name, FusedActivation(kind, backend)
    return None
