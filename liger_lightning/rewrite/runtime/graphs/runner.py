"""Decide for each training forward whether a backbone's layers are replayed, and say why not."""

import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...._compat.graphs import is_observed
from ...._compat.modules import is_fsdp_unit
from ...._compat.wrappers import unwrapped
from ....ops._backend import resolve
from ....ops._precision import matmul_dtype
from ...core.calls import Arguments, first_of
from ...core.declined import Declined
from ...core.hooks import can_bypass
from ...core.layout import Layout
from ...core.options import Options
from ...core.stats import Stats
from ...probing.fingerprint import MOST_CHANGES_IN_A_ROW
from ..backbone_call import BackboneCall
from .budget import MemoryBudget
from .capacity import Capacity
from .capture import Capture, groups_of
from .host_bound import HostBoundDetector
from .inputs import DeferredLayers, Inputs, Layer
from .pool import Pool
from .replay import Replay
from .snapshot import Snapshot

# For one backbone's captures but the first, which may compile kernels. Later batches take a capture that is
# large enough, or run eagerly.
CAPTURE_SECONDS = 8.0
_NO_ROOM = "the card has no room for them"


class _Stack:
    """The layers as they were at one time, and all that was captured of them."""

    def __init__(self, call: BackboneCall) -> None:
        self.plans, self.snapshot = call.plan.layers, Snapshot(call.layers)
        self.layers = list(map(Layer.of, map(unwrapped, call.layers), self.plans))
        self.obstacle = self._obstacle(call.device)
        self.groups = [] if self.obstacle else groups_of(self.layers)
        self.room: MemoryBudget | None = None
        self.pool: Pool | None = None
        self.captures: dict[Hashable, dict[int, Capture]] = {}
        self.latest: Capacity | None = None

    def _obstacle(self, device: torch.device) -> str | None:
        modules = self.snapshot.modules
        if any(is_fsdp_unit(x) or unwrapped(x) is not x for x in modules):
            return "the layers are sharded or wrapped"
        if not all(map(can_bypass, modules)):
            return "something has replaced the forward of a module in the layers"
        if any(x.device != device for module in modules for x in module.parameters(False)):
            return "the layers are not all on one device"
        for layer in self.layers:
            for mixer in () if layer.is_block else layer.plan.mixers:
                if mixer.signature.shares_state or not mixer.strategy.can_be_replayed:
                    return f"{type(layer.module.get_submodule(mixer.name)).__name__} runs its own code"
        return None

    def may_hold(self, call: BackboneCall) -> bool:
        """Enough to launch a replay. The whole check takes milliseconds, so it is made meanwhile."""
        is_safe = self.plans is call.plan.layers and not self.snapshot.has_moved()
        return is_safe and (self.obstacle is None or self.snapshot.holds())

    def let_go(self) -> None:
        self.pool, self.captures = None, {}


class GraphRunner:
    """For one backbone."""

    def __init__(self, options: Options, stats: Stats) -> None:
        self.options = options
        self.stats, self.pace = stats, HostBoundDetector()
        self.stack: _Stack | None = None
        self.changes = 0
        self.seconds: list[float] = []  # Of each capture.
        self.given_up: str | None = None
        self.latest: Callable[[], Replay | None] = lambda: None

    @property
    def insists(self) -> bool:
        return self.options.graphs is True

    @property
    def pool_bytes(self) -> int:
        return self.stack.pool.bytes if self.stack and self.stack.pool else 0

    def run(self, call: BackboneCall, on_host: Layout, model: nn.Module, obstacle: str | None) -> Any:
        """`obstacle` is what the caller knows against a replay. `model` is the outermost one."""
        if not (Pool.serves(call.device) or self.insists):
            self.stack = None
            return call.run()
        try:
            stack = self._ready(call, obstacle)
        except Declined as reason:
            self._decline(str(reason))
            stack = None
        if stack is None:
            return self._eagerly(call)
        held = DeferredLayers(stack.layers, partial(self._run_layers, stack, call, on_host, model))
        try:
            return call.run(held.call)
        except Exception as error:
            if held.has_run or not (held.calls or isinstance(error, Declined)):
                raise
            why = error if isinstance(error, Declined) else "it works on the hidden states between layers"
            self.given_up, self.stack = f"of the backbone's own code: {why}", None
        return self.run(call, on_host, model, obstacle)

    def _ready(self, call: BackboneCall, obstacle: str | None) -> _Stack | None:
        """None while it is too early to replay, or not worth it."""
        if reason := self.given_up or obstacle or self._obstacle(call):
            raise Declined(reason)
        is_wanted = self.insists or call.tokens <= self.pace.limit
        if self.pace.steps and not is_wanted:
            if not self.pace.limit and not self.pace.slow:
                self.stack = None  # It would keep weights alive that have been replaced.
                if self.pace.is_settled:
                    self.stats.tell_of_graphs("No CUDA graphs, because the host keeps ahead of the device.")
            return None
        stack = self.stack
        if stack is None or not stack.may_hold(call):
            self._start_anew(call, is_wanted)
            return None
        if stack.obstacle:
            raise Declined(stack.obstacle)
        return stack if is_wanted else None

    def _start_anew(self, call: BackboneCall, is_wanted: bool = True) -> None:
        """An eager step comes first. It compiles the kernels, and fills caches that a capture must not."""
        self.stack, self.changes = None, self.changes + is_wanted
        try:
            self.stack = _Stack(call)
        except RuntimeError:
            self.given_up = "the layers hold a tensor that has no address"
        reason = self.stack.obstacle if self.stack else None
        if self.changes > MOST_CHANGES_IN_A_ROW:
            self.given_up, self.stack = reason or "the layers change at every call", None
        if reason := reason or self.given_up:
            self._decline(reason)
        else:
            when = "from the next step on" if is_wanted else "if the host proves to be the limit"
            self.stats.tell_of_graphs(f"CUDA graphs will replay the layers {when}.", passing=True)

    def _obstacle(self, call: BackboneCall) -> str | None:
        if not (Pool.serves(call.device) and resolve(call.context.backend, call.device) == "triton"):
            return "they need a CUDA device and the Triton back end"
        if call.plan.restores:
            return "the backbone's own code works on the hidden states between layers"
        if any(level.offloads for level in call.levels):
            return "the layers' inputs are offloaded"
        if call.context.layout.segments.columns is not None:
            return "a row has padding between its tokens"
        if is_observed() or _is_capturing(call.device):
            return "a checkpoint, an offloader or a tracer is round the layers"
        if not self.insists and matmul_dtype(next(call.layers.parameters(), torch.empty(0))).itemsize > 2:
            return "their attention is slower in fp32. Use bf16, or graphs=True"
        if not self.insists and torch.are_deterministic_algorithms_enabled():
            return "deterministic algorithms are asked for, and 'auto' goes by the clock. Use graphs=True"
        return None

    def _decline(self, reason: str) -> None:
        if self.insists:
            self.stats.slow(f"graphs=True, but the layers run eagerly, because {reason}.")
        self.stats.tell_of_graphs(f"No CUDA graphs, because {reason}.")

    def _make_room(self, call: BackboneCall) -> None:
        stack = self.stack
        if (
            stack
            and stack.pool
            and stack.room
            and not stack.room.fits_beside(stack.pool.bytes, call.tokens, call.levels)
        ):
            stack.let_go()

    def _eagerly(self, call: BackboneCall) -> Any:
        self._make_room(call)
        is_decided = self.insists or self.given_up or _is_capturing(call.device)
        return call.run() if is_decided else self.pace.run(call)

    def _run_layers(
        self, stack: _Stack, call: BackboneCall, on_host: Layout, model: nn.Module, calls: list[Arguments]
    ) -> Tensor:
        earlier = self.latest()
        try:
            if earlier is not None and not earlier.is_over:
                raise Declined("an earlier forward pass is still waiting for its backward pass")
            inputs = Inputs(stack.layers, calls, call.context)
            capture = self._capture_for(stack, call, model, inputs, Capacity.of(on_host))
            replay = Replay(capture, stack.snapshot, call.context.layout)
            y = replay.forward(inputs, on_host)
        except Declined as reason:
            if stack.snapshot.holds():
                self._decline(str(reason))
            else:
                stack.let_go()
                self._start_anew(call)
        else:
            return self._entered(call, replay, y)
        self._make_room(call)
        x = calls[0].x
        for number, given in enumerate(calls):
            x = first_of(given.with_x(x).pass_to(call.call_layer, number))
        return x

    def _entered(self, call: BackboneCall, replay: Replay, y: Tensor) -> Tensor:
        self.latest, self.changes = weakref.ref(replay), 0
        self.stats.add_replay(replay.capture.stats, self)
        self.stats.note("graphs", self, len(call.levels))
        self.stats.tell_of_graphs(
            f"CUDA graphs replay the layers{'' if self.insists else ', because the host was the limit'}."
        )
        return call.guarded(y)

    def _capture_for(
        self, stack: _Stack, call: BackboneCall, model: nn.Module, inputs: Inputs, needed: Capacity
    ) -> Capture:
        key = inputs.signature(), call.levels
        known = stack.captures.get(key, {})
        if (found := known.get(needed.tokens)) and found.capacity.holds(needed):
            return found
        if self.seconds and sum(self.seconds[1:]) >= CAPTURE_SECONDS:
            fitting = [x for _, x in sorted(known.items()) if x.capacity.holds(needed)]
            if fitting and fitting[0].capacity.tokens <= 2 * needed.tokens:
                return fitting[0]
            raise Declined("the time for captures is spent, and none suits this batch")
        if not stack.snapshot.holds():
            raise Declined("the layers have changed")
        began, capture = time.perf_counter(), Capture(needed.widened(stack.latest), stack.groups)
        steps = [replace(call.context, recompute=level) for level in call.levels]
        size = None
        try:
            stack.room = stack.room or MemoryBudget(call, stack.layers, stack.groups, inputs.x)
            size = stack.room.claim(model, needed.tokens, call.levels, self.pool_bytes, self.insists)
            if size is not None:
                stack.pool = stack.pool or Pool(call.device)
                capture.record(stack.pool, size, stack.layers, stack.snapshot.modules, inputs, steps)
        except Exception as error:
            stack.obstacle = _reason(error)
        self.seconds += [] if size is None else [time.perf_counter() - began]
        if stack.obstacle:
            del capture
            stack.let_go()
            raise Declined(stack.obstacle)
        if size is None:
            raise Declined(_NO_ROOM)
        stack.captures.setdefault(key, {})[needed.tokens], stack.latest = capture, capture.capacity
        return capture


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _reason(error: Exception) -> str:
    while isinstance(error.__context__, Exception):  # What voided the capture comes first.
        error = error.__context__
    if isinstance(error, Declined):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return _NO_ROOM
    return f"their capture failed ({type(error).__name__}: {(str(error).splitlines() or [''])[0][:120]})"
