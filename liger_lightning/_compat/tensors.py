"""This module wraps torch's private functions on tensors, autograd and dispatch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

not_compiled: Callable[[Any], Any] = torch._disable_dynamo
assert_on_device = torch._assert_async
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
version_of: Callable[[Tensor], int] = attrgetter("_version")
wrapper_tensor = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
UNSAFE_VIEW, TO_COPY = torch.ops.aten._unsafe_view.default, torch.ops.aten._to_copy.default
# Earlier releases have it too, but their results for an empty group have not been checked.
HAS_GROUPED_MM = torch.__version__ >= "2.11"
BUILT_IN_SDPA = torch._C._nn.scaled_dot_product_attention


def reshaped_apart(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns a reshaped `x` that autograd does not take for a view. Nothing else may hold `x`."""
    return UNSAFE_VIEW(x, shape)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)  # type: ignore[attr-defined]


def versions_of(tensors: Sequence[Tensor]) -> list[int | None]:
    """Returns counters that grow when a tensor is changed in place. Tensors of inference mode have none."""
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [None if x.is_inference() else version_of(x) for x in tensors]


def in_autograd_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_transformed() -> bool:
    """Returns whether a transform of torch.func, or forward-mode AD, is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def apply_with_weights(function: Any, inputs: tuple[object, ...], weights: list[Tensor]) -> Any:
    """Does `function.apply(*inputs, *weights)` outside torch.func, with no look at each weight."""
    return super(torch.autograd.Function, function).apply(*unwrap_dead_wrappers(inputs), *weights)


def is_batched_gradient(grad: Tensor | None) -> bool:
    """Returns whether `grad` comes from `is_grads_batched=True`, which predates torch.func."""
    return grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def register_first_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Registers a hook that sees x's gradient before its other hooks do."""
    handle, hooks = x.register_hook(hook), x._backward_hooks or {}
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def backward_id() -> int:
    """Returns the number of the running backward pass, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def backward_fills_grad() -> bool:
    """Returns whether the running backward pass writes every `.grad`, which `autograd.grad` does not."""
    return torch.autograd._is_checkpoint_valid()


@contextmanager
def outside_of_dispatch() -> Iterator[None]:
    """Lets code that a `__torch_dispatch__` calls run as usual, without gradients or autocast."""
    keys = torch._C.DispatchKey
    usual = torch._C.DispatchKeySet(keys.AutocastCPU).add(
        keys.AutocastCUDA
    )  # Nothing else is off by default.
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), usual),
        torch.inference_mode(torch.is_inference_mode_enabled()),
        torch.no_grad(),
        torch._C._EnableTorchFunction(),
    ):
        yield


@contextmanager
def with_autograd() -> Iterator[None]:
    """Turns autograd on in the body of a custom operator, which runs below it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the work from dispatch modes, such as a FLOP counter, and from a checkpoint's hooks."""
    with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


@contextmanager
def without_onednn() -> Iterator[None]:
    """Turns oneDNN off for a while.

    Under `set_float32_matmul_precision("medium")`, oneDNN multiplies fp32 in bf16 on some processors.
    """
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)
