"""This package holds the fused optimizer."""

from ._adamw import AdamW

__all__ = ["AdamW"]

AdamW.__module__ = __name__  # A pickle then names nothing private.
