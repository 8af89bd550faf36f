"""Provides the `Liger` algorithm and the monitors for Composer."""

from importlib.util import find_spec

from .._compat.extras import install_command

if find_spec("composer") is None:
    raise ImportError(f"liger_lightning.composer needs Composer. Run: {install_command('composer')}")

from ._liger import Liger
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard"]
