"""What `graphs="auto"` decides, with clocks that the test sets."""

import pytest
import torch

from liger_lightning import apply
from liger_lightning.rewrite.runtime.graphs import host_bound, runner, trial
from liger_lightning.rewrite.runtime.graphs.host_bound import HostBoundDetector, SlowStep
from tests.models import batch
from tests.rewrite.runtime.graphs.twins import OPTIONS, narrow, runner_of
from tests.rewrite.runtime.graphs.twins import graphs_anywhere as graphs_anywhere


class Clocks:
    """It stands for the stream and its events. The host takes 10 ms a pass, and a replay `replay_ms`."""

    def __init__(self, monkeypatch, idle_in=("forward", "backward"), replay_ms=None):
        self.idle_in, self.replay_ms, self.now, self.seconds = idle_in, replay_ms, None, 0.0
        self.has_finished = True
        monkeypatch.setattr(host_bound, "current_stream", lambda device: self)
        monkeypatch.setattr(host_bound, "perf_counter", self.tick)
        monkeypatch.setattr(trial, "current_stream", lambda device: self)
        monkeypatch.setattr(trial, "Event", lambda enable_timing: Mark(self))
        monkeypatch.setattr(runner, "matmul_dtype", lambda x: torch.bfloat16)

    def tick(self):
        self.seconds += 0.01
        return self.seconds

    def record_event(self, event=None):
        return event or self

    def query(self):
        return self.now in self.idle_in

    def steps(self, model, report, count, backward_passes=1):
        """Returns whether each step was replayed."""
        replayed = []
        for _ in range(count):
            self.now = "forward"
            loss = model(**batch((3, 2))).loss
            self.now = "backward"
            for left in reversed(range(backward_passes)):
                loss.backward(retain_graph=left > 0)
            model.zero_grad()
            replayed.append("graphs" in report.ran)
        return replayed


class Mark:
    def __init__(self, clocks):
        self.clocks, self.during = clocks, clocks.now

    def query(self):
        return self.clocks.has_finished

    def elapsed_time(self, end):
        assert self.clocks.has_finished and end.during == self.during
        return self.clocks.replay_ms[self.during]


def rewritten(frozen, layers=2):
    model = narrow(num_hidden_layers=layers)
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(frozen != "first layer")
    for weight in model.parameters():
        if frozen == "matrices" and weight.ndim == 2:
            weight.requires_grad_(False)
    return model, apply(model, **OPTIONS)


def test_it_waits_for_three_slow_steps_in_a_row():
    seen = HostBoundDetector()
    for step in [SlowStep(900, 1), SlowStep(900, 1), None, SlowStep(700, 90), SlowStep(800, 30)]:
        seen.observe(step)
    assert seen.limit == 0
    seen.observe(SlowStep(600, 40))
    assert seen.limit == 1600 and seen.trial.host_ms == 30


@pytest.mark.parametrize("frozen", ["nothing", "first layer", "matrices"])
@pytest.mark.parametrize("idle_in", [["forward"], ["backward"], ["forward", "backward"]], ids="+".join)
def test_it_needs_waits_in_both_passes_unless_the_layers_are_frozen(idle_in, frozen, monkeypatch):
    model, report = rewritten(frozen)
    Clocks(monkeypatch, idle_in).steps(model, report, 3)
    is_wanted = "forward" in idle_in if frozen == "matrices" else len(idle_in) == 2
    assert runner_of(model).detector.limit == (10 if is_wanted else 0)


@pytest.mark.parametrize(
    ("frozen", "forward", "backward", "gains"),
    [
        ("nothing", 11, 8, True),
        ("nothing", 8, 13, False),
        ("matrices", 8, 13, True),
        ("matrices", 11, 8, False),
    ],
)
def test_replays_go_on_only_if_one_beats_the_hosts_launches(frozen, forward, backward, gains, monkeypatch):
    model, report = rewritten(frozen, layers=1)
    clocks = Clocks(monkeypatch, replay_ms={"forward": forward, "backward": backward})
    assert clocks.steps(model, report, 16) == [False] * 3 + [True] * 8 + [gains] * 5
    assert runner_of(model).detector.trial is None
    assert (runner_of(model).stack is not None) == gains
    assert ("keeps ahead" in report.notes[-1]) != gains


def test_a_trial_waits_for_no_device_and_is_held_again_for_a_slower_host(monkeypatch):
    model, report = rewritten("nothing", layers=1)
    clocks = Clocks(monkeypatch, replay_ms={"forward": 12, "backward": 12})
    clocks.has_finished = False
    assert clocks.steps(model, report, 12)[3:] == [True] * 9
    clocks.has_finished = True
    assert not any(clocks.steps(model, report, 4))
    monkeypatch.setattr(host_bound, "perf_counter", lambda: 2 * clocks.tick())
    assert clocks.steps(model, report, 6) == [False] * 4 + [True] * 2
    assert runner_of(model).detector.trial is None


def test_a_forward_counts_once_however_many_backward_passes_it_has(monkeypatch):
    model, report = rewritten("matrices", layers=1)
    clocks = Clocks(monkeypatch, replay_ms={"forward": 50})
    assert clocks.steps(model, report, 2, backward_passes=3) == [False, False]
    clocks.steps(model, report, 1)
    assert clocks.steps(model, report, 1, backward_passes=8) == [True]
    assert clocks.steps(model, report, 1) == [True]


def having_lost(timed):
    seen = HostBoundDetector()
    for _ in range(3):
        seen.observe(SlowStep(1000, 30))
    seen.trial.timed = timed
    assert seen.has_lost_its_trial()
    return seen


@pytest.mark.parametrize(
    ("step", "is_tried"),
    [
        (SlowStep(1000, 30), False),
        (SlowStep(800, 30), False),
        (SlowStep(400, 30), True),
        (SlowStep(1000, 15, counts_backward=False), True),
    ],
    ids=["the same", "the smallest that was tried", "smaller", "frozen since"],
)
def test_a_lost_trial_with_a_stall_rules_out_only_steps_like_its_own(step, is_tried):
    seen = having_lost([(1000, 900), (800, 33), *[(1200, 33)] * 6])
    for _ in range(3):
        seen.observe(step)
    assert (seen.trial is not None) == is_tried
