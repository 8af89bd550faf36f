"""The `Liger` Algorithm in a Composer script. A tiny Llama learns to count; nothing is downloaded."""

import torch
from composer import Trainer
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from liger_lightning.composer import Liger

config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = HuggingFaceModel(LlamaForCausalLM(config), use_logits=True, metrics=[LanguageCrossEntropy()])
rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(64)[:, None] + torch.arange(16)) % 64]
trainer = Trainer(
    algorithms=[Liger()],  # The one line.
    model=model,
    train_dataloader=DataLoader(rows, batch_size=8, shuffle=True),
    optimizers=torch.optim.AdamW(model.parameters(), lr=1e-2),
    max_duration="4ep",
    precision="amp_bf16" if torch.cuda.is_available() else "fp32",
)
trainer.fit()
print(f"final loss {trainer.state.train_metric_values['LanguageCrossEntropy']:.3f}")
