"""Non-finite steps, and stalls."""

import copy
import functools
import json
import math
import threading
import time

import pytest
import torch

from liger_lightning.monitor.guard import NonFiniteError
from liger_lightning.optim import AdamW
from tests.accuracy import DEVICE
from tests.monitor.harness import Bigram, Fit, batch, callback_class, monitors, plain_loss, weights

pytestmark = pytest.mark.filterwarnings("ignore:TrainingGuard")


def decoupled(parameters):
    return pytest.importorskip("composer.optim").DecoupledAdamW(parameters, lr=1e-2, weight_decay=1e-3)


OPTIMIZERS = {
    "torch": functools.partial(torch.optim.AdamW, lr=1e-2),
    "torch fused": functools.partial(torch.optim.AdamW, lr=1e-2, fused=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "composer": decoupled,
    "ours": functools.partial(AdamW, lr=1e-2),
    "ours clipping": functools.partial(AdamW, lr=1e-2, max_grad_norm=0.1),
}


def poisoned(steps, bad, value=math.nan, rows=2):
    """Batches whose `poison` reaches only the gradient of mix.weight, from the first row of the bad steps."""
    batches = [batch(rows, poison=torch.zeros(rows)) for _ in range(steps)]
    for step in bad:
        batches[step - 1]["poison"][0] = value
    return batches


def poison_term(model, poison):
    zero = model.mix.weight[0, 0] * 0
    zero.register_hook(lambda gradient: gradient + poison.sum())
    return zero


def poison_gradient(model, batch):
    return plain_loss(model, batch) + poison_term(model, batch["poison"])


def distil(model, batch):
    teacher = batch["teacher_logits"].softmax(-1)
    student = model.head(model.embed(batch["input_ids"])).log_softmax(-1)
    return {"lm": plain_loss(model, batch), "kl": -(teacher * student).mean()}


def test_an_infinity_in_teacher_logits_stops_before_the_update(trainer):
    batches = [batch(teacher_logits=torch.randn(2, 8, 32)) for _ in range(5)]
    batches[2]["teacher_logits"][0, 3, 5] = math.inf
    model, guard = Bigram(), monitors(trainer).TrainingGuard()
    two_steps = Fit(copy.deepcopy(model), batches[:2], [], loss=distil, accumulate=2).run(trainer)

    with pytest.raises(
        NonFiniteError, match=r"step 3, the loss term 'kl' is nan; the batch's 'teacher_logits' holds inf"
    ):
        Fit(model, batches, [guard], loss=distil, accumulate=2).run(trainer)

    assert torch.equal(weights(model), weights(two_steps.model))
    assert [(finding["step"], finding["kind"]) for finding in json.loads(json.dumps(guard.findings))] == [
        (3, "non_finite")
    ]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_step_is_as_if_its_batch_never_came(trainer, optimizer):
    model, batches = Bigram(), poisoned(5, bad=[1, 4])
    guard = monitors(trainer).TrainingGuard(max_skipped_steps=2)
    options = {"loss": poison_gradient, "optimizer": OPTIMIZERS[optimizer], "accumulate": 2, "device": DEVICE}
    clean = Fit(copy.deepcopy(model), [batches[i] for i in (1, 2, 4)], [], **options).run(trainer)

    fit = Fit(model, batches, [guard], **options).run(trainer)

    torch.testing.assert_close(weights(model), weights(clean.model))
    assert fit.series("guard/skipped_steps") == [1, 1, 1, 2, 2]
    assert [(finding["step"], finding["kind"]) for finding in guard.findings] == [
        (1, "skipped_step"),
        (4, "skipped_step"),
    ]
    assert all("not finite in model.mix.weight." in finding["message"] for finding in guard.findings)


@pytest.mark.parametrize("optimizer", ["torch", "torch fused", "ours clipping"])
def test_a_non_finite_loss_with_finite_gradients_is_a_fault(trainer, optimizer):
    model = Bigram()
    before = weights(model)
    fit = Fit(model, [batch()], [monitors(trainer).TrainingGuard()], optimizer=OPTIMIZERS[optimizer])
    fit.loss = lambda model, batch: plain_loss(model, batch) + math.inf

    with pytest.raises(NonFiniteError, match=r"step 1, the loss is inf\. "):
        fit.run(trainer)
    assert torch.equal(weights(model), before)


def test_the_parameter_is_named_although_clipping_spreads_its_nan(trainer):
    fit = Fit(Bigram(), poisoned(3, bad=[2]), [monitors(trainer).TrainingGuard()], poison_gradient, clip=1.0)
    with pytest.raises(NonFiniteError, match=r"step 2, .*not finite in model\.mix\.weight\. "):
        fit.run(trainer)
    assert weights(fit.model).isfinite().all()


def test_a_nan_from_a_later_callback_is_caught(trainer):
    model = Bigram()

    class Spoiler(callback_class(trainer)):
        def after_train_batch(self, *_):
            model.head.bias.grad[0] = math.nan

        on_before_optimizer_step = after_train_batch

    with pytest.raises(NonFiniteError, match=r"model\.head\.bias"):
        Fit(model, [batch()], [monitors(trainer).TrainingGuard(), Spoiler()]).run(trainer)
    assert weights(model).isfinite().all()


def test_skips_are_bounded_across_a_resume(trainer, tmp_path):
    def run(**options):
        guard = monitors(trainer).TrainingGuard(max_skipped_steps=2)
        Fit(Bigram(), poisoned(2, bad=[1]), [guard], poison_gradient, save_to=tmp_path, **options).run(
            trainer
        )

    run(epochs=1)
    with pytest.raises(NonFiniteError, match=r"step 5, .*All 2 skips"):
        run(epochs=4, resume=True)


def test_state_restored_by_hand_carries_into_a_trainer_that_counts_from_zero(trainer):
    def build():
        return [monitors(trainer).ThroughputMonitor(), monitors(trainer).TrainingGuard(max_skipped_steps=1)]

    first, second = build(), build()
    Fit(Bigram(), poisoned(3, bad=[1]), first, poison_gradient).run(trainer)
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    fit = Fit(Bigram(), poisoned(3, bad=[2]), second, poison_gradient)

    with pytest.raises(NonFiniteError, match="At step 5, "):
        fit.run(trainer)
    assert fit.series("tokens/real") == [64, 80] and second[1].findings[0]["step"] == 5


@pytest.fixture
def scaled(trainer):
    """Options for fp16 loss scaling."""
    if trainer == "composer" and DEVICE == "cpu":
        pytest.skip("Composer scales losses only on a GPU")
    return {"device": DEVICE, "fp16_scale": 2.0**24}


@pytest.mark.parametrize("optimizer", ["torch", "torch fused", "ours clipping"])
def test_loss_scaling_overflows_are_not_faults(trainer, scaled, optimizer):
    model, batches, guard = Bigram(), [batch() for _ in range(12)], monitors(trainer).TrainingGuard()
    start = weights(model)
    alone = Fit(copy.deepcopy(model), batches, [], optimizer=OPTIMIZERS[optimizer], **scaled).run(trainer)

    fit = Fit(model, batches, [guard], optimizer=OPTIMIZERS[optimizer], **scaled).run(trainer)

    scaler = fit.trainer.precision_plugin.scaler if trainer == "lightning" else fit.trainer.state.scaler
    assert scaler.get_scale() < 2.0**24 and not torch.equal(weights(model), start)
    assert guard.findings == []
    torch.testing.assert_close(weights(model), weights(alone.model))


@pytest.mark.parametrize("optimizer", ["torch", "torch fused"])
def test_faults_are_still_found_under_loss_scaling(trainer, scaled, optimizer):
    options = scaled | {"optimizer": OPTIMIZERS[optimizer], "fp16_scale": 4.0}
    fit = Fit(
        Bigram(),
        poisoned(5, bad=range(1, 6)),
        [monitors(trainer).TrainingGuard()],
        poison_gradient,
        **options,
    )
    with pytest.raises(NonFiniteError, match=r"step 3, .*mix\.weight"):  # The scale falls to 2, 1, then 0.5.
        fit.run(trainer)

    fit = Fit(Bigram(), [batch()], [monitors(trainer).TrainingGuard()], **options)
    fit.loss, before = lambda model, batch: plain_loss(model, batch) + math.nan, weights(fit.model)
    with pytest.raises(NonFiniteError, match="step 1, the loss is nan"):
        fit.run(trainer)
    assert torch.equal(weights(fit.model), before)


def test_a_stall_prints_the_stack_once(trainer, capsys):
    guard, fetches = monitors(trainer).TrainingGuard(stall_timeout=0.3), []

    def wait_for_a_slow_disk(_):
        fetches.append(time.monotonic())
        while len(fetches) == 3 and time.monotonic() < fetches[-1] + 30:
            time.sleep(0.7)
            if any(finding["step"] == 3 for finding in guard.findings):
                break

    Fit(Bigram(), [batch()] * 4, [guard], on_fetch=wait_for_a_slow_disk).run(trainer)

    printed = capsys.readouterr().err
    assert "Stack of rank 0" in printed and "in wait_for_a_slow_disk" in printed
    assert [finding["kind"] for finding in guard.findings if finding["step"] == 3] == ["stall"]


def test_the_watchdog_ends_with_a_fit_that_fails(trainer):
    def fail(_):
        raise OSError("the disk is gone")

    with pytest.raises(OSError):
        Fit(Bigram(), [batch()] * 2, [monitors(trainer).TrainingGuard()], on_fetch=fail).run(trainer)
    for thread in threading.enumerate():
        if thread.name == "TrainingGuard":
            thread.join(10)
            assert not thread.is_alive()


def test_a_save_may_take_five_times_as_long_before_it_is_a_stall(trainer, tmp_path):
    guard, waits = monitors(trainer).TrainingGuard(stall_timeout=0.2), []

    def save():
        start, before = time.monotonic(), len(guard.findings)
        while len(fetches) == 2 and len(guard.findings) == before and time.monotonic() < start + 30:
            time.sleep(0.01)
        waits.extend((x["message"], time.monotonic() - start) for x in guard.findings[before:])
        fetches.clear()

    fetches = []
    fit = Fit(Bigram(), [batch()] * 2, [guard], save_to=tmp_path, on_save=save, on_fetch=fetches.append)
    fit.run(trainer)
    assert waits[0][0].startswith("A save has lasted for 1 s") and waits[0][1] > 0.4
