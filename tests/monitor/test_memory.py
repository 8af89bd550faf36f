import functools
import gc
import warnings

import psutil
import pytest
import torch
from pytest import approx

from liger_lightning.optim import AdamW
from tests.monitor.harness import Bigram, Fit, batch, monitors, plain_loss, tiny_llama


def size(model):
    return 4 * sum(parameter.numel() for parameter in model.parameters()) / 1e9


def test_parts_and_resident_memory_on_a_cpu(trainer):
    model, resident = Bigram(width=64), []
    model.embed.requires_grad_(False)
    fit = Fit(model, [batch()] * 2, [monitors(trainer).MemoryMonitor()], accumulate=2)
    fit.on_step_end = lambda: resident.append(psutil.Process().memory_info().rss / 1e9)

    first = fit.run(trainer).logged[1]

    trained = size(model) - size(model.embed)
    assert first["memory/weights_mem"] == approx(size(model))
    assert first["memory/gradients_mem"] == approx(trained)
    assert first["memory/optimizer_mem"] == approx(2 * trained, rel=0.001)
    assert fit.series("memory/current_resident_mem") == approx(resident, rel=0.01)
    assert first["memory/peak_resident_mem"] >= first["memory/current_resident_mem"]
    assert "memory/peak_allocated_mem" not in first


def too_much(model, batch):
    """More than any machine has, so that it fails whoever else is using this one."""
    return plain_loss(model, batch) + torch.empty(2**56, device=batch["input_ids"].device).sum()


SMALLER_BATCH = {"lightning": "accumulate_grad_batches", "composer": "device_train_microbatch_size"}


def test_running_out_of_memory_is_explained(trainer):
    with pytest.raises(
        RuntimeError, match=rf"(?s)allocate.*What filled.*weights.*{SMALLER_BATCH[trainer]}"
    ) as caught:
        Fit(Bigram(), [batch()], [monitors(trainer).MemoryMonitor()], too_much).run(trainer)
    assert str(caught.value).count("What filled") == 1


def test_running_out_in_evaluation_is_told_apart(trainer):
    fit = Fit(Bigram(), [batch()], [monitors(trainer).MemoryMonitor()], evaluate=lambda: torch.empty(2**56))
    with pytest.raises(RuntimeError, match="Evaluation ran out"):
        fit.run(trainer)


@pytest.mark.gpu
@pytest.mark.parametrize("culprit", ["activations", "weights"])
def test_a_full_card_is_explained(trainer, culprit):
    gc.collect()
    model, kept = Bigram(), []
    if culprit == "weights":
        model.ballast = torch.nn.Parameter(torch.zeros(10**8))

    def loss(model, batch):
        if culprit == "activations":
            kept.append(torch.empty(10**8, device="cuda"))
        return too_much(model, batch)

    with pytest.raises(torch.OutOfMemoryError) as caught:
        Fit(model, [batch()], [monitors(trainer).MemoryMonitor()], loss, device="cuda").run(trainer)

    text = str(caught.value).partition("What filled")[2]
    parts = {line[:28].strip(): float(line.split()[-2]) for line in text.splitlines() if line.endswith(" GB")}
    assert parts[culprit] == approx(0.4, abs=0.08)  # cuBLAS takes its workspace in the first forward.
    assert (text.index("For activations") < text.index("For weights")) == (culprit == "activations")


@pytest.mark.gpu
@pytest.mark.parametrize("flat_names", [False, True])
def test_peaks_on_a_gpu(trainer, flat_names):
    gc.collect()
    extras, peaks = iter([0, 10**8, 0]), []

    def loss(model, batch):
        extra = torch.ones(next(extras), device="cuda", requires_grad=True)
        return plain_loss(model, batch) + 0 * (extra @ extra)

    fit = Fit(
        Bigram(), [batch()] * 3, [monitors(trainer).MemoryMonitor(flat_names=flat_names)], loss, device="cuda"
    )
    fit.on_step_end = lambda: peaks.append(torch.cuda.max_memory_allocated())
    fit.run(trainer)

    names = ("step_peak_memory_allocated_MB", "total_peak_memory_allocated_MB")
    if not flat_names:
        names = ("memory/step_peak_allocated_mem", "memory/peak_allocated_mem")
    step_peaks, run_peaks = ([v * (2**20 if flat_names else 1e9) for v in fit.series(name)] for name in names)
    assert step_peaks == approx(peaks, rel=0.01) and step_peaks[1] > step_peaks[0] + 4e8
    assert run_peaks[2] == approx(max(peaks), rel=0.01)
    activations = fit.series("memory/activations_mem")
    assert activations[1] - activations[2] == approx(0.4, abs=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.AdamW,
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(AdamW, max_grad_norm=1),
    ],
    ids=["torch", "torch fused", "ours"],
)
def test_at_most_one_host_sync_a_step(trainer, optimizer, monkeypatch):
    waits, wait, classes = [], torch.cuda.Event.synchronize, monitors(trainer)
    # PyTorch reports the syncs hidden in its ops. Waiting for an event is not among them.
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(1), wait(event))[1])

    def syncs(callbacks):
        counts = []
        fit = Fit(tiny_llama(), [batch(4)] * 8, callbacks, optimizer=optimizer, accumulate=2, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit.on_step_end = lambda: counts.append(
                len(waits) + sum("synchronizing" in str(w.message) for w in caught)
            )
            torch.cuda.set_sync_debug_mode("warn")
            try:
                fit.run(trainer)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return torch.tensor(counts).diff(), fit

    without, _ = syncs([])
    added, fit = syncs([classes.ThroughputMonitor(), classes.MemoryMonitor(), classes.TrainingGuard()])

    assert (added - without).max() <= 1
    assert fit.series("tokens/real")[-1] == 8 * 32 and min(fit.series("time/step")) > 0
