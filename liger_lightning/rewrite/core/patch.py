"""This module swaps the forward of one module instance, and sees through others' wrappers round it."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._compat.modules import calling_module, forward_slot, parameters_of
from ..._compat.tensors import not_compiled
from .declined import Declined
from .options import Options

# A rewrite is called with the module, then the forward's arguments.
Rewrite = Callable[..., Any]
# These patches run their module's own code for now, in this thread alone.
passed_over: "ContextVar[frozenset[Patch]]" = ContextVar("passed_over", default=frozenset())


def original(module: nn.Module, /, *args: object, **kwargs: object) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Patch:
    """It stands as an instance's `forward`. It holds the module weakly, so that `del model` frees it.

    A caller may pass `liger_run`, a rewrite for that one call. That is how a batch's layout reaches a layer:
    as an argument, which checkpointing hands over again when it replays the call.
    """

    def __init__(self, module: nn.Module, rewrite: Rewrite, options: Options | None) -> None:
        self.module, self.rewrite, self.options = weakref.ref(module), rewrite, options

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self.module()
        if not is_dynamo_compiling():
            if self in passed_over.get() and module is not None:
                return type(module).forward(module, *args, **kwargs)
            caller = calling_module()
            shares = caller is not module and caller is not None and caller.__dict__.get("forward") is self
            # A module of another class has only borrowed the forward, as a bound method would be.
            if shares and (module is None or isinstance(caller, type(module))):
                return _run_copy(caller, args, kwargs)
        if "liger_run" in kwargs:
            return _run_given(module, args, kwargs)
        if module is None:
            raise ReferenceError(
                "This forward has outlived its rewritten model. Keep a reference to the model."
            )
        return self.rewrite(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainers and `generate` choose what to pass by reading this.
        module: Any = self.module()
        return inspect.signature(MethodType(type(module).forward, module))


@not_compiled
def _run_given(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
    return kwargs.pop("liger_run")(module, *args, **kwargs)


def _run_copy(copy: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Runs a shallow copy unfused. It shares the patch, but may have weights of its own."""
    warnings.warn(
        "liger_lightning: shallow copies of a model, such as DataParallel's replicas, run unfused. "
        "Use DistributedDataParallel.",
        stacklevel=1,
    )
    return original(copy, *args, **kwargs)


def patch_of(module: nn.Module) -> Patch | None:
    """Returns our patch, even where a decorator or a closure has since been put round it."""
    forward = module.__dict__.get(forward_slot(module))
    while forward is not None and not isinstance(forward, Patch):
        for cell in getattr(forward, "__closure__", None) or ():
            with suppress(ValueError):  # The cell is empty.
                if isinstance(cell.cell_contents, Patch) and cell.cell_contents.module() is module:
                    return cell.cell_contents
        forward = getattr(forward, "__wrapped__", None)
    return forward


def rewrite_of(module: nn.Module) -> Rewrite | None:
    patch = patch_of(module)
    return None if patch is None else patch.rewrite


def foreign_patch(module: nn.Module) -> str | None:
    """Returns why this module's forward is not ours to replace, if it is not."""
    own = None if patch_of(module) else module.__dict__.get(forward_slot(module))
    forward = getattr(own, "__func__", own) or type(module).forward
    if (getattr(forward, "__module__", None) or "").startswith("liger_kernel"):
        return "Liger-Kernel has already patched it"
    return None if forward is type(module).forward else "something else has replaced its forward"


def require_unpatched(module: nn.Module) -> None:
    if reason := foreign_patch(module):
        raise Declined(reason)


def install(module: nn.Module, rewrite: Rewrite, options: Options | None) -> None:
    if patch := patch_of(module):
        patch.rewrite, patch.options = rewrite, options
    else:
        module.__dict__[forward_slot(module)] = Patch(module, rewrite, options)


def remove(module: nn.Module) -> None:
    patch, slot = patch_of(module), forward_slot(module)
    if patch is None:
        return
    if patch.module() is module:
        patch.rewrite, patch.options = original, None  # A decorator may still hold the patch.
    if module.__dict__[slot] is patch and slot == "forward":
        del module.__dict__[slot]
    elif module.__dict__[slot] is patch:
        module.__dict__[slot] = MethodType(type(module).forward, module)


@contextmanager
def suspended(*models: nn.Module) -> Iterator[None]:
    """Makes the models run their original code for a while."""
    modules = [module for model in models for module in model.modules()]
    patches = [(patch, patch.rewrite) for module in modules if (patch := patch_of(module))]
    try:
        for patch, _ in patches:
            patch.rewrite = original
        yield
    finally:
        for patch, rewrite in patches:
            patch.rewrite = rewrite


def parameter(module: nn.Module, name: str) -> Any:
    """Returns `getattr(module, name, None)`, without the microseconds of `nn.Module.__getattr__`."""
    own = parameters_of(module)
    return own[name] if name in own and name not in module.__dict__ else getattr(module, name, None)


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Returns whether a kernel can read it, unlike a tensor-parallel shard or a quantised weight."""
    return type(tensor) is nn.Parameter or type(tensor) is Tensor
