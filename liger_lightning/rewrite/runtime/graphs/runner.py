"""This module decides for each training forward whether the layers are replayed, and says why not."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ...._compat.graphs import is_observed
from ....ops._backend import resolve
from ....ops._precision import matmul_dtype
from ...core.calls import Arguments, Result
from ...core.declined import Declined
from ...core.forward_context import inputs_of, is_cached
from ...core.layout import Layout
from ...core.options import Options
from ...core.stats import Stats
from ...probing.watch import MOST_CHANGES_IN_A_ROW
from ..backbone_call import BackboneCall
from ..deferred import CannotDefer
from .accumulation import FixedCasts
from .budget import MemoryBudget
from .capacity import Capacity, rounded_up
from .capture import Capture
from .host_bound import HostBoundDetector
from .inputs import Inputs
from .pool import Pool
from .replay import Replay
from .stack import LayerStack

# This limits one backbone's captures but the first, which may compile kernels. Later batches take a capture
# that is large enough, or run eagerly.
CAPTURE_SECONDS = 8.0
# A pool that was released after at least so many steps earns this share of their time for new captures.
_STEPS_THAT_EARN, _EARNED_SHARE = 10, 0.05
_NO_ROOM = "the card has no room for them"
_runners: "weakref.WeakSet[GraphRunner]" = weakref.WeakSet()


def release_pools() -> bool:
    """Frees the graphs' memory of every rewritten model. Returns whether there was any."""
    return any([runner.release() for runner in _runners])  # noqa: C419


class GraphRunner:
    """It runs one backbone's layers in training, as graphs or eagerly."""

    def __init__(self, options: Options, stats: Stats) -> None:
        self.options, self.stats, self.detector = options, stats, HostBoundDetector()
        self.stack: LayerStack | None = None
        self.changes = 0
        self.capture_seconds: float | None = None  # The first capture is not counted.
        self.accumulates = False  # Some step has had several micro-batches.
        self.given_up: str | None = None
        self.latest: Callable[[], Replay | None] = lambda: None
        self.replayed: frozenset[int] | None = None  # The ids of the modules that the latest call replayed.
        self.most_slots = 0  # The largest training batch has had room for so many tokens.
        self.forwards, self.released_at = 0, time.perf_counter()
        _runners.add(self)

    @property
    def insists(self) -> bool:
        return self.options.graphs is True

    @property
    def pool_bytes(self) -> int:
        return self.stack.pool.bytes if self.stack and self.stack.pool else 0

    def release(self) -> bool:
        """Lets the graphs go, and with them their pool. Returns whether there was one."""
        if self.stack is None:
            return False
        had_a_pool, now = self.stack.pool is not None, time.perf_counter()
        if self.capture_seconds and self.forwards >= _STEPS_THAT_EARN:
            self.capture_seconds = max(self.capture_seconds - _EARNED_SHARE * (now - self.released_at), 0.0)
        self.stack, self.changes, self.forwards, self.released_at = None, 0, 0, now
        return had_a_pool

    def before_forward(self, is_training: bool, arguments: Arguments) -> None:
        """Gives way to an evaluation. A reference's pass within a training step is not one."""
        if torch.is_grad_enabled() or (inputs := inputs_of(arguments)) is None or self.stack is None:
            return
        if not is_training or is_cached(arguments) or inputs.shape[:2].numel() > self.most_slots:
            release_pools()

    def work_ahead(self, is_safe: Callable[[], bool]) -> None:
        """Checks the weights' addresses and refreshes their casts, before the host waits for the batch.

        After that wait the device idles. `is_safe` says whether the weights will stay as they are meanwhile.
        """
        if (stack := self.stack) is None:
            return
        stack.is_in_place = is_safe() and not stack.snapshot.has_moved()
        if stack.casts is not None:
            stack.casts.is_fresh = False
            is_free = (earlier := self.latest()) is None or earlier.is_over
            if stack.is_in_place and is_free and not _is_capturing(stack.casts.device):
                stack.casts.refresh(is_ahead=True)

    def run(self, call: BackboneCall, on_host: Layout, model: nn.Module, obstacle: str | None) -> Result:
        """Runs the call, as a replay if it can.

        `obstacle` is what the caller knows against a replay. `model` is the outermost one.
        """
        self.replayed = None
        if not (Pool.serves(call.device) or self.insists):
            self.stack = None
            return call.run()
        self.forwards, self.most_slots = self.forwards + 1, max(self.most_slots, math.prod(on_host.shape))
        try:
            stack = self._ready(call, obstacle)
        except Declined as reason:
            self.decline(str(reason))
            stack = None
        if stack is None:
            return self._eagerly(call)
        try:
            return call.run_deferred(partial(self._run_layers, stack, call, on_host, model))
        except CannotDefer as why:
            if call.defers:  # Only calls with such inputs are at fault.
                raise
            self.given_up, self.stack = f"of the backbone's own code: {why}", None
        return self.run(call, on_host, model, obstacle)

    def _ready(self, call: BackboneCall, obstacle: str | None) -> LayerStack | None:
        """Returns the layers to replay, or None while it is too early for that, or not worth it."""
        if reason := self.given_up or obstacle or self._obstacle(call):
            raise Declined(reason)
        if self.detector.has_lost_its_trial() and self.release():
            torch.cuda.empty_cache()  # The eager steps could not use what the pool has reserved.
        is_wanted = self.insists or call.tokens <= self.detector.limit
        if self.detector.steps and not is_wanted:
            if not self.detector.limit and not self.detector.slow:
                self.stack = None  # It would keep modules alive that have been replaced.
                if self.detector.is_settled:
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
        """Takes a new snapshot of the layers.

        An eager step comes first. It compiles the kernels, and fills caches that a capture must not.
        """
        self.stack, self.changes = None, self.changes + is_wanted
        try:
            self.stack = LayerStack(call)
        except RuntimeError:
            self.given_up = "the layers hold a tensor that has no address"
        reason = self.stack.obstacle if self.stack else None
        if self.changes > MOST_CHANGES_IN_A_ROW:
            self.given_up, self.stack = reason or "the layers change at every call", None
        if reason := reason or self.given_up:
            self.decline(reason)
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

    def decline(self, reason: str) -> None:
        if self.insists:
            self.stats.slow(f"graphs=True, but the layers run eagerly, because {reason}.")
        self.stats.tell_of_graphs(f"No CUDA graphs, because {reason}.")

    def _make_room(self, call: BackboneCall) -> None:
        stack = self.stack
        if (
            stack
            and stack.pool
            and stack.budget
            and not stack.budget.fits_beside(stack.pool.bytes, call.tokens, call.levels)
        ):
            stack.let_go()

    def _eagerly(self, call: BackboneCall) -> Result:
        self._make_room(call)
        is_decided = self.insists or self.given_up or _is_capturing(call.device)
        return call.run() if is_decided else self.detector.run(call)

    def _run_layers(
        self, stack: LayerStack, call: BackboneCall, on_host: Layout, model: nn.Module, calls: list[Arguments]
    ) -> Tensor:
        earlier = self.latest()
        try:
            if earlier is not None and not earlier.is_over:
                raise Declined("an earlier forward pass is still waiting for its backward pass")
            inputs = Inputs(stack.layers, calls, call.context)
            capture = self._capture_for(stack, call, model, inputs, Capacity.of(on_host))
            replay = Replay(capture, stack.snapshot, call.context.layout)
            forward, trial = partial(replay.forward, inputs, on_host), self.detector.trial
            y = forward() if trial is None else trial.run(call, forward)
        except Declined as reason:
            if stack.snapshot.holds():
                self.decline(str(reason))
            else:
                stack.let_go()
                self._start_anew(call)
        else:
            return self._entered(call, replay, y)
        self._make_room(call)
        return call.run_in_turn(calls)

    def _entered(self, call: BackboneCall, replay: Replay, y: Tensor) -> Tensor:
        self.latest, self.changes, self.replayed = weakref.ref(replay), 0, replay.snapshot.ids
        self.stats.add_replay(replay.capture.stats, self)
        self.stats.note("graphs", self, len(call.levels))
        self.stats.tell_of_graphs(
            f"CUDA graphs replay the layers{'' if self.insists else ', because the host was the limit'}."
        )
        return call.guarded(y)

    def _capture_for(
        self, stack: LayerStack, call: BackboneCall, model: nn.Module, inputs: Inputs, needed: Capacity
    ) -> Capture:
        if self.accumulates and stack.casts is None:
            stack.let_go()
        key = inputs.signature(), call.levels, needed.has_tree
        known, rounded = stack.captures.get(key, {}), rounded_up(needed.tokens)
        if (found := known.get(rounded)) and found.capacity.holds(needed):
            return found
        if self.capture_seconds is not None and self.capture_seconds >= CAPTURE_SECONDS:
            fitting = [x for _, x in sorted(known.items()) if x.capacity.holds(needed)]
            if fitting and fitting[0].capacity.tokens <= 2 * rounded:
                return fitting[0]
            raise Declined("the time for captures is spent, and none suits this batch")
        if not stack.snapshot.holds():
            raise Declined("the layers have changed")
        began, capture = time.perf_counter(), Capture(needed.widened(stack.capacities()), stack.groups)
        contexts = [replace(call.context, recompute=level) for level in call.levels]
        size = None
        try:
            stack.budget = stack.budget or MemoryBudget(call, stack.layers, stack.groups, inputs.x)
            beside = stack.casts.bytes if stack.casts else 0
            size = stack.budget.claim(
                model, capture.capacity.tokens, call.levels, self.pool_bytes, self.insists, beside
            )
            if size is not None:
                stack.pool = stack.pool or Pool(call.device)
                size -= stack.budget.small_grads
                if self.accumulates:
                    capture.casts = stack.casts = stack.casts or FixedCasts(stack.pool, call.device)
                    size -= stack.budget.fixed_cast_bytes(call.levels)
                capture.record(stack.pool, size, stack.layers, stack.snapshot.modules, inputs, contexts)
        except Exception as error:
            stack.obstacle = _reason(error)
        if size is not None:
            spent = self.capture_seconds
            self.capture_seconds = 0.0 if spent is None else spent + time.perf_counter() - began
        if stack.obstacle:
            del capture
            stack.let_go()
            raise Declined(stack.obstacle)
        if size is None:
            raise Declined(_NO_ROOM)
        stack.captures.setdefault(key, {})[rounded] = capture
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
