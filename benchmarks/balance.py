"""Computes how long ranks wait for the slowest, with rows dealt in turn and by their work. Needs no GPU.

python -m benchmarks.balance [--workload sft] [--ranks 8] [--rows 2 4 8] [--steps 2000]
"""

import argparse
import dataclasses
from collections.abc import Iterable

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from benchmarks.workloads import WORKLOADS
from liger_lightning.distributed import BalancedBatchSampler


def imbalance(lengths: np.ndarray, samplers: Iterable[Iterable[list[int]]]) -> float:
    """Returns the slowest rank's tokens over the mean rank's, each summed over the steps."""
    tokens = np.array([[lengths[rows].sum() for rows in sampler] for sampler in samplers])
    return float(tokens.max(0).sum() / tokens.mean(0).sum())


def measure(workload: str, ranks: int, rows: int, steps: int) -> tuple[float, float]:
    """Returns the imbalance under PyTorch's sampler and under ours, which get the same rows in each step."""
    lengths = np.ravel(dataclasses.replace(WORKLOADS[workload], rows=ranks * rows, steps=steps).lengths())
    in_turn = (
        BatchSampler(DistributedSampler(lengths, ranks, rank, shuffle=False), rows, drop_last=False)
        for rank in range(ranks)
    )
    by_work = (
        BalancedBatchSampler(lengths, rows, rank=rank, world_size=ranks, shuffle=False)
        for rank in range(ranks)
    )
    return imbalance(lengths, in_turn), imbalance(lengths, by_work)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    ragged = [name for name, workload in WORKLOADS.items() if workload.padded]
    parser.add_argument("--workload", choices=ragged, default="sft", help="whose row lengths to deal")
    parser.add_argument("--ranks", type=_count, default=8)
    parser.add_argument("--rows", type=_count, nargs="+", default=[2, 4, 8], help="for each rank in a step")
    parser.add_argument("--steps", type=_count, default=2000)
    asked = parser.parse_args(arguments)
    print(f"The slowest of {asked.ranks} ranks' tokens over the mean, in {asked.steps:,} steps\n")
    print("| Rows for each rank | Dealt in turn | Dealt by work |\n|---|---|---|")
    for rows in asked.rows:
        in_turn, by_work = measure(asked.workload, asked.ranks, rows, asked.steps)
        print(f"| {rows} | {in_turn:.2f} | {by_work:.2f} |")


if __name__ == "__main__":
    main()
