"""Each trainer drives our AdamW to the weights that its usual optimizer and clipping reach."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from liger_lightning.optim import AdamW
from tests.accuracy import DEVICE

# A large eps makes the update depend on the gradients' size, so that wrong unscaling or clipping shows.
SETTINGS = {"lr": 0.05, "betas": (0.9, 0.95), "eps": 0.1, "weight_decay": 5e-4}


def problem():
    torch.manual_seed(0)
    return nn.Linear(8, 4), DataLoader(TensorDataset(torch.randn(24, 8), torch.randn(24, 4)), batch_size=4)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning(precision):
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self, net, ours):
            super().__init__()
            self.net, self.ours = net, ours

        def training_step(self, batch, _):
            return nn.functional.mse_loss(self.net(batch[0]).float(), batch[1])

        def configure_optimizers(self):
            if self.ours:
                return AdamW(self.parameters(), **SETTINGS, max_grad_norm=0.5)
            return torch.optim.AdamW(self.parameters(), **SETTINGS)

    def fit(ours):
        net, loader = problem()
        # The first steps overflow at this scale.
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19)
        plugins = [lightning.plugins.MixedPrecision(precision, DEVICE, scaler)] if "16" in precision else []
        settings = {"accelerator": DEVICE, "devices": 1, "max_epochs": 2, "barebones": True}
        plugins.append(LightningEnvironment())
        trainer = lightning.Trainer(**settings, plugins=plugins, gradient_clip_val=None if ours else 0.5)
        trainer.fit(Module(net, ours), loader)
        assert precision == "32-true" or 2**10 < scaler.get_scale() < 2**19
        return net.weight.cpu()

    torch.testing.assert_close(fit(True), fit(False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("amp_fp16", marks=pytest.mark.gpu)])
def test_composer(precision):
    composer = pytest.importorskip("composer")

    class Model(composer.ComposerModel):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, batch):
            return self.net(batch[0])

        def loss(self, outputs, batch):
            return nn.functional.mse_loss(outputs.float(), batch[1])

    def fit(ours):
        net, loader = problem()
        if ours:
            optimizer, algorithms = (
                AdamW(net.parameters(), **SETTINGS, max_grad_norm=0.5, decay="composer"),
                [],
            )
        else:
            optimizer = composer.optim.DecoupledAdamW(net.parameters(), **SETTINGS)
            algorithms = [composer.algorithms.GradientClipping("norm", 0.5)]
        trainer = composer.Trainer(
            model=Model(net),
            train_dataloader=loader,
            optimizers=optimizer,
            algorithms=algorithms,
            schedulers=composer.optim.LinearScheduler(),
            max_duration="1ep",
            precision=precision,
            progress_bar=False,
        )
        trainer.fit()
        trainer.close()
        return net.weight.cpu()

    torch.testing.assert_close(fit(True), fit(False), atol=1e-5 if precision == "fp32" else 1e-4, rtol=0)
