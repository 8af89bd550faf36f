"""Checks the keys under `optimizer` against each other, and against the rest of a recipe."""

import re

from ..errors import RecipeError
from .schema import Optimizer, ParamGroup, Recipe

_ADAMW_ONLY = ("state_bits", "in_backward")
_UNUSED = {
    "decoupled_lionw": ("eps", *_ADAMW_ONLY),
    "adafactor": ("betas", "eps", *_ADAMW_ONLY),
    "muon": _ADAMW_ONLY,
}


def settle_optimizer(recipe: Recipe) -> None:
    optimizer = recipe.optimizer
    groups = {f"optimizer.param_groups.{n}": group for n, group in enumerate(optimizer.param_groups or ())}
    _check_settings(optimizer, optimizer, "optimizer")
    for key, group in groups.items():
        _check_settings(optimizer, group, key)
        _check_pattern(group.param_str_match, f"{key}.param_str_match")
    for pattern in optimizer.frozen_patterns:
        _check_pattern(pattern, "optimizer.disable_grad")
    if optimizer.in_backward:
        _settle_in_backward(recipe)


def _check_settings(optimizer: Optimizer, given: Optimizer | ParamGroup, key: str) -> None:
    for name in _UNUSED.get(optimizer.name, ()):
        if getattr(given, name, None):
            raise RecipeError(f"`{optimizer.name}` takes no `{key}.{name}`. Remove it: {key}.{name}=null")
    if given.betas is not None and len(given.betas) != 2:
        raise RecipeError(f"`{key}.betas` must hold two numbers, such as [0.9, 0.95].")
    if optimizer.state_bits and not bounds_a_step(given):
        raise RecipeError(
            f"`{key}.betas` put no bound on a step, which `optimizer.state_bits` needs. "
            "Raise the second to at least the square of the first."
        )
    if optimizer.name.startswith("decoupled") and (given.weight_decay or 0) >= 1:
        raise RecipeError(f"`{key}.weight_decay` is the share lost in each step here. Set it below 1.")


def bounds_a_step(given: Optimizer | ParamGroup) -> bool:
    """Returns whether 8-bit state can hold the moments that its `betas` give."""
    return not given.betas or given.betas[1] >= given.betas[0] ** 2


def _check_pattern(pattern: str, key: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise RecipeError(
            f"`{key}`: `{pattern}` is no regular expression ({error}). Give a part of a name, such as `norm`."
        ) from None


def _in_backward_refusal(what: str, mend: str) -> RecipeError:
    return RecipeError(
        f"`optimizer.in_backward` updates each weight as its gradient arrives, so {what}. "
        f"{mend}, or set optimizer.in_backward=false."
    )


def _settle_in_backward(recipe: Recipe) -> None:
    rows, microbatch = recipe.global_train_batch_size, recipe.device_train_microbatch_size
    if recipe.algorithms.gradient_clipping:
        raise _in_backward_refusal(
            "it cannot clip by the norm of all", "Set algorithms.gradient_clipping=false"
        )
    if recipe.precision == "amp_fp16":
        raise _in_backward_refusal("a step that overflows fp16 cannot be skipped", "Set precision=amp_bf16")
    if microbatch != "auto" and microbatch < rows:
        raise _in_backward_refusal(
            "it cannot accumulate microbatches",
            f"Set global_train_batch_size={microbatch} or device_train_microbatch_size={rows}",
        )


def check_optimizer_setting(recipe: Recipe, ranks: int, is_sharded: bool) -> None:
    """Checks what the optimizer asks of this machine and its packages."""
    import torch  # A recipe's typos are reported before torch is loaded.

    if recipe.optimizer.in_backward and ranks > 1:
        raise _in_backward_refusal("it cannot wait for other ranks' gradients", "Train in one process")
    if recipe.optimizer.name == "muon" and is_sharded:
        raise RecipeError(
            "`optimizer.name: muon` needs whole matrices. Use `adamw`, or remove `fsdp_config` for DDP."
        )
    if recipe.optimizer.name == "muon" and not hasattr(torch.optim, "Muon"):
        raise RecipeError(
            f"`optimizer.name: muon` needs torch 2.9 or later, and this is {torch.__version__}. Upgrade "
            "torch and set trainer=lightning, since Composer pins an older one; or use `adamw`."
        )
