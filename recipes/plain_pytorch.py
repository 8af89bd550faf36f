"""`apply` in a plain PyTorch loop. A tiny Llama learns to count; nothing is downloaded."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import liger_lightning
from liger_lightning.optim import AdamW

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config).to(device)

print(liger_lightning.apply(model))  # The one line.

optimizer = AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
for _ in range(32):
    ids = (torch.randint(64, (8, 1), device=device) + torch.arange(16, device=device)) % 64
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss {loss.item():.3f}")
