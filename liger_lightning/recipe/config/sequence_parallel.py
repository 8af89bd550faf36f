"""Refuses the settings that cannot go with `seq_parallel_world_size`."""

from ..errors import RecipeError
from ..ranks import Ranks
from .schema import Recipe


def check_sequence_parallel(recipe: Recipe, ranks: Ranks) -> None:
    if ranks.per_row == 1:
        return
    key = f"`seq_parallel_world_size: {ranks.per_row}`"
    if ranks.count % ranks.per_row:
        raise RecipeError(
            f"{key} does not divide the number of ranks, which is {ranks.count}. Start a multiple of "
            f"{ranks.per_row}, or change the key. For `check`, WORLD_SIZE={ranks.per_row} stands for them."
        )
    if recipe.objective:
        raise RecipeError(f"{key} goes with next-token training only. Remove it, or the `objective`.")
    if recipe.algorithms.liger is False:
        raise RecipeError(f"{key} runs in the rewritten layers. Turn them on: algorithms.liger={{}}")
    if recipe.fsdp_config and recipe.fsdp_config.version == 1:
        raise RecipeError(f"{key} does not go with FSDP1. Set `fsdp_config.version: 2`.")
