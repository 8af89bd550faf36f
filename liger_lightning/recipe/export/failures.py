"""Turns whatever goes wrong in an export into one message."""

import contextlib
from collections.abc import Iterator

from ..errors import RecipeError, first_line


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns any error into a `RecipeError`. A full disk, transformers and peft raise many types."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"{type(error).__name__}: {first_line(error)}") from error
