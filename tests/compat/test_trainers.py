"""Each of Composer's and Lightning's private names does what we use it for."""

import inspect

import pytest
import torch

from tests.lightning.modules import batches, finetuner


def test_composer():
    composer = pytest.importorskip("composer")
    from liger_lightning._compat import composer as compat

    closures = []

    class Watched(torch.optim.SGD):
        def step(self, closure):
            closures.append(closure())
            super().step()

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return self.weight * 3

        def loss(self, outputs, batch):
            return outputs

    model, loader = Model(), torch.utils.data.DataLoader(torch.zeros(1, 1))
    settings = {"max_duration": "1ba", "device": "cpu", "progress_bar": False}
    optimizer = Watched(model.parameters())
    trainer = compat.NonBlockingTrainer(
        model=model, optimizers=optimizer, train_dataloader=loader, **settings
    )
    trainer.fit()
    assert closures == [0] and model.weight < 1
    assert compat.device_of(trainer.state) == torch.device("cpu")
    assert "atexit.register(self._close" in inspect.getsource(composer.Engine.__init__)
    compat.drop_exit_hook(trainer)
    trainer.close()
    source = inspect.getsource(composer.distributed.dist_strategy)
    assert f"'{compat.WRAP_MARK}'" in source and f"'{compat.CHECKPOINT_MARK}'" in source


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_composer_logs_and_learns_the_same_with_its_counts_on_the_host(where):
    composer = pytest.importorskip("composer")
    from liger_lightning._compat import composer as compat

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return (self.weight * batch["input_ids"]).square().mean()

        def loss(self, outputs, batch):
            return {"total": outputs}

    def fit(kind, device):
        model, logger = Model(), composer.loggers.InMemoryLogger()
        trainer = kind(
            model=model,
            optimizers=torch.optim.SGD(model.parameters(), lr=0.01),
            train_dataloader=[{"input_ids": torch.arange(3.0 * n).view(3, n)} for n in (1, 2, 3)],
            device_train_microbatch_size=2,
            max_duration="1ep",
            device=device,
            precision="fp32",
            loggers=logger,
            progress_bar=False,
            seed=0,
        )
        trainer.fit()
        trainer.close()
        logged = {name: [value for _, value in series] for name, series in logger.data.items()}
        return compat.syncs_every_step(trainer.state), logged, logger.hyperparameters, model.weight.item()

    syncs, *ours = fit(compat.NonBlockingTrainer, compat.non_blocking_device(torch.device(where)))
    stock_syncs, *theirs = fit(composer.Trainer, "gpu" if where == "cuda" else "cpu")
    assert ours == theirs and len(set(ours[0]["loss/train/total"])) == 3
    assert stock_syncs and not syncs


def test_lightning():
    pl = pytest.importorskip("lightning.pytorch")
    from liger_lightning._compat import lightning as compat

    seen = []

    class Watch(pl.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            due = compat.publish_metrics(trainer, {"ours": torch.tensor(2.0)}, {"bar": 1.0})
            plain = compat.plain_optimizer(module.optimizers())
            seen.append(
                (trainer.global_step, compat.loggers_step(trainer), due, plain is trainer.optimizers[0])
            )

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=7, log_every_n_steps=1, accelerator="cpu", callbacks=[Watch()], **quiet)
    compat.set_steps_done(trainer, 6)
    trainer.fit(finetuner(pl)(), batches())
    assert seen == [(6, 6, True, True)]
    assert trainer.callback_metrics["ours"] == trainer.logged_metrics["ours"] == 2
    assert trainer.progress_bar_metrics["bar"] == 1
    assert "self._setup_model(" in inspect.getsource(pl.strategies.FSDPStrategy.setup)
