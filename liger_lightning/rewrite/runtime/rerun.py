"""This module runs a model's forward once more, as it was when it first ran."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import (
    COLLECTIONS,
    WITHOUT_SETTINGS,
    HookTable,
    buffers_of,
    hooks_in,
    hooks_of,
    is_bookkeeping,
    is_sharded,
    parameters_of,
    without_global_hooks,
)
from ..._compat.tensors import versions_of
from ..core.calls import Arguments, tensors_in
from ..core.optimizer_steps import optimizer_steps
from ..core.patch import is_plain
from ..probing.code import class_of, code_of
from ..probing.origin import is_foreign_name

CHANGED = "its weights or inputs have changed since the forward"
_SAMPLE_SIZE, _COMPARED_TOKENS = 64, 32
_Container = dict[Any, Any] | list[object]
_is_trained = attrgetter("requires_grad")


class RandomState:
    """It holds the state of torch's generators when a forward began."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.host = device, torch.get_rng_state()
        self.card = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def has_advanced(self) -> bool:
        now = RandomState(self.device)
        is_same = self.card is None or now.card is None or torch.equal(self.card, now.card)
        return not (is_same and torch.equal(self.host, now.host))

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[] if self.card is None else [self.device]):
            torch.set_rng_state(self.host)
            if self.card is not None:
                torch.cuda.set_rng_state(self.card, self.device)
            yield


def _foreign_hooks(table: HookTable) -> list[int]:
    homes = {key: getattr(getattr(hook, "func", hook), "__module__", None) for key, hook in table.items()}
    return [key for key, home in homes.items() if is_foreign_name(home)]


class ModelState:
    """It knows where a model's settings and weights are. It holds neither the model nor any weight."""

    def __init__(self, model: nn.Module, revision: int | None, hookable: Iterable[nn.Module]) -> None:
        """`hookable` has the modules on which a hook does not keep the padding from being skipped."""
        self.revision, modules = revision, list(model.modules())[1:]
        self._is_sharded = any(map(is_sharded, model.modules()))
        self._hookable = list(map(vars, hookable))  # Scripts clear hooks by giving a module new tables.
        with_settings = [module for module in modules if type(module) not in WITHOUT_SETTINGS + COLLECTIONS]
        read = {kind: code_of(kind).names for kind in set(map(class_of, with_settings))}
        owned = [(module, vars(module)) for module in with_settings]
        for module in with_settings:
            own = {name: x for name, x in vars(module).items() if name in read[class_of(module)]}
            owned += [
                (module, x) for name, x in own.items() if type(x) in (dict, list) and not is_bookkeeping(name)
            ]
        owned += [(module, buffers) for module in modules if (buffers := buffers_of(module))]
        self.containers: list[_Container] = [container for _, container in owned]
        self._owners = [id(module) for module, _ in owned]
        self.merged = [vars(x)["merged_adapters"] for x in with_settings if "merged_adapters" in vars(x)]
        self._watch_all_but(None)
        self._weights = [own.values() for module in modules if (own := parameters_of(module))]
        self._copies: list[_Container] = []

    def _watch_all_but(self, unchanged: frozenset[int] | None) -> None:
        self._unchanged = unchanged
        self._copied_values: list[object] | None = None
        self._values: list[Collection[object]] = [
            x.values() if isinstance(x, dict) else x
            for owner, x in zip(self._owners, self.containers, strict=True)
            if owner not in (unchanged or ())
        ]

    def obstacle(self) -> str | None:
        """Returns why a forward that runs now cannot be run again, if it cannot."""
        if self._is_sharded:
            return "the model is sharded, and one rank cannot run it alone"
        if any(map(_foreign_hooks, filter(None, chain.from_iterable(map(hooks_in, self._hookable))))):
            return "a hook on the model would run twice"
        return None

    def weights(self) -> list[Tensor]:
        return [x for x in chain.from_iterable(self._weights) if x is not None]

    def copies(self, unchanged: frozenset[int] | None) -> list[_Container]:
        """Returns a copy of each container. Most steps change none, and then share the earlier copies.

        While the very same `unchanged` is given, the modules with those ids are not looked at again.
        """
        if unchanged is not self._unchanged:
            self._watch_all_but(unchanged)
        values = list(chain.from_iterable(self._values))
        with suppress(RuntimeError, ValueError):  # One array has replaced another.
            if values == self._copied_values:
                return self._copies
        self._copies, self._copied_values = [x.copy() for x in self.containers], values
        return self._copies


def _sample(weight: Tensor) -> Tensor:
    """Returns a weight's first values.

    A hand-written update through `.data` shows neither in a version nor in an optimizer's hook.
    """
    is_usable = is_plain(weight) and weight.is_contiguous() and not weight.is_meta
    return weight.detach().view(-1)[:_SAMPLE_SIZE] if is_usable else torch.empty(0)


def _put(container: _Container, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    else:
        container.update(contents)  # It is never empty meanwhile, since another thread may use the module.
        for name in container.keys() - contents.keys():
            del container[name]


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Turns off hooks that were added since the forward, and gives the modules copies of their buffers."""
    modules = list(model.modules())[1:]
    tables = [table for module in modules for table in hooks_of(module) if table]
    buffers = list(filter(None, map(buffers_of, modules)))
    changed: list[dict[Any, Any]] = [*tables, *buffers]
    before = [x.copy() for x in changed]
    try:
        for table in tables:
            for key in _foreign_hooks(table):
                del table[key]
        for own in buffers:
            own.update({name: x.clone() for name, x in own.items() if x is not None})
        with without_global_hooks():
            yield
    finally:
        for container, contents in zip(changed, before, strict=True):
            container.clear()  # Hooks run in the order of their table.
            container.update(contents)


class Rerun:
    """It is made just after a forward. `run` makes that call again."""

    def __init__(
        self,
        model: nn.Module,
        state: ModelState,
        unchanged: frozenset[int] | None,
        arguments: Arguments,
        random: RandomState,
        run: Callable[[Arguments], object],
        is_exact: bool,
    ) -> None:
        """`is_exact` is False where the first run's results may be far from the original's, as in FP8."""
        self.model, self.state, self.arguments, self.random, self.run = model, state, arguments, random, run
        self.known_obstacle, self.is_exact = state.obstacle(), is_exact
        if self.known_obstacle is not None:
            return
        self.settings = [vars(model).copy(), *state.copies(unchanged)]
        kind = random.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        weights = state.weights()
        self.inputs = tensors_in([x for name, x in arguments.items() if not name.endswith("labels")])
        self.versions, self.updated = versions_of([*weights, *self.inputs]), set[int]()
        self.trained = list(map(_is_trained, weights))
        self.sampled = next((n for n in reversed(range(len(weights))) if self.trained[n]), -1)
        self.sample, self.merged = _sample(weights[self.sampled]).clone(), sum(map(len, state.merged))
        optimizer_steps().listeners.add(self)

    def on_step(self, updated: set[int]) -> None:
        self.updated |= updated

    def obstacle(self) -> str | None:
        """Returns why the same forward cannot run now, if it cannot."""
        if self.known_obstacle is not None:
            return self.known_obstacle
        weights = self.state.weights()
        has_changed = (
            self.versions != versions_of([*weights, *self.inputs])
            or any(id(x) in self.updated and x.requires_grad for x in weights)
            or self.merged != sum(map(len, self.state.merged))  # peft merges through `.data`.
            or not _is_same(_sample(weights[self.sampled]), self.sample)
        )
        return CHANGED if has_changed else None

    def trained_weights(self) -> set[Tensor]:
        """Returns the weights that needed a gradient in the forward."""
        return set(compress(self.state.weights(), self.trained))

    def is_like_the_first(self, first: Tensor, second: Tensor, real: Tensor) -> bool:
        """Returns whether real tokens came out alike in both runs. That shows changes that left no mark."""
        if not self.is_exact:
            return True
        tokens = real.nonzero().flatten()
        tokens = tokens[:: max(len(tokens) // _COMPARED_TOKENS, 1)].to(first.device)
        a, b = (x.reshape(len(real), -1)[tokens].float() for x in (first, second))
        is_half = self.autocast[2] or min(x.element_size() for x in self.state.weights()) < 4
        return not ((a - b).norm(dim=1) / b.norm(dim=1)).median() > (0.5 if is_half else 0.02)

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Puts back the modules' settings, the random state and autocast. The user's checkpoints are off."""
        containers = [vars(self.model), *self.state.containers]
        now = [x.copy() for x in containers]
        kind, dtype, is_on = self.autocast
        try:
            for container, contents in zip(containers, self.settings, strict=True):
                _put(container, contents)
                if isinstance(container, dict) and container.get("gradient_checkpointing"):
                    container["gradient_checkpointing"] = False
            with (
                _leaving_no_trace(self.model),
                self.random.restored(),
                torch.autocast(kind, dtype if is_on else None, is_on, cache_enabled=False),
            ):
                yield
                self.is_exact = self.is_exact and not self.random.has_advanced()  # Dropout's masks differ.
        finally:
            for container, contents in zip(containers, now, strict=True):
                _put(container, contents)


def _is_same(now: Tensor, then: Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        return False
    return torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)
