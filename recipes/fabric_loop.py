"""`apply` under Lightning Fabric, which has no callback hooks. A tiny Llama learns to count."""

import torch
from lightning.fabric import Fabric
from transformers import LlamaConfig, LlamaForCausalLM

import liger_lightning

fabric = Fabric(devices=1, precision="bf16-mixed")
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

fabric.print(liger_lightning.apply(model))  # The one line.

for _ in range(32):
    ids = fabric.to_device((torch.randint(64, (8, 1)) + torch.arange(16)) % 64)
    loss = model(input_ids=ids, labels=ids).loss
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss {loss.item():.3f}")
