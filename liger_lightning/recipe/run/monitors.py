"""Builds the monitors that a recipe asks for, from either trainer's adapter."""

from types import ModuleType
from typing import Any

from ..config.schema import Callbacks


def build_monitors(callbacks: Callbacks, adapter: ModuleType, pretrained: bool | None) -> list[Any]:
    """Returns the monitors. `pretrained` says whether the first loss should beat chance, if that is known."""
    monitors = []
    # One monitor does the work of both of llm-foundry's, and logs under their names.
    if callbacks.speed_monitor or callbacks.runtime_estimator:
        settings = _given(callbacks.speed_monitor) | _given(callbacks.runtime_estimator)
        monitors.append(adapter.ThroughputMonitor(**settings))
    if callbacks.memory_monitor:
        monitors.append(adapter.MemoryMonitor())
    if callbacks.training_guard:
        monitors.append(adapter.TrainingGuard(**_given(callbacks.training_guard), pretrained=pretrained))
    return monitors


def _given(section: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(section).items() if value is not None} if section else {}
