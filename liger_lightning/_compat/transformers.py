"""This module reads transformers' private names on objects that it made, and never imports it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

# An attention module finds its function through this registry, and falls back on this function.
ATTENTION_REGISTRY, EAGER_ATTENTION = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
# These private settings of a config change what a model computes.
IMPLEMENTATIONS = (_ATTENTION, _EXPERTS)
# A probe may run these entries of transformers' registries.
REGISTRY_KEYS = ("eager", "sdpa", "batched_mm", "ForCausalLM")
POSITIONS_METHOD = "get_rope_index"  # With it, a wrapper makes M-RoPE's positions.
# Each calls the next, from a wrapper's forward on. The last makes a packed row's mask go by positions.
TO_MASKS_BY_POSITION = (
    "create_masks_for_vision_model",
    "create_causal_mask",
    "remap_positions_for_packed_sequence",
)
_KNOWN_ATTENTION = ("eager", "sdpa", "flex_attention", None)


def unknown_attention(config: object) -> str | None:
    name = vars(config).get(_ATTENTION)
    return None if name in _KNOWN_ATTENTION or "flash" in name else name


def is_two_way(module: object) -> bool:
    """Returns whether the module says that its tokens see later ones where it is given no mask."""
    return vars(module).get("is_causal") is False


def is_two_way_under_flash(module: object) -> bool:
    """Returns whether flash attention lets the module's tokens see later ones.

    Flash attention obeys a module's `is_causal`. The eager attention of a stand-in does not.
    """
    name = vars(vars(module).get("config", module)).get(_ATTENTION) or ""
    return "flash" in name and is_two_way(module)


def run_on_a_cpu(config: object) -> None:
    """Changes a copy of a config so that its model needs no kernels."""
    if vars(config).get(_ATTENTION) not in ("sdpa", None):
        vars(config)[_ATTENTION] = "eager"
    if _EXPERTS in vars(config):
        vars(config)[_EXPERTS] = "eager"


def group_experts_as(original: object, config: object) -> None:
    """Makes `config` use batched experts if `original` groups them.

    The grouped implementations read other methods than the eager one. The batched one stands for them.
    """
    if vars(original).get(_EXPERTS) not in ("eager", None):
        vars(config)[_EXPERTS] = "batched_mm"


def registry_tables(registry: Any) -> list[dict[str, Any]]:
    """Returns the tables behind an attention or experts interface, or the one of losses."""
    if type(registry) is dict:
        return [registry] if "ForCausalLM" in registry else []
    tables = getattr(type(registry), "_global_mapping", None)
    return [tables, registry._local_mapping] if type(tables) is dict else []


def checkpoint_function(layer: Any) -> Callable[..., Any]:
    return layer._gradient_checkpointing_func


@contextmanager
def without_reentry(layer: Any) -> Iterator[None]:
    """For one call, makes the layer's reentrant checkpoint, if it has one, the other kind."""
    own = vars(layer).get("_gradient_checkpointing_func")
    if not (isinstance(own, partial) and own.keywords.get("use_reentrant", own.func is checkpoint)):
        yield
        return
    layer._gradient_checkpointing_func = partial(own, use_reentrant=False)
    try:
        yield
    finally:
        layer._gradient_checkpointing_func = own


def uses_hub_kernels(module: object) -> bool:
    return bool(vars(module).get("_use_kernels"))


def builds_square_masks(config: object) -> bool:
    """Returns whether the layers get masks with a row for each query, as eager attention and SDPA do."""
    return vars(config).get(_ATTENTION) in ("eager", "sdpa", None)


def only_requires_grad(hook: object) -> bool:
    """Returns whether it is the hook by which transformers and peft give frozen embeddings a gradient."""
    is_theirs = (getattr(hook, "__module__", None) or "").startswith(("transformers.", "peft."))
    return is_theirs and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
