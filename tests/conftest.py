import gc
import os
import tempfile
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    torch.set_num_threads(1)


def _mend_the_interpreters_masks():
    """Triton 3.9's interpreter makes integers of a mask that a scalar has a part in, and then refuses it."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def with_booleans(method, place):
        def mended(self, *args):
            mask = TensorHandle(args[place].data.astype(bool), args[place].dtype)
            return method(self, *args[:place], mask, *args[place + 1 :])

        return mended

    InterpreterBuilder.create_masked_load = with_booleans(InterpreterBuilder.create_masked_load, 1)
    InterpreterBuilder.create_masked_store = with_booleans(InterpreterBuilder.create_masked_store, 2)


if (
    os.environ.get("TRITON_INTERPRET")
    and find_spec("triton")
    and import_module("triton").__version__.startswith("3.9.")
):
    _mend_the_interpreters_masks()


# `train` notes each run there.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp()


def pytest_addoption(parser):
    parser.addoption("--first-of-each-file", action="store_true", help="what `make quick` runs")


def pytest_collection_modifyitems(config, items):
    if config.getoption("first_of_each_file"):
        firsts = {item.path: item for item in reversed(items) if not item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[item for item in items if firsts.get(item.path) is not item])
        items[:] = [item for item in items if firsts.get(item.path) is item]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.backends.cuda.matmul.allow_tf32 = False  # Composer turns it on for the whole process.
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels launched so far, to show that a kernel ran and not the fallback."""
    from liger_lightning.kernels import launch

    names, run = [], launch._run

    def record(kernel, *rest):
        names.append(kernel.fn.__name__)
        run(kernel, *rest)

    monkeypatch.setattr(launch, "_run", record)
    return names


@pytest.fixture
def readouts(monkeypatch):
    """Our own waits for the device so far. torch's debug mode for syncs does not see them."""
    from liger_lightning._compat.transfers import Readout

    waits, wait = [], Readout.tensor
    monkeypatch.setattr(Readout, "tensor", lambda self: waits.append(self) or wait(self))
    return waits


def pytest_collection_finish():
    gc.freeze()  # Otherwise every collection walks the libraries' millions of objects.
