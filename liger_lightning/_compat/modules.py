"""This module reads `nn.Module`'s insides, and the marks of FSDP, DeepSpeed, accelerate and transformers."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, itemgetter
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

HookTable = dict[int, Callable[..., object]]
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
FLAT_PARAMETER = "_flat_param"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
children_of: Callable[[Any], dict[str, Any]] = attrgetter(CHILDREN)
parameters_of: Callable[[Any], dict[str, Any]] = attrgetter(PARAMETERS)
buffers_of: Callable[[Any], dict[str, Any]] = attrgetter(BUFFERS)
hooks_of: Callable[[nn.Module], tuple[HookTable, ...]] = attrgetter(*HOOKS)
hooks_in: Callable[[dict[str, Any]], tuple[HookTable, ...]] = itemgetter(*HOOKS)  # It takes `vars(module)`.
GLOBAL_HOOKS = itemgetter(*(f"_global{name}" for name in HOOKS))(vars(_module))

# These are never called, so only what they hold counts. They are half of the modules of a model with LoRA.
COLLECTIONS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
# A call of these depends on nothing but their weights and hooks.
WITHOUT_SETTINGS = (nn.Linear, nn.Identity)
# A call goes through these before it reaches the class's forward.
CALL_OVERRIDES = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")
BOOKKEEPING = frozenset({*vars(nn.Module()), *CALL_OVERRIDES, "gradient_checkpointing"})
_MARKS: tuple[str, ...] = (
    "_hf_",
    "_is_hf_",
    "_fsdp",
    "_is_fsdp",
    "ds_",
    "_z3",
    "_output_capturing",
    "_use_kernels",
    "_liger",
)
_MARKS += ("_gradient_checkpointing", FLAT_PARAMETER, "_require_grads", "_external_params")
_MARKS += ("applied_pre_backward_ref_cnt", "pre_bwd_fn", "post_bwd_fn")
_CALLS = ("_call_impl", "inner")


def is_bookkeeping(name: str) -> bool:
    """Returns whether an attribute is a framework's own, and says nothing of what the module computes."""
    return name in BOOKKEEPING or name.startswith(_MARKS)


def blank_state() -> dict[str, Any]:
    """Returns the attributes of a new module: no weights, children or hooks."""
    return vars(nn.Module()) | {"gradient_checkpointing": False}


def forward_slot(module: nn.Module) -> str:
    """Returns the name of the attribute that holds the module's forward.

    accelerate's device hooks take over `forward` and call the earlier one by another name.
    """
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def calling_module() -> Any:
    """Returns the module whose `__call__` has called the caller of this, or None if something else has."""
    frame = sys._getframe(2)
    if frame.f_globals is vars(_module) and frame.f_code.co_name in _CALLS:
        return frame.f_locals["self"]
    return None


@contextmanager
def without_global_hooks() -> Iterator[None]:
    before = [OrderedDict(hooks) for hooks in GLOBAL_HOOKS]
    try:
        for hooks in GLOBAL_HOOKS:
            hooks.clear()
        yield
    finally:
        for hooks, earlier in zip(GLOBAL_HOOKS, before, strict=True):
            hooks.update(earlier)


def flattened_shapes(model: nn.Module) -> dict[tuple[int, str], tuple[int, ...]]:
    """Returns the shapes of the weights that FSDP1 has flattened, by their module's id and their name."""
    handles: Any = (vars(module).get("_handle") for module in model.modules())
    flats = [handle.flat_param for handle in handles if hasattr(handle, "flat_param")]
    return {
        (id(info.module), info.param_name): tuple(shape)
        for flat in flats
        for info, shape in zip(flat._param_infos, flat._shapes, strict=True)
    }


def whole_shape(weight: Any) -> tuple[int, ...] | None:
    """Returns the weight's shape before sharding, or None for FSDP1's slice of it, which has lost that."""
    if is_flattened(weight) and weight.ndim == 1:
        return None
    return tuple(getattr(weight, "ds_shape", weight.shape))


def is_flattened(weight: object) -> bool:
    """Returns whether FSDP1 holds it in a flat parameter."""
    return getattr(weight, "_fsdp_flattened", False)


def is_fsdp_unit(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_sharded(module: nn.Module) -> bool:
    """Returns whether FSDP or ZeRO-3 gathers this module's weights from other ranks for each call."""
    is_managed = vars(module).get("_is_fsdp_managed_module", False)  # A module's `getattr` is slow to miss.
    return is_managed or any(hasattr(x, "ds_id") for x in parameters_of(module).values())


def mark_streamed(layer: nn.Module) -> None:
    vars(layer)["_liger_streamed"] = True


def is_streamed(layer: nn.Module) -> bool:
    """Returns whether its frozen weights wait on the host, from where a hook fetches them for each call."""
    return "_liger_streamed" in vars(layer)


def is_gathered_by_zero(module: nn.Module) -> bool:
    """Returns whether ZeRO-3 has hooked this very module. It hooks nothing inside a leaf module."""
    return "ds_id" in vars(module)
