"""What only one of the trainers can do."""

import importlib
import math
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from liger_lightning.monitor.guard import NonFiniteError
from liger_lightning.optim import AdamW
from tests.monitor.harness import Bigram, Fit, batch, monitors, padded_batch, plain_loss, tiny_llama, weights

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_cli_builds_them_in_either_namespace(namespace, monkeypatch):
    pl = pytest.importorskip(namespace)
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["train.py"])
    module = importlib.import_module(f"{namespace}.demos.boring_classes").BoringModel
    path = monitors("lightning").__name__
    callbacks = [
        {"class_path": f"{path}.ThroughputMonitor", "init_args": {"flat_names": True}},
        {"class_path": f"{path}.TrainingGuard", "init_args": {"max_skipped_steps": 1}},
        {"class_path": f"{path}.MemoryMonitor"},
    ]
    settings = {"trainer": {"callbacks": callbacks, "max_steps": 3, **QUIET}}
    cli = importlib.import_module(f"{namespace}.cli").LightningCLI(
        module, args=settings, run=False, save_config_callback=None
    )

    cli.trainer.fit(cli.model)

    assert isinstance(cli.trainer, pl.Trainer)
    assert {
        "step_time_sec",
        "guard/skipped_steps",
        "memory/weights_mem",
    } <= cli.trainer.callback_metrics.keys()
    # A spawned strategy pickles them, before a fit and after one.
    assert len(pickle.loads(pickle.dumps(cli.trainer.callbacks))) == len(cli.trainer.callbacks)


def test_lightning_with_manual_optimization_and_logged_terms():
    pl = pytest.importorskip("lightning.pytorch")
    seen = []

    class TwoModels(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.models = torch.nn.ModuleList([Bigram(), Bigram()])

        def training_step(self, batch, index):
            seen.append(weights(self.models[1]))
            for number, (model, optimizer) in enumerate(zip(self.models, self.optimizers(), strict=True)):
                loss = plain_loss(model, batch) * (math.nan if (index, number) == (2, 1) else 1)
                self.log(f"term{number}", loss)
                self.manual_backward(loss)
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [AdamW(model.parameters(), max_grad_norm=1.0) for model in self.models]

    module, classes = TwoModels(), monitors("lightning")
    trainer = pl.Trainer(
        callbacks=[classes.ThroughputMonitor(), classes.TrainingGuard()], max_epochs=1, **QUIET
    )
    with pytest.raises(
        NonFiniteError, match=r"step 6, .*not finite: 'term1'; .* in models\.1\.embed\.weight"
    ):
        trainer.fit(module, DataLoader([batch()] * 4, batch_size=None))

    assert torch.equal(weights(module.models[1]), seen[2]) and not torch.equal(seen[1], seen[2])
    assert trainer.callback_metrics["tokens/real"] == 3 * 16


def test_lightning_logs_on_its_own_interval():
    pl = pytest.importorskip("lightning.pytorch")

    class EveryThird(pl.Callback):
        def setup(self, trainer, *_, **__):
            trainer.log_every_n_steps = 3

    fit = Fit(
        Bigram(), [batch()] * 7, [EveryThird(), monitors("lightning").ThroughputMonitor()], accumulate=2
    )
    assert {step: row["tokens/real"] for step, row in fit.run("lightning").logged.items()} == {3: 48, 6: 96}


def test_composer_retrying_a_smaller_microbatch_counts_tokens_once():
    composer = pytest.importorskip("composer")
    sizes = []

    class Automatic(composer.Callback):
        def fit_start(self, state, logger):
            state.auto_microbatching = True  # The Trainer's argument is refused on a CPU.

    def loss(model, batch):
        sizes.append(len(batch["input_ids"]))
        if sizes[-1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plain_loss(model, batch)

    classes = monitors("composer")
    callbacks = [Automatic(), classes.MemoryMonitor(), classes.ThroughputMonitor(), classes.TrainingGuard()]
    fit = Fit(Bigram(), [batch(8)] * 2, callbacks, loss).run("composer")

    assert sizes[:3] == [8, 4, 2] and fit.series("tokens/real") == [64, 128]


def test_composer_refuses_two_of_a_kind():
    pytest.importorskip("composer")
    with pytest.raises(ValueError, match="2 guard callbacks"):
        Fit(Bigram(), [batch()], [monitors("composer").TrainingGuard() for _ in range(2)]).run("composer")


def test_lightning_steps_that_return_lazy_logits_do_not_build_them():
    pl = pytest.importorskip("lightning.pytorch")
    classes = monitors("lightning")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny_llama()

        def training_step(self, batch, index):
            return self.model(**batch)  # Its logits raise if they are built after the update.

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = [
        classes.Liger(),
        classes.ThroughputMonitor(),
        classes.MemoryMonitor(),
        classes.TrainingGuard(),
    ]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, **QUIET)
    trainer.fit(Module(), DataLoader([padded_batch(real=10)] * 3, batch_size=None))

    assert callbacks[0].report.fused["loss"] == 1 and trainer.callback_metrics["tokens/real"] == 30
