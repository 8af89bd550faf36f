"""This module finds the language model inside its wrappers, and holds it at rest while it samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._compat.modules import is_sharded, parameters_of
from .._compat.wrappers import local_part, uncompiled, unwrapped
from ..rewrite.runtime.model import is_language_model

_T = TypeVar("_T")
# With the second, bitsandbytes would repack a 4-bit weight for good, in a form that cannot be trained.
_MODES = ("training", "support_avx512bf16_for_cpu")


def without_wrappers(model: nn.Module) -> nn.Module:
    """Returns the module inside DDP's and torch.compile's wrappers. Sampling needs neither."""
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else uncompiled(model)
    return model if inner is model else without_wrappers(inner)


def generating_module(model: nn.Module) -> nn.Module:
    """Returns the outermost module that is a language model: transformers' own, or peft's round it."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        # A trainer's module may have a `generate` too, but no embeddings.
        generates = hasattr(type(module), "generate") and hasattr(module, "get_input_embeddings")
        if generates or is_language_model(module):
            if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
                break
            return module
    raise TypeError(
        f"generate needs a causal language model, and {type(model).__name__} is none. Give one from "
        "AutoModelForCausalLM, with or without peft's adapters."
    )


def weights_of(modules: list[nn.Module]) -> Iterator[Tensor]:
    return (x for module in modules for x in parameters_of(module).values() if x is not None)


def needs_other_ranks(modules: list[nn.Module]) -> bool:
    """Returns whether a forward makes collectives, as under FSDP, ZeRO-3 or tensor parallelism."""
    return any(map(is_sharded, modules)) or any(local_part(x) is not x for x in weights_of(modules))


@contextmanager
def at_rest(modules: list[nn.Module]) -> Iterator[None]:
    """Turns gradients, dropout and torch.compile off, and afterwards gives each module its own mode back."""
    modes = [(state, name, state[name]) for state in map(vars, modules) for name in _MODES if name in state]
    # Autocast's copies of the weights may be from before an update, and those made here take no gradient.
    torch.clear_autocast_cache()
    try:
        for state, name, _ in modes:
            state[name] = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.clear_autocast_cache()
        for state, name, mode in modes:
            state[name] = mode


def inside_a_call(root: nn.Module, action: Callable[[], _T]) -> _T:
    """Returns `action()`, which runs in place of the root's forward, so that FSDP gathers the root for it."""
    state, results = vars(unwrapped(root)), []
    own = {"forward": state["forward"]} if "forward" in state else {}

    def restore() -> None:
        state.pop("forward", None)
        state.update(own)

    def forward(action: Callable[[], _T]) -> None:
        restore()
        results.append(action())

    state["forward"] = forward
    try:
        root(action=action)  # On a GPU, FSDP2 fails on a call with no argument.
    finally:
        restore()
    return results[0]
