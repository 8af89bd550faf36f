"""This package reads linear layers: dense, 4-bit and with LoRA."""
