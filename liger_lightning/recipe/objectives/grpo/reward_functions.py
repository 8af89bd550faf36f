"""Imports a recipe's reward functions, calls them as TRL does, and checks what they return."""

import asyncio
import copy
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .... import rewards as shipped
from ...data.notes import printable
from ...data.preprocessing import import_function
from ...data.prompt_rows import PromptFeed
from ...errors import RecipeError, first_line
from .groups import Group

SHIPPED_REWARDS = {f"{shipped.__name__}:{name}": getattr(shipped, name) for name in shipped.__all__}
_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_NO_LISTS = (str, bytes, Mapping, Set)  # A set's order says nothing of which reply a reward is for.


class SamplingError(RecipeError):
    """Replies could not be sampled or scored. Every rank raises it, so the run saves before it stops."""


class RewardError(SamplingError):
    """A reward function has failed, and the weights are sound."""


class TrainerState(NamedTuple):
    """Tells a reward function how far the run is, under the names of transformers' class."""

    global_step: int
    max_steps: int
    epoch: float


class _Fault(Exception):
    """It says what a call did wrong, and for which reply if that shows."""

    def __init__(self, problem: str, reply: int | None = None) -> None:
        self.problem, self.reply = problem, reply


class _Result(NamedTuple):
    rewards: list[float | None]
    metrics: list[tuple[str, float]]
    extras: dict[str, list[str]]


class RewardFunctions:
    """Holds the functions that `names` give as `module:function`. Making it runs their modules' code."""

    def __init__(
        self, names: Sequence[str], weights: Sequence[float], folder: Path, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._functions: dict[str, Callable[..., object]] = {
            name: SHIPPED_REWARDS.get(name) or import_function(name, "objective.rewards", folder)
            for name in names
        }
        self._weights, self._tokenizer = weights, tokenizer
        short = [name.partition(":")[2] for name in names]
        self._labels = short if len(set(short)) == len(short) else [x.replace(":", ".") for x in names]

    def check(self, feed: PromptFeed) -> None:
        """Refuses a function that cannot take these rows' columns, or needs one that they lack."""
        for column in set(feed.columns).intersection(_ARGUMENTS):
            raise RecipeError(
                f"reward functions get another value as `{column}`. Rename the column of that name."
            )
        columns = printable(", ".join(feed.columns)[:200]) or "none"
        for name, function in self._functions.items():
            try:
                inspect.signature(function).bind(**dict.fromkeys([*_ARGUMENTS, *feed.columns]))
                if name in SHIPPED_REWARDS:  # These know which columns they need.
                    function(completions=[], **{column: [] for column in feed.columns})
            except (TypeError, ValueError) as error:
                raise RecipeError(
                    f"`objective.rewards: {name}` cannot be called: {printable(first_line(error))}. It gets "
                    f"`prompts`, `completions` and the rows' other columns ({columns}) by name, and needs "
                    "`**kwargs` for what it does not use."
                ) from None

    def score(self, feed: PromptFeed, groups: Sequence[Group], state: TrainerState) -> None:
        """Fills in the groups' rewards. Each function gets all the replies in one call."""
        if not groups:
            return
        arguments, size = self._arguments(feed, groups), len(groups[0].replies)
        totals: list[float | None] = [None] * (size * len(groups))
        for name, label, weight in zip(self._functions, self._labels, self._weights, strict=True):
            try:
                result = self._call(name, arguments, state)
            except _Fault as fault:
                places = [feed.prompt_row(group.row).where for group in groups]
                raise RewardError(printable(self._explain(name, fault, arguments, state, places))) from None
            totals = [
                total if x is None else (total or 0.0) + weight * x
                for total, x in zip(totals, result.rewards, strict=True)
            ]
            for number, group in enumerate(groups):
                own = slice(number * size, (number + 1) * size)
                group.rewards = totals[own]
                group.metrics[label] = [x for x in result.rewards[own] if x is not None]
                group.extras |= {column: values[own] for column, values in result.extras.items()}
            for metric, value in result.metrics:
                groups[0].metrics.setdefault(f"{label}/{metric}", []).append(value)

    def spell(self, reply: list[int]) -> str:
        return self._tokenizer.decode(reply, skip_special_tokens=True)

    def _arguments(self, feed: PromptFeed, groups: Sequence[Group]) -> dict[str, list[object]]:
        """Returns lists that have an entry for each reply."""
        arguments: dict[str, list[object]] = {name: [] for name in (*_ARGUMENTS[:3], *feed.columns)}
        for group in groups:
            _, prompt, columns = feed.prompt_row(group.row)
            for reply in group.replies:
                text = self.spell(reply)
                completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                own = {**columns, "prompts": prompt, "completions": completion, "completion_ids": reply}
                for name, values in arguments.items():
                    values.append(own.get(name))
        return arguments

    def _call(self, name: str, arguments: Mapping[str, list[object]], state: TrainerState) -> _Result:
        result, count = _Result([], [], {}), len(arguments["prompts"])
        try:
            returned = self._functions[name](
                # A function may change what it is given.
                **{key: list(map(copy.deepcopy, values)) for key, values in arguments.items()},
                trainer_state=state,
                log_metric=lambda name, value: result.metrics.append((str(name), float(value))),
                log_extra=lambda column, values: result.extras.update({str(column): list(map(str, values))}),
            )
            if inspect.isawaitable(returned):
                returned = self._loop.run_until_complete(returned)
            if isinstance(returned := _plain(returned), Iterable) and not isinstance(returned, _NO_LISTS):
                returned = list(map(_plain, returned))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise _Fault(f"raised {type(error).__name__} ({first_line(error)[:300]}; {place})") from None
        if not isinstance(returned, list):
            raise _Fault(f"returned {returned!r:.60}, not a list with a reward for each reply,")
        if len(returned) != count:
            raise _Fault(f"returned a list of {len(returned)} for {count} replies")
        for number, reward in enumerate(returned):
            if not (
                reward is None or (isinstance(reward, int | float) and abs(reward) <= sys.float_info.max)
            ):
                raise _Fault(f"returned {reward!r:.60}, which is no finite number or None,", number)
            result.rewards.append(None if reward is None else float(reward))
        return result

    def _explain(
        self,
        name: str,
        fault: _Fault,
        arguments: Mapping[str, list[object]],
        state: TrainerState,
        places: list[str],
    ) -> str:
        """Returns the message. Where a call does not show its row, each group is tried alone."""
        size, start = (
            len(arguments["prompts"]) // len(places),
            f"the reward function `{name}` {fault.problem}",
        )
        if fault.reply is not None:
            return f"{start} on {places[fault.reply // size]}."
        for number, place in enumerate(places):
            try:
                self._call(name, {key: x[number * size :][:size] for key, x in arguments.items()}, state)
            except _Fault as own:
                # A call with fewer replies may fail in another way, and then says nothing of this fault.
                if own.problem.split()[:2] == fault.problem.split()[:2]:
                    return f"the reward function `{name}` {own.problem} on {place}."
        return f"{start} on one of these rows: {'; '.join(places[:8])}{'; ...' if places[8:] else ''}."

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Returns the one loop of all calls, since a function's client may be bound to it."""
        weakref.finalize(self, (loop := asyncio.new_event_loop()).close)
        return loop


def _plain(value: object) -> object:
    if isinstance(value, Fraction | Decimal):
        return float(value)
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
