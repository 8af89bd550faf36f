"""Linear layers: dense, 4-bit and with LoRA."""
