"""Callbacks for PyTorch Lightning, under either of its import names."""

from ._liger import Liger
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard"]
