"""Holds a prompt's replies with their rewards, and works out their advantages and the figures to log."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Scaling = Literal["group", "batch", "none"]
_LEAST_SPREAD = 1e-4  # As in TRL, it is added to what divides an advantage.


@dataclass
class Group:
    """Holds the replies to one prompt as plain data, which goes to other ranks and into checkpoints."""

    row: int
    replies: list[list[int]]  # Each has the token that ended it, unless it was cut off.
    cut_off: list[bool]
    # For each reply: the weighted sum of its rewards, or None if no function gave it one.
    rewards: list[float | None] = field(default_factory=list)
    # By name: what each function gave the replies, and what the functions logged.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[str]] = field(default_factory=dict)  # For each reply, from `log_extra`.
    logprobs: list[list[float]] | None = None  # Under the policy that drew them, if they are used again.

    @property
    def scored(self) -> np.ndarray:
        return np.array([reward for reward in self.rewards if reward is not None], dtype=np.float64)

    @property
    def has_equal_rewards(self) -> bool:
        return len(set(self.rewards) - {None}) < 2


def _spread(rewards: np.ndarray) -> float:
    return float(rewards.std(ddof=1)) if len(rewards) > 1 else 0.0


def advantages(groups: Sequence[Group], scaling: Scaling) -> list[list[float]]:
    """Returns how much better each reply is than its group's mean. One with no reward gets 0."""
    of_all, found = _spread(np.concatenate([group.scored for group in groups])), []
    for group in groups:
        if group.has_equal_rewards:  # Their mean may differ from them by rounding.
            found.append([0.0] * len(group.replies))
            continue
        mean, spread = group.scored.mean(), of_all if scaling == "batch" else _spread(group.scored)
        divisor = 1 if scaling == "none" else spread + _LEAST_SPREAD
        found.append([0.0 if x is None else float((x - mean) / divisor) for x in group.rewards])
    return found


def figures(groups: Sequence[Group]) -> dict[str, list[float]]:
    """Returns the values whose means are logged, by name."""
    values = defaultdict[str, list[float]](list)
    for group in groups:
        values["reward"] += group.scored.tolist()
        values["reward_std"].append(_spread(group.scored))
        values["equal_rewards"].append(group.has_equal_rewards)
        values["length"] += map(len, group.replies)
        values["cut_off"] += group.cut_off
    for name, own in itertools.chain.from_iterable(group.metrics.items() for group in groups):
        values[f"reward/{name}"] += own
    return dict(values)
