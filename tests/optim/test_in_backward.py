"""AdamW(in_backward=True) takes the ordinary step, bit for bit, or refuses before a weight moves."""

import copy
import gc
import math
import pickle
import threading
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from liger_lightning import apply
from liger_lightning._compat.loops import running_loop
from liger_lightning.monitor.guard import NonFiniteError
from liger_lightning.optim import AdamW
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
        param.register_hook(lambda _: alive.append(sum(x.grad is not None for x in params)))
    for inputs in batches:
        model(**inputs).loss.backward()
        assert all(x.grad is None for x in params) == optimizer.in_backward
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

    model = assert_as_ordinary(make, [batch(), batch((5, 9)), batch()], state_bits=bits)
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


@pytest.mark.parametrize(
    ("backward", "mend"),
    [
        (lambda net: (s := torch.amp.GradScaler(DEVICE)).scale(net(net.x).sum()).backward() or s, "bf16"),
        (lambda net: net(net.x).sum().backward(retain_graph=True), "Sum the losses"),
        (lambda net: checkpoint(net, net.x, use_reentrant=True).sum().backward(), "use_reentrant=False"),
    ],
)
def test_a_loop_that_cannot_be_exact_is_refused_before_a_weight_moves(net, backward, mend):
    optimizer = AdamW(net.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match=f"{mend}.*in_backward=False"):
        backward(net)
    assert torch.equal(weights(net), net.start) and not optimizer.state


def test_clipping_is_refused_or_named(net):
    with pytest.raises(ValueError, match="cannot clip"):
        AdamW(net.parameters(), max_grad_norm=1.0, in_backward=True)
    optimizer = AdamW(net.parameters(), in_backward=True)
    with pytest.warns(UserWarning, match="clipping finds no gradient"):
        net(net.x).sum().backward()
    assert nn.utils.clip_grad_norm_(net.parameters(), 1.0) == 0 and optimizer.state


def test_what_shows_only_later_stops_the_loop(net):
    optimizer = AdamW(net.parameters(), in_backward=True)
    (net(net.x).sum() * 0.5).backward()
    once = weights(net)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        net(net.x).sum().backward()
    assert torch.equal(weights(net), once)
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(RuntimeError, match="Change them before"):
        optimizer.step()
    net(net.x).sum().backward()
    net[0].bias.grad = torch.ones_like(net[0].bias)
    with pytest.raises(RuntimeError, match="too late"):
        optimizer.step()
    scaler = torch.amp.GradScaler(DEVICE)
    scaler.scale(net(net.x)).sum().backward()
    with pytest.raises(RuntimeError, match="scaled gradients"):
        scaler.step(optimizer)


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


def test_the_loop_is_seen_from_another_thread(net):
    """That is where a GPU's hooks run."""
    found = []

    def hook(_):
        (thread := threading.Thread(target=lambda: found.append(running_loop()))).start()
        thread.join()

    net.x.register_hook(hook)
    (net(net.x).sum() * 2).backward(retain_graph=True)
    assert found[0].keeps_graph and found[0].loss_is_a_product


def early(parameters):
    return AdamW(parameters, 1e-2, in_backward=True)


@trainers
def test_each_trainer_takes_the_ordinary_steps_with_no_false_alarm(trainer):
    model, batches, results = harness.tiny_llama(), [harness.batch() for _ in range(8)], []
    for optimizer in (early, lambda parameters: AdamW(parameters, 1e-2)):
        guard = monitors(trainer).TrainingGuard()
        warm_up = lambda step: min(step / 3, 1)  # noqa: E731
        fit = Fit(copy.deepcopy(model), batches, [guard], optimizer=optimizer, schedule=warm_up).run(trainer)
        assert not guard.findings
        results.append(weights(fit.model))
    assert torch.equal(*results) and not torch.equal(results[0], weights(model))


@pytest.mark.parametrize(("setting", "what"), [({"accumulate": 2}, "accumulate"), ({"clip": 1.0}, "clip")])
@trainers
def test_a_trainers_setting_is_refused_before_a_weight_moves(trainer, setting, what):
    start = weights(model := Bigram())
    with pytest.raises(RuntimeError, match=f"cannot {what}, as"):
        Fit(model, [harness.batch()], [], optimizer=early, **setting).run(trainer)
    assert torch.equal(weights(model), start)


@pytest.mark.parametrize("setting", ["max_grad_norm", "gradient_accumulation_steps"])
def test_so_is_one_of_transformers_trainer(tmp_path, setting):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    start, rows = weights(model := harness.tiny_llama()), [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
    arguments = TrainingArguments(tmp_path, report_to=[], **{"max_grad_norm": 0, setting: 2})
    with pytest.raises(RuntimeError, match=setting):
        Trainer(model, arguments, train_dataset=rows, optimizers=(early(model.parameters()), None)).train()
    assert torch.equal(weights(model), start)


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


def test_composers_train_metrics_are_those_of_the_ordinary_step():
    pytest.importorskip("composer")
    from liger_lightning.composer import Liger
    from tests.composer import test_liger

    logged = []
    for in_backward in (True, False):
        built = test_liger.trainer(
            Liger(), metrics=test_liger.usual_metrics(), device_train_microbatch_size=4
        )
        built.state.optimizers = AdamW(built.state.model.parameters(), 0.01, in_backward=in_backward)
        built.fit()
        data = built.logger.destinations[0].data
        logged.append({name: [float(x) for _, x in data[name]] for name in data if "metrics/train" in name})
        built.close()
    assert logged[0] == logged[1] != {}
