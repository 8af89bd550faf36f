"""Contenders that fit on the card together warm up side by side, and are then timed in turns.

While one is timed, every other worker is blocked on its pipe. The order of turns flips with each round, so a
card that warms up or a host that slows down affects all alike.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .processes import USABLE_SHARE, Job, Result, Worker, Workers

# What a process holds beyond its tensors: the CUDA context, and the gaps in torch's cache.
_OVERHEAD_GIB = 1.5
_CONTEXT_GIB = 0.75


@dataclass(frozen=True)
class Entrant:
    """A job, and what the schedule needs to know of it.

    The job yields when it has loaded its libraries, again when it has warmed up, and then its result so far
    after each of `rounds`.
    """

    workload: str
    name: str
    job: Job
    rounds: int
    peak_gib: float = math.inf  # Without a known peak, it has the card to itself.


def _need_gib(group: Sequence[Entrant]) -> float:
    return sum(entrant.peak_gib + _OVERHEAD_GIB for entrant in group)


def groups_of(entrants: Sequence[Entrant], card_gib: float | None) -> list[list[Entrant]]:
    """Puts each entrant in the first group of its workload that has room. A CPU has room for all."""
    groups: list[list[Entrant]] = []
    for entrant in entrants:
        for group in groups:
            fits = not card_gib or _need_gib([*group, entrant]) <= USABLE_SHARE * card_gib
            if fits and group[0].workload == entrant.workload:
                group.append(entrant)
                break
        else:
            groups.append([entrant])
    return groups


def run(workers: Workers, entrants: Sequence[Entrant]) -> Iterator[tuple[Entrant, Result]]:
    """Yields each entrant's result as soon as its group is done. A failure is a result with an `error`."""
    card_gib = workers.machine["gib"]
    queue = deque(groups_of(entrants, card_gib))
    upcoming: list[Worker] = []
    while queue:
        group = queue.popleft()
        current, upcoming = upcoming or [workers.start(entrant.job) for entrant in group], []
        # The next group loads its libraries while this one warms up, if its CUDA contexts fit.
        if queue and _has_room_for_contexts(group, len(queue[0]), card_gib):
            upcoming = [workers.start(entrant.job) for entrant in queue[0]]
        for worker in current:
            worker.resume()
        for worker in current + upcoming:
            worker.result()
        for entrant, result in zip(group, _time_in_turns(current, group[0].rounds), strict=True):
            if len(group) > 1 and "out of memory" in result.get("error", ""):
                print(f"{entrant.workload} {entrant.name} did not fit, and will run again alone.", flush=True)
                queue.append([entrant])
            else:
                yield entrant, result | {"beside": [other.name for other in group if other is not entrant]}


def _has_room_for_contexts(group: Sequence[Entrant], count: int, card_gib: float | None) -> bool:
    return not card_gib or _need_gib(group) + count * _CONTEXT_GIB <= USABLE_SHARE * card_gib


def _time_in_turns(group: list[Worker], rounds: int) -> list[Result]:
    for number in range(rounds):
        for worker in reversed(group) if number % 2 else group:
            worker.resume()
            worker.result()
    results = [worker.result() for worker in group]
    for worker in group:
        worker.stop()
    return results
