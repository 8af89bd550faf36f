"""Provides callbacks and a sharding strategy for PyTorch Lightning, under either of its import names."""

from ._liger import Liger
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard
from ._strategies import fsdp_strategy

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard", "fsdp_strategy"]
