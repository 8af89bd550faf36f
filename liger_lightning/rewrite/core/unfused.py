"""Generation runs a model's own code. It waits for the host, so our checks would only slow it down."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .patch import Patch, original, passed_over, patch_of


class _Patches(NamedTuple):
    """These are a model's patches. Those of modules that take each token alone are also in `liftable`."""

    every: frozenset[Patch]
    liftable: list[Patch]

    @classmethod
    def of(cls, model: nn.Module) -> "_Patches":
        found = [(module, patch) for module in model.modules() if (patch := patch_of(module))]
        shared = {
            patch for module, patch in found if patch.module() is not module
        }  # Shallow copies have these.
        every = frozenset(patch for _, patch in found) - shared
        return cls(every, [patch for patch in every if getattr(patch.rewrite, "is_tokenwise", False)])


_known: "weakref.WeakKeyDictionary[nn.Module, _Patches]" = weakref.WeakKeyDictionary()


def run_unfused(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Runs the original code of the model and of all its modules."""
    if torch.compiler.is_compiling():
        return original(model, *args, **kwargs)
    tokens = kwargs.get("input_ids")
    # The patches are listed for a prompt, and not again for each new token.
    if model not in _known or not (isinstance(tokens, Tensor) and tokens.shape[1:] == (1,)):
        _known[model] = _Patches.of(model)
    every, liftable = _known[model]
    # Even a patch that is passed over costs a call. Without these, another thread would still be right.
    lifted = [
        (state, x) for x in liftable if (state := getattr(x.module(), "__dict__", {})).get("forward") is x
    ]
    token = passed_over.set(every)
    try:
        for state, _ in lifted:
            state.pop("forward", None)
        return original(model, *args, **kwargs)
    finally:
        for state, patch in lifted:
            state.setdefault("forward", patch)
        passed_over.reset(token)
