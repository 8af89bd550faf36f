"""Says how much of a recipe's data repeats, and whether the model can compute that part once."""

from typing import Any

from torch import nn

from ..rewrite.core.options import Options
from .batching import Batching
from .config.schema import Recipe
from .data.feed import Feed
from .objectives.base import Objective
from .objectives.grpo.batching import GroupBatching
from .objectives.reference import WithReference
from .objectives.regularisers import dropout_rates


def what_keeps_rows_apart(
    recipe: Recipe, liger: dict[str, Any] | None, model: nn.Module, objective: Objective, feed: Feed
) -> str | None:
    """Returns what the recipe shows ahead. The model itself decides for each batch."""
    options = Options(**liger) if liger is not None else Options(unpad=False)
    causes = {
        "`algorithms.liger`": not (options.share_prefixes and options.unpad) or options.keep_logits,
        "`seq_parallel_world_size`": recipe.seq_parallel_world_size > 1,
        "`algorithms.neftune`": recipe.algorithms.neftune,
        "`model.trust_remote_code`": recipe.model.trust_remote_code,
        "images": feed.images,
        "dropout": not isinstance(objective, WithReference) and dropout_rates(model),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def describe_prefixes(batching: Batching, steps: int) -> str:
    found = list(batching.microbatch_prefixes(range(1, steps + 1)))
    share = sum(x.repeats for x in found) / sum(sum(x.lengths) for x in found)
    case = "if no reply ends early, " if isinstance(batching, GroupBatching) else ""
    line = f"Prefixes: {case}{share:.1%} of the tokens repeat another sequence's opening in their microbatch"
    if not any(x.are_worth_sharing for x in found):
        return f"{line}, too few to share"
    cause = batching.kept_apart_by
    return (
        f"{line}, but {cause} may keep them from being shared" if cause else f"{line}, and are computed once"
    )
