"""Grouping rows by their openings keeps each rank's number of rows, and only ever lowers the work."""

import numpy as np

from liger_lightning.distributed.dealing import deal
from liger_lightning.distributed.grouping import group_alike
from liger_lightning.rewrite.core.prefixes import find_prefixes


def computed(rows, own, size):
    """Each microbatch's distinct openings, of any length."""
    parts = (own[start : start + size] for start in range(0, len(own), size))
    return [len({tuple(rows[n][: end + 1]) for n in part for end in range(len(rows[n]))}) for part in parts]


def test_random_steps():
    regrouped = 0
    for seed in range(60):
        draw = np.random.RandomState(seed)
        ranks, size, rows = draw.randint(1, 5), draw.randint(2, 5), []
        for number in range(draw.randint(1, 30)):
            opening = [draw.randint(3)] * 12 + [10 + draw.randint(2)] * 9
            rows.append(np.array(opening + [100 + number] * draw.randint(1, 15)))
        tokens, nodes = np.array(list(map(len, rows))), find_prefixes(rows).nodes
        openings = [(node.end - node.start, node.members) for node in nodes if len(node.members) > 1]
        dealt = deal(tokens, tokens, ranks, size)
        if (grouped := group_alike(dealt, tokens, tokens, size, openings)) is None:
            continue
        regrouped += 1
        assert list(map(len, grouped)) == list(map(len, dealt))
        assert sorted(np.concatenate(grouped)) == list(range(len(rows)))
        before, after = ([computed(rows, own, size) for own in x] for x in (dealt, grouped))
        assert max(map(sum, after)) < max(map(sum, before))
        allowed = max(
            tokens[own[start : start + size]].sum() for own in dealt for start in range(0, len(own), size)
        )
        assert max(n for own in after for n in own) <= allowed
    assert regrouped >= 30
