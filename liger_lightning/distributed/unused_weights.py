"""Finds the weights that a step may leave out, which DDP must not wait for."""

from typing import Any

from torch import nn

from .._compat.transformers import checkpoint_function


def towers(root: nn.Module) -> dict[nn.Module, set[nn.Parameter]]:
    """Returns each multimodal model in `root`, with its weights outside the language model and the head."""
    wrapper: Any = root
    if not hasattr(type(root), "get_input_embeddings"):
        return {model: weights for child in root.children() for model, weights in towers(child).items()}
    config = getattr(wrapper, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    if type(text) is type(config) or getattr(config, "is_encoder_decoder", False):
        return {}
    parts = [module for module in root.modules() if type(vars(module).get("config")) is type(text)]
    if not parts:
        return {}
    parts += filter(None, [wrapper.get_input_embeddings(), wrapper.get_output_embeddings()])
    return {root: set(root.parameters()) - {weight for part in parts for weight in part.parameters()}}


def tower_weights(root: nn.Module) -> set[nn.Parameter]:
    """Returns the weights that text never reaches."""
    return set().union(*towers(root).values())


def may_leave_out(root: nn.Module) -> set[nn.Parameter]:
    """Returns the weights that a step may not reach: a tower's, and those of experts that are modules."""
    optional = tower_weights(root)
    for name, module in root.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and name.endswith("experts"):
            optional.update(module.parameters())
    return optional


def should_find_unused(root: nn.Module) -> bool:
    """Returns whether DDP must look for weights that a step leaves out."""
    if has_reentrant_checkpoints(root):
        return False  # DDP cannot look through that kind of checkpoint, and fails if it is told to.
    return any(weight.requires_grad for weight in may_leave_out(root))


def has_reentrant_checkpoints(root: nn.Module) -> bool:
    return any(getattr(x, "gradient_checkpointing", False) and _reenters(x) for x in root.modules())


def _reenters(module: nn.Module) -> bool:
    try:
        return bool(checkpoint_function(module).keywords.get("use_reentrant", True))  # type: ignore[attr-defined]
    except AttributeError:  # Remote code calls `checkpoint` itself, with torch's default.
        return True
