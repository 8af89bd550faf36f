"""Chooses weights by their names, for `optimizer.disable_grad` and `param_groups`, and by kind, for Muon."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

from ..._compat.wrappers import plain_name, unwrapped
from ...distributed.layers import layer_lists
from ..config.schema import Optimizer, ParamGroup
from ..errors import RecipeError


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns them by their names in the language model, which an objective may hold. A tied one has one."""
    prefix = "" if hasattr(unwrapped(model), "config") else "model."
    return {
        plain_name(name).removeprefix(prefix): x for name, x in model.named_parameters() if x.requires_grad
    }


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Freezes the weights whose names hold any of the patterns. Returns their names in `model`."""
    chosen = {x for name, x in trained_weights(model).items() if any(re.search(p, name) for p in patterns)}
    for weight in chosen:
        weight.requires_grad_(False)
    return [name for name, weight in model.named_parameters() if weight in chosen]


def grouped(model: nn.Module, groups: Sequence[ParamGroup]) -> list[list[Tensor]]:
    """Returns the trained weights that match no group, and then each group's. The first match counts."""
    members: list[list[Tensor]] = [[] for _ in range(len(groups) + 1)]
    for name, weight in trained_weights(model).items():
        matches = (number for number, x in enumerate(groups, 1) if re.search(x.param_str_match, name))
        members[next(matches, 0)].append(weight)
    return members


def check_patterns(model: nn.Module, settings: Optimizer) -> None:
    """Refuses a pattern that would have no effect. It freezes what `disable_grad` names."""
    names, groups = list(trained_weights(model)), settings.param_groups or []
    advice = (
        f"Names are like {names[0]} and {names[-1]}; a tied head goes by its embedding's. Mend or remove it."
    )
    for pattern in settings.frozen_patterns:
        if not any(re.search(pattern, name) for name in names):
            raise RecipeError(f"`optimizer.disable_grad`: `{pattern}` matches no trained weight. {advice}")
    freeze(model, settings.frozen_patterns)
    if not trained_weights(model):
        raise RecipeError("`optimizer.disable_grad` leaves no weight to train. Narrow its patterns.")
    on_muon = hidden_matrices(model) if settings.name == "muon" else set()
    if (settings.betas or settings.eps) and on_muon.issuperset(trained_weights(model).values()):
        raise RecipeError(
            "Muon trains every weight of this run, and takes no `betas` or `eps`. Remove them: "
            "optimizer.betas=null optimizer.eps=null"
        )
    for group, members in zip(groups, grouped(model, groups)[1:], strict=True):
        pattern = group.param_str_match
        if members:
            if (group.betas or group.eps) and on_muon.issuperset(members):
                raise RecipeError(
                    f"`optimizer.param_groups`: `{pattern}` matches only matrices that Muon trains, which "
                    "takes no `betas` or `eps`. Remove those from the group."
                )
            continue
        if any(re.search(pattern, name) for name in names):
            raise RecipeError(
                f"`optimizer.param_groups`: all that `{pattern}` matches is frozen by `disable_grad`, or "
                "belongs to an earlier group. Move it up, or remove it."
            )
        raise RecipeError(f"`optimizer.param_groups`: `{pattern}` matches no trained weight. {advice}")


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Returns the layers' matrices, and stacks of experts' matrices. Muon is for these alone."""
    return {
        weight
        for layers in layer_lists(model)
        for module in layers.modules()
        if not isinstance(module, nn.Embedding | nn.Conv1d)
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1 and not name.endswith(("bias", "A_log"))
    }
