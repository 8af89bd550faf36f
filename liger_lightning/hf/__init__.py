"""Provides the `Liger` callback and the monitors for transformers' Trainer, and trainers built on it."""

from ._liger import Liger
from ._liger import _lay_out_for_trl as _lay_out_for_trl  # Stored pickles name this hook here.
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard"]
