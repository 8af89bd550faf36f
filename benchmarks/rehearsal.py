"""Compiling is most of a run and needs little of the GPU, so it is done first, in many workers at once."""

import dataclasses
import zlib
from functools import partial
from pathlib import Path

from . import loop
from .contenders import Contender
from .machine import GIB
from .processes import Result, Workers
from .workloads import Workload

Entry = tuple[Workload, Contender]


def cache_folder(workers: Workers, workload: Workload, contender: Contender) -> Path:
    """Contenders share a folder only where they compile the same code."""
    is_apart = contender.family == "compile" or contender.cold or contender.fp8 or contender.options
    variant = contender.base_name if is_apart else contender.family
    if contender.checkout or contender.options:
        variant += f"-{zlib.crc32(contender.name.encode()):x}"
    # Our kernels do not depend on the batch's shape, so the long workloads reuse dense's.
    owner = repr(dataclasses.replace(workload, name="", rows=0, length=0, steps=0, warm_up=0, tight=False))
    # Liger-Kernel's experts take minutes to tune, and padding changes none of these two's kernels.
    if contender.family in ("liger", "unsloth"):
        owner = repr(workload.model)
    owner = workload.name if contender.family == "compile" or contender.cold else owner
    return (
        workers.scratch if contender.cold else workers.caches
    ) / f"{variant}-{zlib.crc32(owner.encode()):x}"


def _rehearsal_gib(workload: Workload, contender: Contender) -> float:
    """A generous guess: two layers and the embeddings with their gradients, activations, and logits."""
    config = workload.config().get_text_config()
    width, vocabulary = config.hidden_size, config.vocab_size
    tokens = max(map(sum, workload.lengths())) if contender.by_hand else workload.rows * workload.length
    logits = tokens * vocabulary * (4 if contender.family == "compile" else 0.5)
    weights = 8 * vocabulary * width + 200 * width**2
    experts = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
    weights += 30 * experts * width * getattr(config, "moe_intermediate_size", width) if experts else 0
    return 1 + (weights + logits + 100 * tokens * width) / GIB


def rehearse(workers: Workers, entries: list[Entry]) -> dict[Path, Result]:
    """Fills the entries' caches, and returns the time that it took for each folder."""
    by_cache: dict[Path, Entry] = {}

    def urgency(entry: Entry) -> tuple[float, ...]:
        workload, contender = entry
        is_slowest = contender.family == "liger" and "moe" in workload.name
        return (
            not is_slowest,
            contender.family != "compile",
            contender.name != "ours",
            -_rehearsal_gib(*entry),
        )

    for workload, contender in sorted(entries, key=urgency):
        if contender.family not in ("transformers", "unsloth") and not contender.cold:
            by_cache.setdefault(cache_folder(workers, workload, contender), (workload, contender))
    jobs = [partial(loop.rehearse, *entry, cache) for cache, entry in by_cache.items()]
    results = workers.together(jobs, [_rehearsal_gib(*entry) for entry in by_cache.values()])
    for (workload, contender), result in zip(by_cache.values(), results, strict=True):
        if "error" in result:
            print(f"{workload.name} {contender.name} will compile in its own turn: {result['error']}")
    return {cache: result for cache, result in zip(by_cache, results, strict=True) if "error" not in result}
