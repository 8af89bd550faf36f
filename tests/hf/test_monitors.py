"""The monitors under transformers' Trainer."""

import math

import pytest
import torch
import transformers

from liger_lightning.hf import Liger, MemoryMonitor, ThroughputMonitor, TrainingGuard
from tests.monitor.harness import padded_batch, tiny_llama, weights

pytest.importorskip("accelerate")


def build(folder, *callbacks, bad_step=None, steps=4):
    """A step has two microbatches of two rows, each with 10 real tokens in 16 slots and 7 targets."""
    torch.manual_seed(0)
    model, rows = tiny_llama(), [{name: x[0] for name, x in padded_batch().items()} for _ in range(16)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": steps}
    settings |= {"logging_steps": 1, "save_steps": 2, "lr_scheduler_type": "constant", "report_to": []}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=not torch.cuda.is_available(), eval_strategy="steps", eval_steps=2, **settings
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:2], callbacks=list(callbacks)
    )
    model.model.norm.weight.register_hook(
        lambda gradient: gradient * math.nan if trainer.state.global_step + 1 == bad_step else gradient
    )
    return trainer


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def test_they_count_change_nothing_and_carry_on_after_a_resume(tmp_path):
    (plain := build(tmp_path / "plain")).train()
    build(tmp_path, ThroughputMonitor(), MemoryMonitor(), TrainingGuard(), steps=2).train()
    trainer = build(tmp_path, ThroughputMonitor(gpu_flops_available=1e12), MemoryMonitor(), TrainingGuard())
    trainer.train(resume_from_checkpoint=True)
    assert torch.equal(weights(trainer.model), weights(plain.model))
    for name, each in (("real", 40), ("padding", 24), ("supervised", 28)):
        assert logged(trainer, f"tokens/{name}") == [each * step for step in (1, 2, 3, 4)]
    assert logged(trainer, "memory/weights_mem")[-1] == pytest.approx(
        plain.model.get_memory_footprint() / 1e9
    )
    assert logged(trainer, "throughput/device/mfu")[-1] > 0
    assert not {"training_step", "log"} & vars(trainer).keys()


def test_the_guard_stops_before_a_bad_update_and_names_its_cause(tmp_path):
    (sound := build(tmp_path, Liger(verify=False), steps=2)).train()
    trainer = build(tmp_path, Liger(verify=False), TrainingGuard(), bad_step=3)
    with pytest.raises(RuntimeError, match=r"At step 3.*not finite in model\.norm\.weight\. The update"):
        trainer.train()
    assert torch.equal(weights(trainer.model), weights(sound.model))


def test_the_guard_skips_as_many_steps_as_it_may(tmp_path):
    trainer = build(tmp_path, TrainingGuard(max_skipped_steps=1), bad_step=3)
    with pytest.warns(UserWarning, match="At step 3"):
        trainer.train()
    assert logged(trainer, "guard/skipped_steps") == [0, 0, 1, 1] and weights(trainer.model).isfinite().all()
