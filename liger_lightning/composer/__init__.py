"""The `Liger` algorithm and the monitors, for Composer."""

from importlib.util import find_spec

if find_spec("composer") is None:
    raise ImportError(
        'liger_lightning.composer needs Composer. In the checkout, run: pip install ".[composer]"'
    )

from ._liger import Liger
from ._monitors import MemoryMonitor, ThroughputMonitor, TrainingGuard

__all__ = ["Liger", "MemoryMonitor", "ThroughputMonitor", "TrainingGuard"]
