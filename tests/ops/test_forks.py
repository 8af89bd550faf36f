"""Convolutions and recurrences on a prefix tree, against each path from a root with its own tokens."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch

from liger_lightning import kernels
from liger_lightning.kernels.attention_tree import TreeTables
from liger_lightning.ops._convolution import convolve
from liger_lightning.ops._delta_rule import DeltaHeads, delta_rule
from liger_lightning.ops._forks import Forks
from liger_lightning.ops._mamba_scan import MambaHeads, ScanSettings, scan
from tests.accuracy import DEVICE, assert_accurate, distance
from tests.ops import test_convolution, test_delta_rule, test_mamba_scan
from tests.ops.compare import outputs_and_grads
from tests.ops.test_delta_rule import boundaries, randn

KINDS = ["convolution", "delta rule", "mamba"]
SMALL = {"convolution": 5, "delta rule": DeltaHeads(1, 8, 2, 8), "mamba": MambaHeads(2, 8, 1, 8)}
MODELS = {"convolution": 512, "delta rule": DeltaHeads(16, 128, 16, 128), "mamba": MambaHeads(64, 64, 1, 128)}


def random_tree(seed, count, lengths):
    """Returns the parents and lengths of a forest's nodes, depth first."""
    draw, parents, path = random.Random(seed), [], []
    for node in range(count):
        path = path[: max(len(path) - draw.choice([0, 0, 0, 1, 1, 2]), 0)]
        parents.append(path[-1] if path else -1)
        path.append(node)
    return tuple(parents), tuple(draw.choices(lengths, k=count))


def forks_of(parents, lengths):
    return Forks(TreeTables.of(parents, lengths).nodes.to(DEVICE), parents, lengths)


def inputs(kind, sizes, tokens, dtype):
    """Returns the tensors with a row for each token, and the weights. Decays are slow, so that forks show."""
    if kind == "convolution":
        return [randn(tokens, sizes, dtype=dtype)], [randn(sizes, 1, 4), randn(sizes)]
    if kind == "delta rule":
        *rows, a_log, dt_bias = test_delta_rule.inputs(sizes, tokens, dtype)
        return rows, [a_log - 2, dt_bias]
    xbc, dt, a_log, *weights = test_mamba_scan.inputs(ScanSettings(sizes), tokens, dtype)
    return [xbc, dt], [a_log - 2, *weights]


def ours(kind, sizes, cu_seqlens, forks, backend):
    if kind == "mamba":
        return partial(scan, ScanSettings(sizes), cu_seqlens, backend, forks=forks)
    op = partial(convolve, kind="silu") if kind == "convolution" else partial(delta_rule, heads=sizes)
    return partial(op, cu_seqlens=cu_seqlens, backend=backend, forks=forks)


def by_paths(kind, sizes, parents, lengths, rows):
    """Returns plain PyTorch that runs each node after a copy of its ancestors. `rows` inputs have tokens."""
    starts, paths, own = [0, *accumulate(lengths)], [], []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), *range(starts[node], starts[node + 1])])
        end = sum(map(len, paths))
        own += range(end - lengths[node], end)
    sources, longs = [token for path in paths for token in path], tuple(map(len, paths))
    if kind == "convolution":
        plain = partial(test_convolution.plain, longs, "silu")
    elif kind == "delta rule":
        plain = partial(test_delta_rule.plain, sizes, longs)
    else:
        plain = partial(test_mamba_scan.recurrence, ScanSettings(sizes), longs)
    return lambda *x: plain(*(part[sources] for part in x[:rows]), *x[rows:])[own].to(x[0].dtype)


def check(kind, sizes, parents, lengths, dtype, backend):
    rows, weights = inputs(kind, sizes, sum(lengths), dtype)
    plain, tensors = by_paths(kind, sizes, parents, lengths, len(rows)), [*rows, *weights]
    fused = ours(kind, sizes, boundaries(lengths), forks_of(parents, lengths), backend)
    found, truths = outputs_and_grads(fused, tensors), outputs_and_grads(plain, tensors, torch.float64)
    usual = outputs_and_grads(plain, tensors)
    if dtype != torch.float32:  # The weights' gradients cancel: see the tests of each op.
        usual[-len(weights) :] = outputs_and_grads(torch.autocast(DEVICE, dtype)(plain), tensors)[
            -len(weights) :
        ]
    for number, results in enumerate(zip(found, usual, truths, strict=True)):
        assert_accurate(*results, f"result {number}", dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_definitions_on_random_trees(kind):
    for seed in range(4):
        parents, lengths = random_tree(seed, 7, [1, 1, 2, 5, 64])
        rows, weights = inputs(kind, SMALL[kind], sum(lengths), torch.float32)
        fused = ours(kind, SMALL[kind], boundaries(lengths), forks_of(parents, lengths), "torch")
        plain = by_paths(kind, SMALL[kind], parents, lengths, len(rows))
        results = (outputs_and_grads(x, [*rows, *weights], torch.float64) for x in (fused, plain))
        assert all(distance(*pair) < 1e-12 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_on_a_forest_with_short_nodes_and_an_empty_one(kind, launches):
    check(
        kind,
        SMALL[kind],
        (-1, 0, 1, 2, 1, 0, -1, 6, -1),
        (33, 1, 1, 4, 2, 34, 2, 3, 0),
        torch.float32,
        "triton",
    )
    assert launches


@pytest.mark.parametrize("seed", range(2))
def test_the_convolutions_kernel_on_random_trees(seed):
    check("convolution", 5, *random_tree(seed, 8, [1, 1, 2, 3, 32, 33]), torch.float32, "triton")


@pytest.mark.parametrize("kind", KINDS[1:])
def test_pytorch_refuses_a_tree_that_only_the_device_knows(kind):
    rows, weights = inputs(kind, SMALL[kind], 4, torch.float32)
    forks = Forks(forks_of((-1, 0), (2, 2)).nodes)
    with pytest.raises(RuntimeError, match="no kernel that reads a prefix tree"):
        ours(kind, SMALL[kind], boundaries((2, 2)), forks, "torch")(*rows, *weights)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_models_heads_on_random_trees_in_bf16(kind):
    for seed in range(2):
        check(kind, MODELS[kind], *random_tree(seed, 6, [1, 2, 9, 64, 70]), torch.bfloat16, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_trees_with_more_programs_than_the_card_holds(kind):
    """A state that was read too early would be the last tree's, or would differ from run to run."""
    sizes, count = MODELS[kind], 100
    lengths = random_tree(0, count, [1, 8, 64, 200])[1]
    rows, weights = inputs(kind, sizes, sum(lengths), torch.bfloat16)
    cu_seqlens, forks = boundaries(lengths), Forks(forks_of((-1,) * count, lengths).nodes)

    def run(function):
        leaves = [x.detach().requires_grad_() for x in rows]
        y = function(*leaves, *weights)
        return [y.detach(), *torch.autograd.grad(y, leaves, y)]

    run(fused := ours(kind, sizes, cu_seqlens, forks, "triton"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(fused)
    for parents in (-1, *[0] * (count - 1)), tuple(range(-1, count - 1)), random_tree(1, count, [1])[0]:
        lengths = (*lengths[1:], lengths[0])
        cu_seqlens.copy_(boundaries(lengths))
        forks.nodes.copy_((tree := forks_of(parents, lengths)).nodes)
        graph.replay()
        for got, expected in zip(replayed, run(ours(kind, sizes, cu_seqlens, tree, "torch")), strict=True):
            assert distance(got, expected) < 2 * torch.finfo(torch.bfloat16).eps
        assert all(all(map(torch.equal, replayed, run(fused))) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_other_trees_compile_nothing_new(kind, monkeypatch):
    builds, counts, run = set(), set(), kernels.launch._run
    monkeypatch.setattr(kernels.launch, "_run", lambda *given: builds.add(run(*given).hash))
    for count in (3, 1, 16, 33):
        parents, lengths = random_tree(count, count, [1, 16, 70])
        rows, weights = inputs(kind, MODELS[kind], sum(lengths), torch.bfloat16)
        fused = ours(kind, MODELS[kind], boundaries(lengths), forks_of(parents, lengths), "triton")
        outputs_and_grads(fused, [*rows, *weights])
        counts.add(len(builds))
    assert builds and len(counts) == 1
