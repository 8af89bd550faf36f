"""Imports and runs a dataset's `preprocessing_fn`."""

import contextlib
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..errors import RecipeError, first_line


@dataclass
class Preprocessor:
    """Calls a user's function from a row to a row, with the seed for the random numbers that it draws."""

    function: Callable[[object], object]
    seed: int

    def __call__(self, row: object) -> object:
        try:
            result = self.function(row)
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise RecipeError(f"`preprocessing_fn` raised {problem}. Mend the row or the function.") from None
        return {} if result is None else result


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Makes a user's function draw the same numbers on every rank, and again when a run resumes."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def import_function(name: str, key: str, recipe_folder: Path) -> Callable[..., object]:
    """Returns the function that `module:function` names, which is the value of the recipe's `key`."""
    module_name, _, function_name = name.partition(":")
    # Left in place: the function may import its neighbours when it runs.
    sys.path += [folder for folder in (os.getcwd(), str(recipe_folder)) if folder not in sys.path]
    try:
        return getattr(importlib.import_module(module_name), function_name)
    except Exception as error:  # Importing runs the user's code.
        raise RecipeError(
            f"`{key}: {name}` cannot be imported ({first_line(error)}). Write it as "
            "package.module:function, installed, in the working folder or beside the recipe."
        ) from None
