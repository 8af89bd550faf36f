import dataclasses
from types import SimpleNamespace

import pytest
import torch

from benchmarks import loop, machine
from benchmarks.contenders import CONTENDERS, contender_named
from benchmarks.workloads import WORKLOADS


def test_options_reach_apply_and_are_read_back_from_a_stored_name():
    contender = CONTENDERS["ours"].with_options(["norm=False", "backend=torch"])
    assert contender.options == (("norm", False), ("backend", "torch"))
    workload = WORKLOADS["dense"].tiny()
    for chosen, fuses_norms in ((contender, False), (CONTENDERS["ours"], True)):
        assert ("norm" in chosen.set_up(workload.build(torch.device("cpu")), workload).fused) == fuses_norms
    assert contender_named(f"{contender.name}@v1") == contender.in_checkout("v1")
    assert contender_named("ours+fp8=True").fp8


def test_a_step_that_captures_does_not_count_its_pool_twice(monkeypatch):
    """The second batch is captured on its first run, which allocates the pool's 8 GiB."""
    captures, card = [], SimpleNamespace(peak=0, pool=0)

    def step(gib):
        if gib == 21 and not captures:
            captures.append(0.1)
            gib, card.pool = gib + 8, 8
        card.peak = max(card.peak, gib)

    monkeypatch.setattr(machine, "reset_peak", lambda: setattr(card, "peak", 0))
    monkeypatch.setattr(machine, "idle_in_pools", lambda: card.pool)
    monkeypatch.setattr(machine, "peak_gib", lambda more: card.peak + more)
    assert (
        loop._peak_with_graphs(SimpleNamespace(timed=[27, 21], step=step, on_any_rank=bool), captures) == 29
    )


def test_a_step_of_micro_batches_agrees_with_its_peers():
    workload, results = dataclasses.replace(WORKLOADS["accum"].tiny(), precision="fp32"), []
    for name in ("transformers", "ours"):
        own = loop.Loop(workload, CONTENDERS[name])
        assert list(map(len, own.timed)) == [4, 4]
        with torch.no_grad():
            mean = sum(float(own.model(**batch).loss) for batch in own.timed[0]) / 4
        results.append([float(x) for x in own.step(own.timed[0])])
        assert results[-1][0] == pytest.approx(mean, rel=1e-5)
    assert results[1] == pytest.approx(results[0], rel=1e-4)
