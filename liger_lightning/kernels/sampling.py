"""These kernels draw a token from each row of logits, as `generation/sampling.py` defines that.

The first reads the logits once, and leaves the peak and the weight of each run of tokens. The second picks a
run, and then one of its tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, dense_last, launch, power_of_two, program_index

_OWN = 8  # A program weighs this many runs.


@triton.jit
def _weigh_runs_kernel(
    logits: tl.tensor,
    runs: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    WORDS: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    across = (RUNS + OWN - 1) // OWN
    row, run = program_index(0) // across, tl.program_id(0) % across * OWN + tl.arange(0, OWN)
    words = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(logits + row * stride + words, words < WORDS, -float("inf")).to(tl.float32)
    peaks = tl.max(x, 1)
    scores = (x - tl.where(peaks == -float("inf"), 0.0, peaks)[:, None]) / temperature
    tl.store(runs + row * (2 * RUNS) + run, peaks, run < RUNS)
    tl.store(runs + row * (2 * RUNS) + RUNS + run, tl.sum(tl.exp(scores), 1), run < RUNS)


@triton.jit
def _pick(weights: tl.tensor, draw: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns a place, with a chance in proportion to its weight. No rounding picks a weight of 0."""
    places, sums = tl.arange(0, COUNT), tl.cumsum(weights.to(tl.float64), 0)
    is_past = (sums > draw * tl.max(sums, 0)) & (weights > 0)
    return tl.min(tl.where(is_past, places, tl.max(tl.where(weights > 0, places, 0), 0)), 0)


@triton.jit
def _draw_token_kernel(
    logits: tl.tensor,
    runs: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tensor,
    WORDS: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, run = program_index(0), tl.arange(0, BLOCK)
    logits += row * stride
    peaks = tl.load(runs + row * (2 * RUNS) + run, run < RUNS, -float("inf"))
    peak = tl.max(peaks, 0)
    weights = tl.load(runs + row * (2 * RUNS) + RUNS + run, run < RUNS, 0.0)
    weights *= tl.exp((peaks - peak) / temperature)
    first = _pick(weights, tl.load(draws + 2 * row), BLOCK) * RUN
    words = first + tl.arange(0, RUN)
    x = tl.load(logits + words, words < WORDS, -float("inf")).to(tl.float32)
    token = first + _pick(tl.exp((x - tl.max(x, 0)) / temperature), tl.load(draws + 2 * row + 1), RUN)
    score = (tl.load(logits + token).to(tl.float32) - peak) / temperature
    tl.store(tokens + row, token)
    tl.store(logprobs + row, score - tl.log(tl.sum(weights, 0)))


def choose(logits: Tensor, draws: Tensor, temperature: float, run: int) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. `draws` has two numbers in float64 for each row."""
    logits, (rows, words) = dense_last(logits), logits.shape
    count = ceil_div(words, run)
    runs = logits.new_empty((rows, 2, count), dtype=torch.float32)
    tokens, logprobs = runs.new_empty(rows, dtype=torch.long), runs.new_empty(rows)
    shared = logits.stride(0), float(temperature), words, run, count
    launch(_weigh_runs_kernel, (rows * ceil_div(count, _OWN),), logits, runs, *shared, _OWN)
    results = draws.contiguous(), tokens, logprobs
    launch(_draw_token_kernel, (rows,), logits, runs, *results, *shared, power_of_two(count))
    return tokens, logprobs
