"""This module lets the host work out a batch's M-RoPE positions while the device runs the vision tower.

A wrapper's own method does that after the tower, with dozens of tiny kernels and waits for each row. Here the
same method runs earlier, on host copies of its arguments, and the wrapper's call of it gets that result.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import Tensor, nn

from ..._compat.host_copies import on_host
from ..._compat.modules import children_of
from ..._compat.tensors import version_of
from ..._compat.transfers import Readout, send
from ..._compat.transformers import POSITIONS_METHOD
from ..core.calls import Arguments, Proxy, map_tensors, viewed
from ..core.patch import original
from ..discovery.backbone import takes_a_batch
from .packed_images import forward_for


def run_wrapper(model: nn.Module, arguments: Arguments) -> object:
    """Runs a wrapper's own code. If all of that is transformers', its positions are worked out ahead."""
    if arguments.get("position_ids") is not None:
        return arguments.pass_to(forward_for(model, arguments), model)
    method = getattr(type(model), POSITIONS_METHOD, None)
    if method is None or POSITIONS_METHOD in vars(model):
        return arguments.pass_to(original, model)
    if not (_is_from_transformers(method) and _is_from_transformers(type(model).forward)):
        return arguments.pass_to(original, model)
    ahead = _PositionsAhead(model, method, arguments)
    towers = {name: x for name, x in children_of(model).items() if _is_a_tower(x)}
    changes = {name: Proxy(tower, partial(ahead.after, tower)) for name, tower in towers.items()}
    with viewed(model, {**changes, POSITIONS_METHOD: ahead.positions}) as view:
        return arguments.pass_to(original, view)


def _is_from_transformers(function: object) -> bool:
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")


def _is_a_tower(child: nn.Module | None) -> bool:
    """Returns whether it is a model in its own right, and no language model."""
    return child is not None and hasattr(type(child), "get_input_embeddings") and not takes_a_batch(child)


class _PositionsAhead:
    """It guesses that the method gets the wrapper's arguments of the same names, and checks that later."""

    def __init__(self, model: nn.Module, method: Callable[..., object], arguments: Arguments) -> None:
        self.model, self.method, self.signature = model, method, inspect.signature(method)
        self.given = {name: x for name in self.signature.parameters if (x := arguments.get(name)) is not None}
        self.result: object = None
        self.copies: dict[str, Readout] = {}
        if all(map(_is_exact, self.given.values())):
            self.versions = list(map(version_of, self.given.values()))
            self.copies = {name: Readout(on_host(x)[0]) for name, x in self.given.items()}

    def after(self, tower: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Calls the tower, and works while its kernels run."""
        output, copies, self.copies = tower(*args, **kwargs), self.copies, {}
        if copies:
            twin = object.__new__(type(self.model))
            vars(twin).update(vars(self.model))
            with suppress(Exception):  # The wrapper's own call will say what is wrong.
                result = self.method(twin, **{name: x.tensor() for name, x in copies.items()})
                # Some of these methods also keep something on the model.
                if all(x is vars(self.model).get(name) for name, x in vars(twin).items()):
                    self.result = result
        return output

    def positions(self, *args: object, **kwargs: object) -> object:
        result, self.result = self.result, None
        if result is not None and self.versions == list(map(version_of, self.given.values())):
            bound = self.signature.bind(self.model, *args, **kwargs)
            bound.apply_defaults()
            passed = {name: id(x) for name, x in [*bound.arguments.items()][1:] if not _is_blank(x)}
            if passed == {name: id(x) for name, x in self.given.items()}:
                return map_tensors(partial(send, device=next(iter(self.given.values())).device), result)
        return self.method(self.model, *args, **kwargs)


def _is_exact(x: object) -> bool:
    """Returns whether it is a tensor of whole numbers, in which a change would show."""
    return type(x) is Tensor and not (x.is_floating_point() or x.is_inference() or x.is_meta)


def _is_blank(x: object) -> bool:
    return x is None or (type(x) is dict and not x)
