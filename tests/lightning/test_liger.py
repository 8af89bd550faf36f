import importlib
import sys

import pytest
import torch

from liger_lightning.ops import _norm
from liger_lightning.rewrite.verify import VerificationError
from tests.accumulating import added as added
from tests.accuracy import DEVICE
from tests.lightning.modules import finetuner
from tests.models import assert_same, tiny

L = pytest.importorskip("lightning.pytorch")
from liger_lightning import Liger  # noqa: E402

NAMESPACES = ["lightning.pytorch", "pytorch_lightning"]
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
SETTINGS = QUIET | {"max_epochs": 1, "accelerator": DEVICE, "devices": 1}


def run(module, *callbacks, stage="fit", namespace=L, **settings):
    getattr(namespace.Trainer(callbacks=list(callbacks), **SETTINGS | settings), stage)(module)
    return module


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("late", [False, True], ids=["built in __init__", "built in configure_model"])
@pytest.mark.parametrize("name", NAMESPACES)
def test_fit_is_the_same_and_reports_once(name, late, capsys, added):
    namespace, liger = importlib.import_module(name), Liger()
    reference = run(finetuner(namespace)(late), namespace=namespace, accumulate_grad_batches=2)
    fused = run(finetuner(namespace)(late), liger, namespace=namespace, accumulate_grad_batches=2)
    assert fused.losses == pytest.approx(reference.losses, rel=1e-5)
    assert_same(fused.state_dict(), reference.state_dict())
    assert all(fused.lazy) and liger.report.fused["block"] == 2 and len(set(added)) == 15
    assert liger.report.backend == ("triton" if DEVICE == "cuda" else "torch")
    # On a GPU, a note on graphs joins the report later.
    assert capsys.readouterr().out.count(str(liger.report).partition("\n  note     No CUDA")[0]) == 1


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_with_no_fit(stage):
    reference, fused = run(finetuner(L)(True), stage=stage), run(finetuner(L)(True), Liger(), stage=stage)
    assert fused.losses == pytest.approx(reference.losses, rel=1e-5)
    assert fused.lazy == [True] * 3


def test_one_callback_serves_a_second_model():
    liger = Liger()
    assert all(all(run(finetuner(L)(), liger).lazy) for _ in range(2))


def test_verify_leaves_every_gradient_under_autocast():
    """With no sanity check, verify runs inside the first training step's autocast region."""
    module = finetuner(L)()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    run(module, Liger(block=False), precision="bf16-mixed", num_sanity_val_steps=0, max_steps=1)
    assert not any(torch.equal(value.cpu(), before[name]) for name, value in module.state_dict().items())


def test_verify_stops_a_wrong_kernel_before_any_update(monkeypatch):
    class Sabotage(L.Callback):
        def on_train_start(self, *_):
            right = _norm.definition
            monkeypatch.setattr(_norm, "definition", lambda *args: 1.2 * right(*args))

    module = finetuner(L)()
    with pytest.raises(VerificationError, match="away from the original's"):
        run(module, Liger(backend="torch"), Sabotage(), num_sanity_val_steps=0)
    assert module.losses == []
    monkeypatch.undo()
    assert run(module, Liger(backend="torch", verify=False), Sabotage(), num_sanity_val_steps=0).losses


def test_verify_gives_way_to_a_model_that_needs_more_than_tokens():
    class Picky(type(tiny())):
        def forward(self, input_ids, attention_mask, labels, image, **options):
            return super().forward(input_ids, attention_mask, labels=labels, **options)

    class WithImages(finetuner(L)):
        def training_step(self, inputs, index):
            return super().training_step(inputs | {"image": None}, index)

    module = WithImages()
    module.model = Picky(module.model.config)
    with pytest.warns(UserWarning, match="verify was skipped"):
        assert run(module, Liger(), limit_val_batches=0).lazy == [True] * 3


def test_a_model_left_in_eval_mode_is_fused_with_a_warning():
    module = finetuner(L)()
    module.model.eval()
    with pytest.warns(UserWarning, match="trained in eval mode"):
        assert all(run(module, Liger()).lazy)


def test_a_loss_computed_outside_the_model_is_warned_of_once():
    class Outside(finetuner(L)):
        def training_step(self, inputs, index):
            return self.model(inputs["input_ids"]).logits.square().mean()

    with pytest.warns(UserWarning) as caught:
        run(Outside(), Liger())
    assert sum("the fused loss never ran" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("name", NAMESPACES)
def test_lightning_cli(name, monkeypatch):
    pytest.importorskip("jsonargparse")
    cli = importlib.import_module(f"{name}.cli")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    callback = {
        "class_path": "liger_lightning.lightning.Liger",
        "init_args": {"recompute": "mlp", "loss": False},
    }
    config = {"fit": {"trainer": SETTINGS | {"callbacks": [callback]}}}
    done = cli.LightningCLI(finetuner(importlib.import_module(name)), args=config, save_config_callback=None)
    (liger,) = (callback for callback in done.trainer.callbacks if isinstance(callback, Liger))
    assert "block" in liger.report.fused and "loss" not in liger.report.fused


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(TypeError, match="Did you mean 'unpad'"):
        Liger(un_pad=False)
