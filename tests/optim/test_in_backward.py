"""AdamW(in_backward=True) takes the ordinary step, bit for bit, or stops the loop with an error."""

import contextlib
import copy
import gc
import math
import pickle
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from liger_lightning import apply
from liger_lightning.monitor.guard import NonFiniteError
from liger_lightning.optim import AdamW
from liger_lightning.optim._applied import AppliedGradient
from tests.accuracy import BACKENDS, DEVICE
from tests.models import batch, tiny
from tests.monitor import harness
from tests.monitor.harness import Bigram, Fit, monitors, weights

trainers = pytest.mark.parametrize("trainer", [name for name in ("lightning", "composer") if find_spec(name)])


def train(model, batches, **settings):
    """Returns the weights, the norms, and the most gradients that were alive when a weight got its own."""
    params, norms, alive = list(model.parameters()), [], [0]
    groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02, "weight_decay": 0}]
    optimizer = AdamW(groups, 0.01, max_grad_norm=math.inf, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    for param in params:
        param.register_hook(lambda _: alive.append(sum(type(x.grad) is torch.Tensor for x in params)))
    for inputs in batches:
        model(**inputs).loss.backward()
        assert all(isinstance(x.grad, AppliedGradient) for x in params) == optimizer.in_backward
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        norms.append(optimizer.grad_norm.item())
    return weights(model), norms, max(alive) / len(params)


def assert_as_ordinary(make, batches, **settings):
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        results.append(train(model := make(), batches, in_backward=in_backward, **settings))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5)
    assert results[0][2] < 0.3 < results[1][2]
    return model


@pytest.mark.parametrize(
    ("dtype", "bits", "options"),
    [
        (torch.float32, None, None),
        (torch.float32, 8, {}),
        (torch.bfloat16, 8, {"recompute": "full"}),
        (torch.bfloat16, None, {"recompute": "mlp"}),
        (torch.float32, None, "checkpointing"),
    ],
)
def test_a_model_with_a_tied_head_takes_the_ordinary_steps(dtype, bits, options):
    def make():
        model = tiny(tie_word_embeddings=True).to(dtype)
        if options == "checkpointing":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.report = options is not None and apply(model, **options if isinstance(options, dict) else {})
        return model

    model = assert_as_ordinary(make, [batch(), batch((5, 9))], state_bits=bits)
    assert options is None or {"block", "loss"} <= model.report.ran.keys()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [None, 8])
def test_a_weight_that_is_used_twice_waits_for_both_parts(backend, bits):
    results = []
    for in_backward in (True, False):
        torch.manual_seed(0)
        first, between, unused = (nn.Linear(8, 8, bias=False, device=DEVICE) for _ in range(3))
        model = nn.Sequential(first, between, nn.Tanh(), first)
        params = [*model.parameters(), unused.weight]
        optimizer = AdamW(params, 0.1, eps=1.0, backend=backend, state_bits=bits, in_backward=in_backward)
        for _ in range(2):
            model(torch.ones(2, 8, device=DEVICE)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        assert unused.weight not in optimizer.state
        results.append(weights(model))
    assert torch.equal(*results)


@pytest.fixture
def net():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(DEVICE)
    net.x, net.start = torch.ones(2, 4, device=DEVICE, requires_grad=True), weights(net)
    return net


def test_what_is_known_in_time_is_refused_before_a_weight_moves(net):
    with pytest.raises(ValueError, match="cannot clip"):
        AdamW(net.parameters(), max_grad_norm=1.0, in_backward=True)
    optimizer = AdamW(net.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match=r"Sum the losses.*in_backward=False"):
        net(net.x).sum().backward(retain_graph=True)
    assert torch.equal(weights(net), net.start) and not optimizer.state


def with_a_scaler(net, optimizer):
    (scaler := torch.amp.GradScaler(DEVICE)).scale(net.x.sum())
    scaler.step(optimizer)


MISTAKES = {
    "clip by norm": (lambda net, _: nn.utils.clip_grad_norm_(net.parameters(), 0.1), "clipping off"),
    "clip by value": (lambda net, _: nn.utils.clip_grad_value_(net.parameters(), 0.1), "Leave .grad alone"),
    "another norm": (lambda net, _: net[0].bias.grad.norm(1), "no such norm"),
    "average": (lambda net, _: net[0].bias.grad.data.div_(2), "Leave .grad alone"),
    "log": (lambda net, _: net[0].bias.grad.abs().max().item(), "Leave .grad alone"),
    "accumulate": (lambda net, _: net(net.x).sum().backward(), "cannot accumulate"),
    "drop the batch": (lambda net, _: net.zero_grad() or net(net.x).sum().backward(), "cannot accumulate"),
    "scaler": (with_a_scaler, "Train in bf16"),
    "other optimizer": (lambda net, _: torch.optim.SGD(net.parameters()).step(), "in_backward=True"),
}


@pytest.mark.parametrize("max_norm", [None, math.inf])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_every_use_of_an_applied_gradient_is_an_error(net, mistake, max_norm):
    optimizer, (action, mend) = (
        AdamW(net.parameters(), max_grad_norm=max_norm, in_backward=True),
        MISTAKES[mistake],
    )
    net(net.x).sum().backward()
    once = weights(net)
    with pytest.raises(RuntimeError, match=f"{mend}.*in_backward=False"):
        action(net, optimizer)
    assert torch.equal(weights(net), once) and not torch.equal(once, net.start)


@pytest.mark.parametrize("backend", BACKENDS)
def test_measured_norms_can_be_logged(backend):
    """The first three gradients are small, and so are applied together."""
    params = [nn.Parameter(torch.ones(size, device=DEVICE)) for size in (9, 0, 16, 2**15)]
    optimizer = AdamW(params, max_grad_norm=math.inf, backend=backend, in_backward=True)
    sum(x.sum() for x in reversed(params)).backward()
    assert [x.grad.data.norm(2).item() for x in params] == pytest.approx([3, 0, 4, 2**7.5])
    total = nn.utils.clip_grad_norm_(params, math.inf).item()
    optimizer.step()
    assert total == pytest.approx(optimizer.grad_norm.item()) == math.sqrt(25 + 2**15)
    assert all(x.grad is None for x in params)


def test_what_shows_only_later_stops_the_loop(net):
    optimizer = AdamW(net.parameters(), in_backward=True)
    net(net.x).sum().backward()
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(RuntimeError, match="Change them before"):
        optimizer.step()
    net(net.x).sum().backward()
    net[0].bias.grad = torch.ones_like(net[0].bias)
    with pytest.raises(RuntimeError, match="too late"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        net[1](checkpoint(net[0], net.x, use_reentrant=True)).sum().backward()


def test_a_weight_that_thaws_later_is_updated_in_the_backward_pass_too(net):
    results = []
    for in_backward in (True, False):
        model = copy.deepcopy(net)
        model[0].requires_grad_(False)
        optimizer = AdamW(model.parameters(), 0.1, eps=1.0, in_backward=in_backward)
        assert not model[0].weight.requires_grad
        model.requires_grad_()
        for _ in range(2):
            model(net.x).sum().backward()
            assert isinstance(model[0].weight.grad, AppliedGradient) == in_backward
            optimizer.step()
            if not in_backward:
                optimizer.zero_grad()
        results.append(weights(model))
    assert torch.equal(*results)


def test_only_the_newest_optimizer_that_is_alive_updates(net):
    def moves():
        before = weights(net)
        net(net.x).sum().backward()
        net.zero_grad()
        return not torch.equal(weights(net), before)

    first, second = (AdamW(net.parameters(), in_backward=True) for _ in range(2))
    assert moves() and second.state and not first.state
    second.step()
    net, third = pickle.loads(pickle.dumps((net, second)))
    assert moves() and next(iter(third.state.values()))["step"] == 2
    del third
    gc.collect()
    assert not moves()
    kept = AdamW(net.parameters(), in_backward=True), AdamW(net.parameters())
    assert not moves() and not kept[0].state


def early(parameters):
    return AdamW(parameters, 1e-2, in_backward=True)


@trainers
def test_each_trainer_takes_the_ordinary_steps_with_no_false_alarm(trainer):
    model, batches, results = Bigram(), [harness.batch() for _ in range(6)], []
    for optimizer in (early, lambda parameters: AdamW(parameters, 1e-2)):
        guard = monitors(trainer).TrainingGuard()
        warm_up = lambda step: min(step / 3, 1)  # noqa: E731
        fit = Fit(copy.deepcopy(model), batches, [guard], optimizer=optimizer, schedule=warm_up).run(trainer)
        assert not guard.findings
        results.append(weights(fit.model))
    assert torch.equal(*results) and not torch.equal(results[0], weights(model))


@trainers
def test_each_trainer_resumes_eight_bit_state_bit_for_bit(trainer, tmp_path):
    def run(model, **settings):
        make = lambda parameters: AdamW(parameters, 1e-2, state_bits=8, in_backward=True)  # noqa: E731
        return weights(Fit(model, batches, [], optimizer=make, **settings).run(trainer).model)

    start, batches = Bigram(), [harness.batch(), harness.batch()]
    run(copy.deepcopy(start), save_to=tmp_path)
    assert torch.equal(run(Bigram(), save_to=tmp_path, resume=True, epochs=2), run(start, epochs=2))


@pytest.mark.parametrize(("setting", "what"), [({"accumulate": 2}, "accumulate"), ({"clip": 1.0}, "clip")])
@trainers
def test_without_liger_a_trainers_setting_stops_the_first_step(trainer, setting, what):
    fit = Fit(Bigram(), [harness.batch()] * 2, [], optimizer=early, **setting)
    with pytest.raises(RuntimeError, match=f"cannot {what}"):
        fit.run(trainer)
    assert {state["step"].item() for state in fit.built_optimizer.state.values()} == {1}


@pytest.mark.parametrize("setting", [{"accumulate": 2}, {"clip": 1.0}, {"fp16_scale": 2.0}])
def test_liger_refuses_lightnings_settings_before_a_weight_moves(setting):
    pytest.importorskip("lightning")
    start = weights(model := harness.tiny_llama())
    with pytest.raises(ValueError, match=r"cannot .*, as .* asks"):
        Fit(model, [harness.batch()], [monitors("lightning").Liger()], optimizer=early, **setting).run(
            "lightning"
        )
    assert torch.equal(weights(model), start)


def transformers_trainer(folder, model, optimizer, **settings):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    from liger_lightning.hf import Liger, TrainingGuard

    rows = [{"input_ids": [1, 2 + n, 3], "labels": [1, 2 + n, 3]} for n in range(16)]
    settings = {
        "max_grad_norm": 0,
        "logging_steps": 1,
        "num_train_epochs": 1,
        "save_strategy": "no",
    } | settings
    arguments, callbacks = TrainingArguments(folder, report_to=[], **settings), [Liger(), TrainingGuard()]
    return Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=callbacks)


@pytest.mark.parametrize("setting", ["max_grad_norm", "gradient_accumulation_steps"])
def test_and_those_of_transformers_trainer(tmp_path, setting):
    start = weights(model := harness.tiny_llama())
    with pytest.raises(ValueError, match=setting):
        transformers_trainer(tmp_path, model, early(model.parameters()), **{setting: 2}).train()
    assert torch.equal(weights(model), start)


def test_transformers_trainer_takes_the_ordinary_steps_and_logs_their_norms(tmp_path):
    start, results = harness.tiny_llama(), []
    for in_backward in (True, False):
        model = copy.deepcopy(start)
        optimizer = AdamW(model.parameters(), 0.01, max_grad_norm=math.inf, in_backward=in_backward)
        (trainer := transformers_trainer(tmp_path, model, optimizer)).train()
        results.append((weights(model), [row.get("grad_norm") for row in trainer.state.log_history[:2]]))
    assert torch.equal(results[0][0], results[1][0]) and not torch.equal(results[0][0], weights(start))
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5)


@pytest.mark.parametrize("place", ["loss", "gradient"])
@trainers
def test_the_guard_keeps_a_nan_out(trainer, place):
    start = copy.deepcopy(model := Bigram())
    if place == "gradient":
        model.mix.weight.register_hook(lambda grad: grad * math.nan)
    loss = lambda model, inputs: model(**inputs) + (math.nan if place == "loss" else 0)  # noqa: E731
    message = (
        "was not applied" if place == "loss" else r"not finite in \S*mix\.weight.*stopped at that gradient"
    )
    with pytest.raises(NonFiniteError, match=message):
        Fit(model, [harness.batch()], [monitors(trainer).TrainingGuard()], loss, early).run(trainer)
    assert weights(model).isfinite().all() and torch.equal(model.embed.weight, start.embed.weight)
    assert torch.equal(model.head.weight, start.head.weight) == (place == "loss")


def composers_trainer(in_backward, *algorithms, **settings):
    from liger_lightning.composer import Liger
    from tests.composer import test_liger

    settings = {"device_train_microbatch_size": 4, "max_duration": "2ba", "eval_dataloader": None} | settings
    built = test_liger.trainer(Liger(), *algorithms, metrics=test_liger.usual_metrics(), **settings)
    built.state.optimizers = AdamW(built.state.model.parameters(), 0.01, in_backward=in_backward)
    return contextlib.closing(built)


@pytest.mark.parametrize("setting", ["device_train_microbatch_size", "GradientClipping"])
def test_liger_refuses_composers_settings_before_a_weight_moves(setting):
    algorithms = pytest.importorskip("composer.algorithms")
    clipping = [algorithms.GradientClipping("norm", 1.0)] if setting == "GradientClipping" else []
    with composers_trainer(True, *clipping, device_train_microbatch_size=4 if clipping else 2) as built:
        with pytest.raises(ValueError, match=setting):
            built.fit()
        assert not built.state.optimizers[0].state


def test_composers_train_metrics_are_those_of_the_ordinary_step():
    pytest.importorskip("composer")
    logged = []
    for in_backward in (True, False):
        with composers_trainer(in_backward) as built:
            built.fit()
        data = built.logger.destinations[0].data
        logged.append({name: [float(x) for _, x in data[name]] for name in data if "metrics/train" in name})
    assert logged[0] == logged[1] != {}
