"""This package holds the fused optimizer."""

from ._adamw import AdamW

__all__ = ["AdamW"]
