"""This module recognises an MLP and fuses its activation. Its linear layers are still called as modules."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from operator import ge

from torch import nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ...block.mlp import Mlp
from ...ops._activation import KINDS, activate, definition
from ..core.declined import Declined
from ..core.hooks import can_bypass
from ..core.layer_context import LayerContext
from ..core.patch import is_plain
from ..probing import stand_in
from ..probing.fingerprint import verdict
from ..probing.probe import agrees, observe_module, sample
from .block import BranchForm
from .leaf import LeafForm, LeafKind, Recogniser, probed_once

# Large values show a clamp.
_SCALES = (1.0, 1e4)


@dataclass(frozen=True)
class FusedMlp(LeafForm, BranchForm):
    """It computes `output(f(gate) * up)`.

    `inputs` names the gate and up layers, or one layer that makes both.
    """

    inputs: tuple[str, ...]
    output: str
    gated: bool
    kind: str
    is_tokenwise = True

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        children = children_of(module)
        rest = (
            x
            for name, x in children.items()
            if x is not None and name != self.output and name not in self.inputs
        )
        if kwargs or len(args) != 1 or not all(map(can_bypass, rest)):
            return NotImplemented
        parts = [children[name](args[0]) for name in self.inputs]
        gate, up = (parts[0], None) if not self.gated else parts if len(parts) == 2 else parts[0].chunk(2, -1)
        y = activate(gate, up, self.kind, backend) if is_plain(gate) else definition(gate, up, self.kind)
        return children[self.output](y)

    def core(self, module: nn.Module, context: LayerContext | None) -> Mlp:
        return Mlp(self.kind, self.gated)

    def counts(self) -> dict[str, int]:
        return {"mlp": 1}


@dataclass(frozen=True)
class FusedActivation(LeafForm):
    """It runs the activation module of an MLP without a gate."""

    kind: str
    is_tokenwise = True

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != 1 or not is_plain(args[0]):
            return NotImplemented
        return activate(args[0], None, self.kind, backend)


def layouts(module: nn.Module) -> Iterator[FusedMlp]:
    """Yields every MLP that the widths of the module's linear children allow."""
    linears = stand_in.linear_children(module)
    for *inputs, output in permutations(linears) if len(linears) in (2, 3) else ():
        inner, hidden = linears[output]
        made = {linears[name] for name in inputs}
        if made == {(hidden, inner)} or (len(inputs) == 1 and made == {(hidden, 2 * inner)}):
            gated = len(inputs) == 2 or made == {(hidden, 2 * inner)}
            yield from (FusedMlp(tuple(inputs), output, gated, kind) for kind in KINDS)


def is_candidate(module: nn.Module) -> bool:
    is_adapter = stand_in.widths(module) or isinstance(module, nn.ModuleDict)
    if is_adapter or next(layouts(module), None) is None:
        return False
    # Attention with one projection for q, k and v can have an MLP's widths.
    return "attention_mask" not in inspect.signature(type(module).forward).parameters


def activation_in(module: nn.Module) -> tuple[nn.Module, FusedActivation] | None:
    """Returns a plain MLP's activation module. It is rewritten alone, whatever else the MLP does."""
    for child in () if any(layout.gated for layout in layouts(module)) else map(unwrapped, module.children()):
        if not (children_of(child) or stand_in.own_weights(child) or getattr(child, "inplace", False)):
            with suppress(Declined):
                return child, verdict(recognise_activation, child)
    return None


def candidates(module: nn.Module) -> list[FusedMlp]:
    """Returns the forms that the block may try for this module.

    A whole layer is too coarse a probe to tell the two GELUs apart, so a leaf's decides.
    """
    if not is_candidate(module):
        return []
    if found := activation_in(module):
        return [layout for layout in layouts(module) if layout.kind == found[1].kind]
    try:
        return [verdict(recognise, module)]
    except Declined:
        return []


def recognise(module: nn.Module) -> FusedMlp:
    found, widths = list(layouts(module)), stand_in.linear_children(module)
    stand_in.require_only(module, widths)
    # Without a gate, widths alone do not say which layer is first. An MLP widens, and then narrows.
    found = [x for x in found if x.gated] or [x for x in found if ge(*widths[x.output])]
    if found:
        twin = stand_in.of(module)
        inputs = [sample(2, 3, widths[found[0].output][1], scale=scale) for scale in _SCALES]
        seen = [observe_module(twin, [x], [x]) for x in inputs]
        for layout in found:
            if all(
                agrees(y, partial(layout, twin, "torch", x), [x]) for x, y in zip(inputs, seen, strict=True)
            ):
                return layout
    raise Declined("it is not an MLP with SiLU, GELU or squared ReLU")


def recognise_activation(module: nn.Module) -> FusedActivation:
    stand_in.require_only(module)
    twin = stand_in.shell(module)
    inputs = [sample(2, 3, stand_in.WIDTH, scale=2 * scale) for scale in _SCALES]
    seen = [observe_module(twin, [x], [x]) for x in inputs]
    for kind in KINDS:
        if all(agrees(y, partial(definition, x, None, kind), [x]) for x, y in zip(inputs, seen, strict=True)):
            return FusedActivation(kind)
    raise Declined("it is not SiLU, GELU or squared ReLU")


def _activation_alone(module: nn.Module) -> tuple[nn.Module, Recogniser] | None:
    found = activation_in(module)
    return None if found is None else (found[0], probed_once(recognise_activation))


KIND = LeafKind("mlp", is_candidate, probed_once(recognise), part=_activation_alone)
