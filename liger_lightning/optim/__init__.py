"""The fused optimizer."""

from ._adamw import AdamW

__all__ = ["AdamW"]
