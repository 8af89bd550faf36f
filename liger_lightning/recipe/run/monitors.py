"""Builds the monitors that a recipe asks for, from either trainer's adapter."""

from types import ModuleType

from ...monitor.callbacks import Monitor
from ..config.parse import Section
from ..config.schema import Callbacks
from ..config.values import Off


def build_monitors(callbacks: Callbacks, adapter: ModuleType, pretrained: bool | None) -> list[Monitor]:
    """Returns the monitors. `pretrained` says whether the first loss should beat chance, if that is known."""
    monitors = []
    # One monitor does the work of both of llm-foundry's, and logs under their names.
    if callbacks.speed_monitor or callbacks.runtime_estimator:
        settings = _given(callbacks.speed_monitor) | _given(callbacks.runtime_estimator)
        monitors.append(adapter.ThroughputMonitor(**settings))
    if callbacks.memory_monitor:
        monitors.append(adapter.MemoryMonitor())
    if callbacks.training_guard:
        monitors.append(
            adapter.TrainingGuard(**{"pretrained": pretrained} | _given(callbacks.training_guard))
        )
    return monitors


def _given(section: Section | Off) -> dict[str, object]:
    return {key: value for key, value in vars(section).items() if value is not None} if section else {}
