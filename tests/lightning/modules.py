"""A LightningModule as users write it, for either namespace."""

import torch
from torch.utils.data import DataLoader

from tests.models import batch, tiny


def batches(count=3):
    torch.manual_seed(1)
    rows = [batch((12, 4 + number, 9)) for number in range(count)]
    return DataLoader([{name: x.cpu() for name, x in row.items()} for row in rows], batch_size=None)


def finetuner(namespace):
    class Finetuner(namespace.LightningModule):
        def __init__(self, late: bool = False):
            super().__init__()
            self.model, self.losses, self.lazy = None, [], []
            if not late:
                self.configure_model()

        def configure_model(self):
            if self.model is None:
                torch.manual_seed(0)
                self.model = tiny().cpu()

        def training_step(self, inputs, index):
            output = self.model(**inputs)
            self.losses.append(output.loss.item())
            self.lazy.append(type(output.logits) is not torch.Tensor and output.logits.built is None)
            return output.loss

        validation_step = test_step = training_step

        def train_dataloader(self):
            return batches()

        val_dataloader = test_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Finetuner
