"""Provides the `Liger` callback and the monitors for transformers' Trainer, and trainers built on it."""

from ._liger import Liger, lay_out_for_trl
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard"]

_lay_out_for_trl = lay_out_for_trl  # Pickles of formats 1 and 2 name the hook so.
