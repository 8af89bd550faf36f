"""This module runs a model's forward once more, as it was when it first ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import is_bookkeeping, is_sharded, parameters_of
from ..._compat.tensors import version_of
from ..core.calls import Arguments, tensors_in
from ..core.optimizer_steps import optimizer_steps
from ..core.patch import is_plain

# These have no setting that a script switches between two calls.
_WITHOUT_SETTINGS = (nn.Linear, nn.Identity, nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
_SAMPLE_SIZE = 64
_Container = dict[str, Any] | list[object]


class RandomState:
    """It holds the state of torch's generators when a forward began."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.host = device, torch.get_rng_state()
        self.card = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[] if self.card is None else [self.device]):
            torch.set_rng_state(self.host)
            if self.card is not None:
                torch.cuda.set_rng_state(self.card, self.device)
            yield


class ModelState:
    """It knows where a model's settings and weights are. It holds neither the model nor any weight."""

    def __init__(self, model: nn.Module, revision: int) -> None:
        self.revision, modules = revision, list(model.modules())[1:]
        states = [vars(module) for module in modules if type(module) not in _WITHOUT_SETTINGS]
        owned = (x for state in states for name, x in state.items() if not is_bookkeeping(name))
        self.containers: list[_Container] = [*states, *(x for x in owned if type(x) in (dict, list))]
        self._weights = [own.values() for module in modules if (own := parameters_of(module))]
        self.merged = [state["merged_adapters"] for state in states if "merged_adapters" in state]
        self._copies: list[_Container] = []

    def weights(self) -> list[Tensor]:
        return [x for x in chain.from_iterable(self._weights) if x is not None]

    def copies(self) -> list[_Container]:
        """Returns a copy of each container. Most steps change none, and then share the earlier copies."""
        with suppress(RuntimeError, ValueError):  # One array has replaced another.
            if self.containers == self._copies:
                return self._copies
        self._copies = [x.copy() for x in self.containers]
        return self._copies


def _versions(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError:  # Tensors of inference mode have none.
        return [0 if x.is_inference() else version_of(x) for x in tensors]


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


class Rerun:
    """It is made just after a forward. `run` makes that call again."""

    def __init__(
        self,
        model: nn.Module,
        state: ModelState,
        arguments: Arguments,
        random: RandomState,
        run: Callable[[Arguments], object],
    ) -> None:
        self.model, self.state, self.arguments, self.random, self.run = model, state, arguments, random, run
        self.settings = [vars(model).copy(), *state.copies()]
        kind = random.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        weights, self.inputs = state.weights(), tensors_in(list(arguments.values()))
        self.versions, self.updated = _versions([*weights, *self.inputs]), set[int]()
        self.sampled = next((n for n in reversed(range(len(weights))) if weights[n].requires_grad), -1)
        self.sample, self.merged = _sample(weights[self.sampled]).clone(), sum(map(len, state.merged))
        optimizer_steps().listeners.add(self)

    def on_step(self, updated: set[int]) -> None:
        self.updated |= updated

    def obstacle(self) -> str | None:
        """Returns why the same forward cannot run now, if it cannot."""
        weights = self.state.weights()
        if any(map(is_sharded, self.model.modules())):
            return "the model is sharded, and one rank cannot run it alone"
        if (
            self.versions != _versions([*weights, *self.inputs])
            or any(id(x) in self.updated and x.requires_grad for x in weights)
            or self.merged != sum(map(len, self.state.merged))  # peft merges through `.data`.
            or not _is_same(_sample(weights[self.sampled]), self.sample)
        ):
            return "its weights or inputs have changed since the forward"
        return None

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
                self.random.restored(),
                torch.autocast(kind, dtype if is_on else None, is_on, cache_enabled=False),
            ):
                yield
        finally:
            for container, contents in zip(containers, now, strict=True):
                _put(container, contents)


def _is_same(now: Tensor, then: Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
        return False
    return torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)
