"""Warnings that learning cannot be happening, and silence where it is."""

import functools

import pytest
import torch

from liger_lightning.optim import AdamW
from tests.monitor.harness import Bigram, Fit, batch, monitors, plain_loss, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:TrainingGuard")


def findings(trainer, model, batches=None, pretrained=None, **options):
    guard = monitors(trainer).TrainingGuard(pretrained=pretrained)
    Fit(model, batches or [batch() for _ in range(8)], [guard], **options).run(trainer)
    return {finding["kind"]: finding for finding in guard.findings}


def adam(lr):
    return functools.partial(torch.optim.AdamW, lr=lr)


def test_healthy_runs_have_no_findings(trainer):
    assert findings(trainer, tiny_llama(), optimizer=adam(1e-6), epochs=2, max_steps=11) == {}
    assert findings(trainer, tiny_llama().bfloat16(), optimizer=adam(3e-4)) == {}
    assert findings(trainer, tiny_llama(), optimizer=functools.partial(AdamW, max_grad_norm=1.0)) == {}


def test_lora_under_a_warm_up_has_no_findings(trainer):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, target_modules="all-linear"))
    assert findings(trainer, model, schedule=lambda step: min(step / 4, 1)) == {}


@pytest.mark.parametrize("steps", [1, 8])
def test_a_parameter_without_a_gradient(trainer, steps):
    model = Bigram()
    model.mix.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())

    with pytest.warns(UserWarning, match=r"get no gradient: model\.embed\.weight\. "):
        found = findings(trainer, model, [batch()] * steps)
    assert [(kind, finding["step"]) for kind, finding in found.items()] == [("no_gradient", min(steps, 5))]


def test_a_gradient_that_is_always_zero(trainer):
    model = Bigram()
    model.mix.bias.register_hook(torch.zeros_like)
    assert "gradient: model.mix.bias. " in findings(trainer, model)["no_gradient"]["message"]


def test_a_parameter_missing_from_the_optimizer(trainer):
    model = Bigram()
    model.embed.requires_grad_(False)
    found = findings(trainer, model, optimizer=lambda _: torch.optim.AdamW(model.head.parameters()))

    assert list(found) == ["not_in_optimizer"]
    assert "optimizer: model.mix.weight, model.mix.bias. " in found["not_in_optimizer"]["message"]


def test_bf16_weights_with_too_small_a_rate(trainer):
    found = findings(trainer, tiny_llama().bfloat16(), optimizer=adam(1e-6))
    assert list(found) == ["not_moving"]
    assert "rounded away in torch.bfloat16" in found["not_moving"]["message"]


def test_a_small_rate_is_judged_only_after_the_warm_up(trainer):
    model = tiny_llama().bfloat16()
    assert (
        findings(trainer, model, optimizer=adam(1e-3), schedule=lambda step: min(10.0 ** (step - 5), 1)) == {}
    )


def test_a_group_whose_rate_is_zero(trainer):
    model = Bigram()
    groups = [
        {"params": [*model.embed.parameters(), *model.head.parameters()]},
        {"params": model.mix.parameters(), "lr": 0.0},
    ]
    found = findings(trainer, model, optimizer=lambda _: torch.optim.AdamW(groups))
    assert ": model.mix.weight, model.mix.bias. Check the learning rate" in found["not_moving"]["message"]


def test_a_pretrained_model_that_starts_at_chance(trainer, tmp_path):
    model, text = tiny_llama(), batch()
    load = functools.partial(type(model).from_pretrained, tmp_path)
    model.save_pretrained(tmp_path)
    assert findings(trainer, load(), [text], accumulate=2)["random_first_loss"]["step"] == 1
    assert findings(trainer, load(), [text], pretrained=False) == {}

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        plain_loss(model, text).backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    assert findings(trainer, load(), [text], accumulate=2) == {}


def test_batches_with_no_supervised_token_are_counted(trainer):
    batches = [batch() for _ in range(4)]
    batches[1]["labels"][:, 1:] = -100  # The first label is no token's target.
    batches[3]["labels"][0] = -100
    guard = monitors(trainer).TrainingGuard()

    fit = Fit(Bigram(), batches, [guard], accumulate=2).run(trainer)

    assert fit.series("guard/unsupervised_batches") == [0, 2, 2, 3]
    assert [(finding["step"], finding["kind"]) for finding in guard.findings] == [(2, "no_supervised_tokens")]


def test_an_epoch_that_ends_early(trainer):
    found = findings(trainer, Bigram(), [batch()] * 3, claimed_steps=20, epochs=2)
    assert found["short_epoch"]["step"] == 3
    assert "after 3 of its 20 planned" in found["short_epoch"]["message"]
