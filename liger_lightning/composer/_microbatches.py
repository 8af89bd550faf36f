"""Refuses a balanced loader on which Composer's ranks would fall out of step."""

import math

from composer.core import State

from ..distributed import BalancedBatchSampler


def refuse_unequal_counts(state: State) -> None:
    """Raises an error if ranks that meet in every microbatch would not run equally many of them."""
    sampler = getattr(state.train_dataloader, "batch_sampler", None)
    if not isinstance(sampler, BalancedBatchSampler):
        return
    size = state.device_train_microbatch_size
    if size is None:  # Composer would take the DataLoader's `batch_size`, which is None here.
        raise ValueError(
            "With BalancedBatchSampler, set the Trainer's device_train_microbatch_size to a number."
        )
    # Where it looks for unused weights, Composer's DDP sums after each microbatch.
    if state.fsdp_config is None and not any(each.find_unused_parameters for each in state.algorithms):
        return
    for fewest, most in sampler.batch_sizes():
        if math.ceil(fewest / size) != math.ceil(most / size):
            raise ValueError(
                f"At the end of an epoch, BalancedBatchSampler gives some ranks {fewest} rows and others "
                f"{most}. With device_train_microbatch_size={size} they would run unequal numbers of "
                "microbatches, and hang. Make the number of rows a multiple of the number of ranks, or set "
                "device_train_microbatch_size to the sampler's batch_size."
            )
