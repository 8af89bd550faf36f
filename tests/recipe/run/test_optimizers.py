from types import SimpleNamespace

import pytest
import torch

from liger_lightning.recipe.config.schema import Optimizer
from liger_lightning.recipe.run.optimizers import Lion, build_optimizer
from tests.recipe.support import weights


def test_lion_takes_the_steps_worked_out_on_paper():
    weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    lion = Lion([weight], lr=0.1, betas=(0.5, 0.9), weight_decay=0.5, max_grad_norm=5.0)
    norms = []
    lion._after_norm = (norms.append,)
    weight.grad = torch.tensor([6.0, -8.0])  # Clipped to (3, -4); the momentum becomes (0.3, -0.4).
    lion.step()
    assert norms == [10]
    assert weight.tolist() == pytest.approx([0.4, 1.1])
    lion.param_groups[0]["lr"] = 0.05
    weight.grad = torch.tensor([-0.2, 0.5])  # Its mean with the momentum is (0.05, 0.05).
    lion.step()
    assert weight.tolist() == pytest.approx([0.4 * 0.75 - 0.05, 1.1 * 0.75 - 0.05])


@pytest.mark.parametrize(("name", "left"), [("decoupled_adamw", 0.9), ("adamw", 0.999), ("adafactor", 0.999)])
def test_weight_decay_means_what_it_means_in_llm_foundry(work, name, left):
    recipe = work.plan(f"optimizer={{name: {name}, lr: 0.01, weight_decay: 0.1}}").recipe
    model = torch.nn.LayerNorm(1, bias=False)
    model.weight.grad = torch.zeros(1)
    build_optimizer(recipe.optimizer, recipe.algorithms.gradient_clipping, model).step()
    assert model.weight.item() == pytest.approx(left)


def test_rates_worked_out_on_paper(work):
    scheduler = "scheduler={name: linear_decay_with_warmup, t_warmup: 0.25dur, alpha_f: 0.4}"
    schedule = work.plan(scheduler, "optimizer.lr=1", "max_duration=1ep").schedule
    rates = [schedule.learning_rate(step) for step in range(1, schedule.steps + 1)]
    assert rates == pytest.approx([0, 0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5])


@pytest.mark.parametrize(
    ("name", "theirs", "settings"),
    [
        ("cosine_with_warmup", "CosineAnnealingWithWarmup", {"t_warmup": "5ba", "alpha_f": 0.1}),
        ("cosine_with_warmup", "CosineAnnealingWithWarmup", {"t_warmup": "0.1dur", "t_max": "30ba"}),
        ("linear_decay_with_warmup", "LinearWithWarmup", {"t_warmup": "3ba", "alpha_f": 0.2}),
        ("constant_with_warmup", "ConstantWithWarmup", {"t_warmup": "4ba"}),
    ],
)
def test_rates_equal_composers(work, name, theirs, settings):
    composer = pytest.importorskip("composer")
    overrides = [f"scheduler.{key}={value}" for key, value in {"name": name, **settings}.items()]
    schedule = work.plan("scheduler=null", *overrides, "optimizer.lr=1", "max_duration=24ba").schedule
    scheduler = getattr(composer.optim, f"{theirs}Scheduler")(**settings)
    for done in range(24):
        duration, now = composer.Time.from_timestring("24ba"), composer.Timestamp(batch=done)
        state = SimpleNamespace(max_duration=duration, timestamp=now, dataloader_len=8)
        assert schedule.learning_rate(done + 1) == pytest.approx(scheduler(state), abs=1e-12)


@pytest.mark.parametrize("name", ["decoupled_adamw", "adamw", "decoupled_lionw", "adafactor"])
def test_updates_far_under_a_bf16_weights_spacing_add_up(name):
    """With a constant gradient each optimizer steps by its rate, here 1/40 of the gap below 1."""
    model, steps = torch.nn.LayerNorm(4096, bias=False, dtype=torch.bfloat16), []
    optimizer = build_optimizer(Optimizer(name=name, lr=1e-4), False, model, steps.__len__)
    optimizer.register_step_post_hook(lambda *_: steps.append(None))
    for _ in range(50):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    assert len(steps) == 50 and model.weight.dtype == torch.bfloat16
    assert 1 - model.weight.double().mean().item() == pytest.approx(50e-4, rel=0.05)


@pytest.mark.parametrize("name", ["decoupled_lionw", "adafactor"])
def test_bf16_weights_resume_bit_for_bit(work, trainer, name):
    settings = [f"optimizer.name={name}", "model.master_weights_dtype=bf16", f"trainer={trainer}"]
    straight = work.train(*settings, "save_interval=1ba")
    resumed = work.train(*settings, f"load_path={straight}/checkpoints/ba1.pt")
    torch.testing.assert_close(weights(resumed), weights(straight), rtol=0, atol=0)
