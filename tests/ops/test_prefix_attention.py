"""Attention on a prefix tree, against float64 attention on each example with its own copy of the tokens."""

import math
import random

import numpy as np
import pytest
import torch

from liger_lightning.kernels.attention_tree import TreeTables
from liger_lightning.rewrite.core.batch_info import BatchInfo
from liger_lightning.rewrite.core.layout import lay_out
from tests.accuracy import BACKENDS, DEVICE, DTYPES, assert_accurate
from tests.ops.test_attention import KERNELS, alibi, both_ways, dense, inputs, segments_of

# Each letter of an example stands for a run of so many tokens, on both sides of the kernels' tiles.
RUNS = {"a": 70, "b": 64, "c": 9, "d": 33, "e": 1, "f": 131}


def tree_of(examples):
    """Returns the segments, the examples' lengths, and each token's number among the distinct ones."""
    rows = [[ord(name) * 1000 + n for name in example for n in range(RUNS[name])] for example in examples]
    tokens = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    batch = BatchInfo(tokens != 0, np.zeros(tokens.shape, bool), 0, False, False, tokens)
    layout = lay_out(batch, True, prefixes=batch.prefixes(True))
    openings = [
        tuple(tokens.flat[place - place % tokens.shape[1] : place + 1]) for place in layout.index.tolist()
    ]
    numbers = {opening: number for number, opening in enumerate(openings)}
    assert len(numbers) == len(openings)
    sources = [numbers[tuple(row[: n + 1])] for row in rows for n in range(len(row))]
    return (
        layout.to(torch.device(DEVICE)).segments,
        list(map(len, rows)),
        torch.tensor(sources, device=DEVICE),
    )


def repeated(tensors, lengths, sources, **options):
    q, k, v, grad = (x[sources] for x in tensors)
    counts = sources.bincount()[:, None, None]
    out, *grads = dense(q, k, v, grad / counts[sources], segments_of(lengths), **options)
    summed = [x.new_zeros(len(counts), *x.shape[1:]).index_add(0, sources, x) for x in (out, *grads[:3])]
    return summed[0] / counts, *summed[1:], *grads[3:]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("examples", "heads", "kv_heads", "size", "options"),
    [
        (["ace", "acd", "d", "ab", "a"], 2, 1, 16, {}),
        (["fc", "fd"], 1, 1, 24, {"window": 75, "slopes": True}),
        (["bce", "bcc", "cd", "ce"], 1, 1, 64, {"window": 20}),
        (["cc", "ce"], 8, 2, 16, {"sinks": True}),
        (["dc", "de", "dd"], 1, 1, 128, {"softcap": 1.5}),
        (["dc", "de"], 1, 1, 256, {}),
    ],
)
def test_a_token_sees_its_ancestors(backend, dtype, examples, heads, kv_heads, size, options, launches):
    segments, lengths, sources = tree_of(examples)
    options = options | {"scale": 0.9 / math.sqrt(size)}
    options |= {"slopes": alibi(heads)} if "slopes" in options else {}
    options |= {"sinks": torch.linspace(-1, 2, heads, device=DEVICE).to(dtype)} if "sinks" in options else {}
    tensors = inputs(sum(segments.lengths), heads, kv_heads, size, dtype)
    ours = both_ways(*tensors, segments, backend=backend, **options)
    plain = repeated(tensors, lengths, sources, **options)
    truth = repeated([x.double() for x in tensors], lengths, sources, **options)
    for name, *results in zip(
        ["out", "dq", "dk", "dv", "dsinks"][: len(truth)], ours, plain, truth, strict=True
    ):
        assert_accurate(*results, name)
    assert launches == ([*KERNELS, "_attention_sum_visits_kernel"] if backend == "triton" else [])


@pytest.mark.parametrize("seed", range(20))
def test_visits_cover_each_descendant_once_within_their_room(seed):
    draw, parents, path = random.Random(seed), [], []
    for node in range(draw.randint(1, 40)):
        path = path[: max(len(path) - draw.choice([0, 0, 1, 1, 3]), 0)]
        parents.append(path[-1] if path else -1)
        path.append(node)
    lengths = [draw.choice([0, 1, 8, 300, 5000]) for _ in parents]
    tables = TreeTables.of(parents, lengths)

    def ancestors(node):
        return [] if node < 0 else [node, *ancestors(parents[node])]

    assert len(tables.visits) == 2 * len(parents) and tables.visited <= 2 * sum(lengths)
    for node, (_, levels, offset, first, end, *_) in enumerate(tables.nodes.tolist()):
        assert (levels, offset) == (len(ancestors(node)), sum(lengths[x] for x in ancestors(node)[1:]))
        listed = tables.visits[first:end, 3]
        visits = tables.visits[listed, :3].tolist()
        seen = [x for own, low, count in visits if own == node for x in range(low, low + count)]
        assert seen == [x for x in range(len(parents)) if node in ancestors(x)]
        assert tables.cu_visits.diff()[listed].tolist() == [lengths[node]] * len(visits)
    queries = [sum(lengths[low : low + count]) for _, low, count, _ in tables.visits.tolist()]
    assert queries == sorted(queries, reverse=True)
