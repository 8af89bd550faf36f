"""This module says whether a backbone's layers, as they were at one time, may be captured."""

from collections.abc import Hashable

import torch

from ...._compat.modules import is_fsdp_unit
from ...._compat.wrappers import unwrapped
from ...core.hooks import can_bypass
from ...probing.code import class_of, first_foreign
from ...probing.origin import is_foreign_name
from ..backbone_call import BackboneCall
from .accumulation import FixedCasts
from .budget import MemoryBudget
from .capacity import Capacity
from .capture import Capture, groups_of
from .inputs import Layer
from .pool import Pool
from .snapshot import Snapshot


class LayerStack:
    """It holds the layers and their captures.

    `obstacle` says why the layers cannot be replayed, if they cannot.
    """

    def __init__(self, call: BackboneCall) -> None:
        self.plans, self.snapshot = call.plan.layers, Snapshot(call.layers)
        self.layers = list(map(Layer.of, map(unwrapped, call.layers), self.plans))
        self.obstacle = self._obstacle(call.device)
        self.groups = [] if self.obstacle else groups_of(self.layers)
        self.budget: MemoryBudget | None = None
        self.pool: Pool | None = None
        self.casts: FixedCasts | None = None  # Only captures for accumulation have them.
        self.captures: dict[Hashable, dict[int, Capture]] = {}
        self.is_in_place = False  # The forward that is under way has found that no tensor has moved.

    def _obstacle(self, device: torch.device) -> str | None:
        modules, tensors = self.snapshot.modules, self.snapshot.tensors()
        # The pool lends out memory that it has freed, which only torch's own allocator leaves in place.
        if device.type == "cuda" and (backend := torch.cuda.get_allocator_backend()) != "native":
            return f"they need torch's native allocator, not {backend}. Remove that setting"
        if any(is_fsdp_unit(x) or unwrapped(x) is not x for x in modules):
            return "the layers are sharded or wrapped"
        if not all(map(can_bypass, modules)):
            return "something has replaced the forward of a module in the layers"
        for layer in self.layers:
            if obstacle := None if layer.is_block else _in_own_code(layer):
                return obstacle
        registered = {id(x) for module in modules for x in module.parameters(recurse=False)}
        if any(x.requires_grad and id(x) not in registered for x in tensors):
            return "the layers train a tensor that is not one of their parameters"
        if kind := next((type(x) for x in tensors if is_foreign_name(type(x).__module__)), None):
            return f"the layers hold a {kind.__name__}, whose code a replay would skip"
        # A kernel takes a value on the host as a constant.
        if any(x.device != device for x in tensors):
            return "the layers' tensors are not all on one device"
        return None

    def may_hold(self, call: BackboneCall) -> bool:
        """Returns whether it is safe to launch a replay.

        The whole check takes milliseconds, so it is made meanwhile.
        """
        is_in_place, self.is_in_place = self.is_in_place or not self.snapshot.has_moved(), False
        # Models that are alike share their plans, so those do not show that the list has been replaced.
        is_safe = is_in_place and self.plans is call.plan.layers and self.snapshot.modules[0] is call.layers
        return is_safe and (self.obstacle is None or self.snapshot.holds())

    def capacities(self) -> list[Capacity]:
        return [x.capacity for known in self.captures.values() for x in known.values()]

    def let_go(self) -> None:
        self.pool, self.casts, self.captures = None, None, {}


def _in_own_code(layer: Layer) -> str | None:
    """Returns what forbids recording a layer's own code. A replay runs no Python, so none may be foreign."""
    if (module := first_foreign(layer.module.modules())) is not None:
        return f"a replay would skip the code of {class_of(module).__name__}, which is not a known library's"
    for mixer in layer.plan.mixers:
        if (mixer.signature.shares_state and mixer.sharing is None) or not mixer.strategy.can_be_replayed:
            return f"{type(layer.module.get_submodule(mixer.name)).__name__} runs its own code"
    return None
