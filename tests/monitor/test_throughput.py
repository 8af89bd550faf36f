import time
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import liger_lightning
from liger_lightning.monitor import stopwatch
from liger_lightning.monitor.flops import flop_costs
from tests.monitor.harness import (
    Bigram,
    Fit,
    batch,
    callback_class,
    monitors,
    padded_batch,
    plain_loss,
    tiny_llama,
)


class Clock:
    """A row takes 1 s to train on and 0.25 s to fetch. Evaluating takes 100 s, and saving 1000 s."""

    def __init__(self):
        self.now = 0.0

    def advance(self, seconds):
        self.now += seconds

    def loss(self, model, batch):
        self.advance(len(batch["input_ids"]))
        return plain_loss(model, batch)

    def fit(self, batches, callbacks, model=None, **options):
        options.setdefault("loss", self.loss)
        return Fit(
            model or Bigram(),
            batches,
            callbacks,
            on_fetch=lambda rows: self.advance(rows / 4),
            on_save=lambda: self.advance(1000),
            **options,
        )


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def test_rate_is_constant_over_200_short_epochs_with_validation(trainer, clock):
    monitor = monitors(trainer).ThroughputMonitor(time_unit="seconds")
    fit = clock.fit([batch(rows=3)], [monitor], accumulate=3, epochs=200, evaluate=lambda: clock.advance(100))
    fit.run(trainer)

    assert fit.series("time/step") == [3.75] * 200
    assert fit.series("time/data_wait") == [0.75] * 200
    assert fit.series("throughput/tokens_per_sec") == approx([24 / 3.75] * 200)
    assert fit.series("throughput/samples_per_sec") == approx([3 / 3.75] * 200)
    assert fit.series("time/remaining_estimate") == approx([3.75 * left for left in reversed(range(200))])
    assert fit.series("time/total_estimate") == approx([750] * 200)
    last = fit.logged[200]
    assert (last["time/train"], last["time/val"], last["time/total"]) == (750, 19_900, 20_650)


def test_real_padding_and_supervised_tokens_are_apart_when_pad_is_the_end_token(trainer, clock):
    fit = clock.fit([padded_batch(real=10, slots=16, prompt=3)] * 2, [monitors(trainer).ThroughputMonitor()])
    last = fit.run(trainer).logged[2]

    assert [last[f"tokens/{kind}"] for kind in ("real", "padding", "supervised")] == [20, 12, 14]
    rates = [last[f"throughput/{kind}tokens_per_sec"] for kind in ("", "padding_", "supervised_")]
    assert rates == approx([10 / 1.25, 6 / 1.25, 7 / 1.25])


def test_batches_of_any_size_and_the_window(trainer, clock):
    batches = [batch(4, 5), batch(1, 30), batch(3, 7), batch(2, 2)]
    fit = clock.fit(batches, [monitors(trainer).ThroughputMonitor(window_size=2)]).run(trainer)

    assert fit.series("tokens/real") == [20, 50, 71, 75]
    # The first step warms up, and counts in no later rate.
    assert fit.series("throughput/tokens_per_sec") == approx([20 / 5, 30 / 1.25, 51 / 5, 25 / 6.25])
    assert fit.series("time/step_average") == approx([5, 1.25, 2.5, 2.5])


def test_saving_is_left_out_but_a_slow_callback_is_not(trainer, clock, tmp_path):
    monitor = monitors(trainer).ThroughputMonitor()
    fit = clock.fit([batch()] * 5, [monitor], save_to=tmp_path, on_step_end=lambda: clock.advance(0.5))

    after_a_save = 2.5 if trainer == "lightning" else 3  # Lightning's callbacks and saves share one gap.
    assert fit.run(trainer).series("time/step") == [2.5, 3, after_a_save, 3, after_a_save]
    assert clock.now > 2000
    assert fit.series("time/data_wait") == [0.5] * 5


def test_totals_survive_a_resume(trainer, clock, tmp_path):
    def run(**options):
        monitor = monitors(trainer).ThroughputMonitor(time_unit="seconds")
        return clock.fit([padded_batch(rows=2)] * 2, [monitor], save_to=tmp_path, **options).run(trainer)

    run(epochs=2)
    resumed = run(epochs=4, resume=True)

    assert resumed.series("tokens/real") == [100, 120, 140, 160]
    assert resumed.logged[8]["tokens/supervised"] == 8 * 14
    assert resumed.logged[8]["time/train"] == approx(8 * 2.5, abs=1)  # Composer refetches to find its place.


def test_a_monitor_used_again_starts_from_nothing(trainer):
    monitor = monitors(trainer).ThroughputMonitor()
    for _ in range(2):
        assert Fit(Bigram(), [batch()] * 2, [monitor]).run(trainer).series("tokens/real") == [16, 32]


def test_flat_names_replace_their_twins(trainer, clock):
    monitor = monitors(trainer).ThroughputMonitor(flat_names=True)
    fit = clock.fit([batch(2, 8), batch(2, 8), batch(1, 4), batch(2, 8)], [monitor]).run(trainer)

    expected = {
        "step_time_sec": 1.25,
        "avg_step_time_sec": 1.875,
        "time_to_completion_sec": 1.875,
        "estimated_total_time_sec": 8.125,
        "step_tokens_per_second": 3.2,
        "avg_tokens_per_second": 20 / 3.75,
        "num_input_tokens_seen": 36,
    }
    assert {name: fit.logged[3][name] for name in expected} == approx(expected)
    assert not {"time/step", "tokens/real", "throughput/tokens_per_sec"} & fit.logged[3].keys()


def test_utilisation_needs_a_known_peak(trainer, clock):
    def run(**options):
        monitor = monitors(trainer).ThroughputMonitor(**options)
        return clock.fit([padded_batch(real=10)], [monitor], model=tiny_llama()).run(trainer).logged[1]

    matrices = 2 * (2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24) + 16 * 32
    flops = 6 * matrices * 10 + 12 * 2 * 16 * 55
    known = run(gpu_flops_available=1e6)
    assert known["throughput/device/mfu"] == approx(flops / 1.25 / 1e6)
    assert known["throughput/device/peak_flops_per_sec"] == 1e6
    unknown = run()
    assert unknown["throughput/flops_per_sec"] == approx(flops / 1.25)
    assert "throughput/device/mfu" not in unknown


def test_rate_agrees_with_the_wall_clock(trainer):
    ends = []

    def slow_loss(model, batch):
        time.sleep(0.02)
        return plain_loss(model, batch)

    class Probe(callback_class(trainer)):
        def on_train_batch_end(self, *_):
            ends.append(time.perf_counter())

        batch_end = on_train_batch_end

    callbacks = [Probe(), monitors(trainer).ThroughputMonitor(window_size=30)]
    fit = Fit(Bigram(), [batch()] * 31, callbacks, loss=slow_loss).run(trainer)

    # Loose, because other tests share the CPU; benchmarks/monitors.py holds it to 2%.
    assert fit.logged[31]["throughput/tokens_per_sec"] == approx(30 * 16 / (ends[-1] - ends[0]), rel=0.1)


def test_the_progress_bar_shows_rate_and_memory(trainer, capfd):
    callbacks = [monitors(trainer).ThroughputMonitor(), monitors(trainer).MemoryMonitor()]
    Fit(Bigram(), [batch()] * 2, callbacks, progress_bar=True).run(trainer)

    shown = "".join(capfd.readouterr())
    # Away from a terminal, Composer cuts its bar at 120 columns.
    assert all(
        name in shown for name in {"composer": [", tok"], "lightning": ["tokens/s", "peak_GB"]}[trainer]
    )


def test_monitors_change_no_weight_and_leave_no_patch(trainer):
    batches, results = [batch(4) for _ in range(7)], []
    classes = monitors(trainer)
    for callbacks in ([], [classes.TrainingGuard(), classes.MemoryMonitor(), classes.ThroughputMonitor()]):
        torch.manual_seed(1)
        fit = Fit(Bigram(), batches, callbacks, accumulate=2, clip=0.5).run(trainer)
        results.append((fit.model.state_dict(), set(vars(fit.built_optimizer))))

    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("ThroughputMonitor", "gpu_flops_available", True),
        ("ThroughputMonitor", "gpu_flops_available", 0),
        ("ThroughputMonitor", "window_size", 0),
        ("ThroughputMonitor", "time_unit", "weeks"),
        ("MemoryMonitor", "flat_names", "no"),
        ("TrainingGuard", "max_skipped_steps", -1),
        ("TrainingGuard", "max_skipped_steps", True),
        ("TrainingGuard", "stall_timeout", float("nan")),
        ("TrainingGuard", "pretrained", "yes"),
    ],
)
def test_a_bad_argument_is_named(trainer, name, argument, value):
    with pytest.raises(ValueError, match=argument):
        getattr(monitors(trainer), name)(**{argument: value})


def test_a_shared_prefix_is_trained_in_each_row_and_worked_on_once(trainer, clock):
    model = tiny_llama()
    costs, ids = flop_costs(model), torch.tensor([[3] * 10 + [4] * 2, [3] * 10 + [5] * 2])
    liger_lightning.apply(model)
    rows = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    last = clock.fit([rows] * 2, [monitors(trainer).ThroughputMonitor()], model).run(trainer).logged[2]

    assert (last["tokens/real"], last["throughput/computed_tokens_per_sec"]) == (48, approx(14 / 2.5))
    # One row has 1 + ... + 12 pairs, and the other adds 11 + 12.
    assert last["throughput/flops_per_sec"] == approx(costs.total(14, 78 + 23, 0) / 2.5)
