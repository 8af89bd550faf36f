"""A leaf is the rewrite of a single module, such as a norm. It holds while the module is as it was probed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import nn

from ..core.auditing import current_audit
from ..core.calls import Arguments
from ..core.declined import Declined
from ..core.options import Options
from ..core.patch import original
from ..core.stats import Stats
from ..probing.fingerprint import down_to_linears, verdict
from ..probing.watch import MOST_CHANGES_IN_A_ROW, Watch

# FSDP1 hides its weights' shapes. These are the real ones, by the id of their module and their name.
HiddenShapes = Mapping[tuple[int, str], tuple[int, ...]]


class LeafForm:
    """A form is what a module was recognised as. It is called with the module, a back end and its arguments.

    It returns `NotImplemented` for a call that it cannot serve, and the module's own code then runs.
    """

    # The first-step line says this when a call was not served.
    why_not_served: ClassVar[str | None] = None
    # It takes each token alone, so it is never given a batch's layout.
    is_tokenwise: ClassVar[bool] = False

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        return NotImplemented


Recogniser = Callable[[nn.Module, HiddenShapes], LeafForm]


def probed_once(probe: Callable[[nn.Module], LeafForm]) -> Recogniser:
    """Returns a recogniser that runs `probe` once for all modules that are alike."""
    return lambda module, _: verdict(probe, module)


class Leaf:
    """It stands as the forward of a module that was recognised."""

    def __init__(
        self, name: str, recognise: Recogniser, form: LeafForm, options: Options, stats: Stats
    ) -> None:
        self.name, self.recognise, self.options, self.stats = name, recognise, options, stats
        self.form: LeafForm | None = form
        self.is_tokenwise = form.is_tokenwise
        self.watch: Watch | None = None
        self.changes = 0

    def watched_below(self, module: nn.Module) -> list[nn.Module]:
        return list(down_to_linears(module))[1:]

    def current(self, module: nn.Module) -> LeafForm | None:
        """Returns what the module is now, or None if that is nothing that we know."""
        if self.watch is not None and self.watch.holds(module):
            self.changes = 0
        elif self.changes <= MOST_CHANGES_IN_A_ROW:
            self.changes += 1
            try:
                if self.changes > MOST_CHANGES_IN_A_ROW:
                    raise Declined("it changes at every call")
                self.form = self.recognise(module, {})
            except Declined as reason:
                self.form = None
                self.stats.slow(
                    f"{type(module).__name__} has changed since the rewrite, and runs its own code: {reason}."
                )
            self.watch = Watch(module, self.watched_below(module))
        return self.form

    def __call__(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        # The compiler fuses the module's own code with its neighbours.
        form = None if torch.compiler.is_compiling() else self.current(module)
        if form is None:
            return original(module, *args, **kwargs)
        if not args and (given := Arguments.of(module, args, kwargs)).x is not None:
            args, kwargs = (given.pop(given.first),), dict(given)  # An audit takes its inputs by position.
        run = partial(form, module, self.options.backend, **kwargs)
        if audit := current_audit.get():
            audit([module], run, partial(original, module, **kwargs), *args)
        result = run(*args)
        self.stats.note(self.name, self, int(result is not NotImplemented))
        if result is not NotImplemented:
            return result
        if form.why_not_served:
            self.stats.slow(form.why_not_served, aloud=False)
        return original(module, *args, **kwargs)


@dataclass(frozen=True)
class LeafKind:
    """It describes a kind of module that is rewritten on its own.

    Attributes:
        name: The switch in `Options`, and the key in the report.
        part: Returns a child and its recogniser, if only that child is to be rewritten.
        owns_children: The module's children are part of its form, and are not rewritten themselves.
    """

    name: str
    is_candidate: Callable[[nn.Module], bool]
    recognise: Recogniser
    rewrite: type[Leaf] = Leaf
    part: Callable[[nn.Module], tuple[nn.Module, Recogniser] | None] = lambda _: None
    owns_children: bool = False
