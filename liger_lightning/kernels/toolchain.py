"""Triton builds its launchers with the machine's C compiler. This module says what is missing for that."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def missing_tools() -> str | None:
    """Returns what to install, or None if a C compiler and Python's headers are both there."""
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        lacks = f"CC={named} names none" if named else "there is none on the PATH"
        return (
            f"Triton needs a C compiler, and {lacks}. Install gcc (`apt install build-essential`, "
            "`dnf install gcc` or `conda install gcc`), or set CC to a compiler."
        )
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return (
            "Triton needs Python's C headers, and Python.h is missing. Install them "
            f"(`apt install python{version}-dev` or `dnf install python{version}-devel`)."
        )
    return None


def build_obstacle() -> str | None:
    """Returns what to install if Triton cannot start. Its cache may hold all that it would build."""
    if (advice := missing_tools()) is None:
        return None
    from triton.runtime import driver

    try:
        driver.active.get_current_target()
    except Exception:  # Each release of Triton fails in its own way.
        return advice
    return None
