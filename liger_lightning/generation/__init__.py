"""Sampling from a model inside its training process. Only `liger_lightning.generate` is public."""
