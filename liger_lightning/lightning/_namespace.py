"""Defines one Callback class for both of Lightning's namespaces.

`lightning.pytorch` and `pytorch_lightning` are separate copies of the same code, and LightningCLI rejects a
callback of the other one. A class that inherits from both is at home in either.
"""

import importlib
import importlib.util

from .._compat.extras import install_command

_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _installed_callbacks() -> list[type]:
    installed = [name for name in _NAMESPACES if importlib.util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ImportError(
            f"liger_lightning.lightning needs PyTorch Lightning. Run: {install_command('lightning')}"
        )
    return [importlib.import_module(name).Callback for name in installed]


_BASES = _installed_callbacks()


class Callback(*_BASES):  # type: ignore[misc]
    """This is a callback of every installed namespace."""
