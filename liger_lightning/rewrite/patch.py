"""Swap the forward of one module instance, and see through the wrappers that others put round it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

from torch import Tensor, nn

# A rewrite is called with the module, then the forward's arguments. It must pickle.
Rewrite = Callable[..., Any]

_ONLY_RECORD = ("transformers.utils", "liger_lightning.rewrite", "liger_lightning.hf")
# Hooks from these packages gather weights or record outputs, and never look at a tensor's shape or values.
_HARMLESS_HOOKS = (
    *_ONLY_RECORD,
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.runtime.zero",
    "deepspeed.utils.nvtx",
    "composer.distributed",
    "composer.trainer",
)


def original(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Patch:
    """Stands as an instance's `forward`. Unlike a bound method, it survives pickle and deepcopy."""

    def __init__(self, module: nn.Module, rewrite: Rewrite) -> None:
        self.module = module
        self.rewrite = rewrite

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.rewrite(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainers and `generate` choose what to pass by reading this.
        return inspect.signature(MethodType(type(self.module).forward, self.module))


def _slot(module: nn.Module) -> str:
    # accelerate's device hooks take over `forward` and call `_old_forward`.
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def patch_of(module: nn.Module) -> Patch | None:
    """Our patch, even where a decorator or a closure has since been put round it."""
    forward = module.__dict__.get(_slot(module))
    while forward is not None and not isinstance(forward, Patch):
        for cell in getattr(forward, "__closure__", None) or ():
            with suppress(ValueError):  # The cell is empty.
                if isinstance(cell.cell_contents, Patch) and cell.cell_contents.module is module:
                    return cell.cell_contents
        forward = getattr(forward, "__wrapped__", None)
    return forward


def rewrite_of(module: nn.Module) -> Rewrite | None:
    """The rewrite that a call of `module` runs, if nothing else stands between."""
    forward = module.__dict__.get("forward")
    return forward.rewrite if isinstance(forward, Patch) else None


def foreign_patch(module: nn.Module) -> str | None:
    """Why this module's forward is not ours to replace, if it is not."""
    own = None if patch_of(module) else module.__dict__.get(_slot(module))
    forward = getattr(own, "__func__", own) or type(module).forward
    if (getattr(forward, "__module__", None) or "").startswith("liger_kernel"):
        return "Liger-Kernel has already patched it"
    return None if forward is type(module).forward else "something else has replaced its forward"


def install(module: nn.Module, rewrite: Rewrite) -> None:
    if patch := patch_of(module):
        patch.rewrite = rewrite
    else:
        module.__dict__[_slot(module)] = Patch(module, rewrite)


def remove(module: nn.Module) -> None:
    patch, slot = patch_of(module), _slot(module)
    if patch is None:
        return
    patch.rewrite = original  # A decorator may still hold the patch.
    if module.__dict__[slot] is patch and slot == "forward":
        del module.__dict__[slot]
    elif module.__dict__[slot] is patch:
        module.__dict__[slot] = MethodType(type(module).forward, module)


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Run the model's original code for a while."""
    patches = [(patch, patch.rewrite) for module in model.modules() if (patch := patch_of(module))]
    try:
        for patch, _ in patches:
            patch.rewrite = original
        yield
    finally:
        for patch, rewrite in patches:
            patch.rewrite = rewrite


def is_hooked(module: nn.Module, harmless: tuple[str, ...] = _HARMLESS_HOOKS) -> bool:
    """Whether a hook may look at what goes into or out of `module`."""
    if not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return False
    groups = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    functions = (getattr(hook, "func", hook) for hooks in groups for hook in hooks.values())
    return any(
        not (getattr(function, "__module__", None) or "").startswith(harmless) for function in functions
    )


def can_bypass(module: nn.Module) -> bool:
    """Whether doing the module's work without calling it leaves nothing out."""
    forward = module.__dict__.get("forward")
    return (forward is None or type(forward) is Patch) and not is_hooked(module, _ONLY_RECORD)


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr(module, name, None)`, without the microseconds of `nn.Module.__getattr__`."""
    own = module._parameters
    return own[name] if name in own and name not in module.__dict__ else getattr(module, name, None)


def is_plain(tensor: Any) -> bool:
    """False for tensor-parallel shards, quantised weights and other tensors that a kernel cannot read."""
    return type(tensor) is nn.Parameter or type(tensor) is Tensor
