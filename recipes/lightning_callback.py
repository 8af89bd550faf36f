"""The `Liger` callback in a Lightning script. A tiny Llama learns to count; nothing is downloaded."""

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from liger_lightning.lightning import Liger


class Finetune(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        config = LlamaConfig(
            vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
        )
        self.model = LlamaForCausalLM(config)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(64)[:, None] + torch.arange(16)) % 64]
trainer = lightning.Trainer(
    callbacks=[Liger()],  # The one line.
    max_epochs=4,
    devices=1,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Finetune(), DataLoader(rows, batch_size=8, shuffle=True))
print(f"final loss {trainer.callback_metrics['loss']:.3f}")
