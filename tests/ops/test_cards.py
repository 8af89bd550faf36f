"""What is asked of cards that lack something."""

import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from liger_lightning import kernels, ops
from liger_lightning.kernels import toolchain
from liger_lightning.ops import _backend, _precision
from tests.accuracy import DEVICE


@pytest.mark.parametrize(("capability", "widens"), [((7, 5), False), ((0, 0), False), ((8, 0), True)])
def test_cublas_widens_only_where_torch_allows_it(capability, widens, monkeypatch):
    monkeypatch.setattr(_precision, "_CUBLAS_WIDENS", True)
    monkeypatch.setattr(_precision, "capability", lambda device: capability)
    assert _precision.widens(torch.ones(1, dtype=torch.float16), torch.float32) == widens


@pytest.mark.parametrize(
    ("card", "fails", "works"),
    [((12, 0), "3.3.0", "3.4.0"), ((10, 0), "3.4.0", "3.3.1"), ((10, 3), "3.5.1", "3.6.0")],
)
def test_a_triton_that_cannot_multiply_on_blackwell_is_named(card, fails, works, monkeypatch):
    multiplies, device = _backend.triton_multiplies.__wrapped__, torch.device("cpu")
    monkeypatch.setattr(_backend, "capability", lambda device: card)
    monkeypatch.setattr(triton, "__version__", fails)
    with pytest.warns(
        UserWarning, match=f"Triton {fails} .* torch 2.10 .*cu128 build, and then triton==3.3.1"
    ):
        assert not multiplies(device)
    monkeypatch.setattr(triton, "__version__", works)
    assert multiplies(device)


def test_a_torch_without_code_for_blackwell_is_named(monkeypatch):
    monkeypatch.setattr(_backend, "capability", lambda device: (10, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    with pytest.warns(UserWarning, match=r"no code for Blackwell.*CUDA 12.8.*cu128"):
        _backend._triton_runs_on.__wrapped__(torch.device("cuda"))


def fail_to_build(*_):
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_without_a_compiler_auto_takes_pytorch_unless_tritons_cache_serves(no_compiler, monkeypatch):
    runs, active = _backend._triton_runs_on.__wrapped__, SimpleNamespace(get_current_target=fail_to_build)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=active))
    with pytest.warns(UserWarning, match=r"PyTorch runs in place.*apt install build-essential"):
        assert not runs(torch.device("cpu"))
    active.get_current_target = lambda: None
    assert runs(torch.device("cpu"))


def test_a_launch_that_cannot_be_built_says_what_to_install(no_compiler, monkeypatch):
    monkeypatch.setattr(kernels.launch, "_run", fail_to_build)
    with pytest.raises(RuntimeError, match=r"apt install build-essential.*backend='torch'"):
        ops.gelu(torch.ones(4, device=DEVICE), backend="triton")


def test_missing_headers_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(toolchain.sysconfig, "get_config_var", lambda name: str(tmp_path))
    assert f"apt install python3.{sys.version_info.minor}-dev" in toolchain.missing_tools()
    (tmp_path / "Python.h").touch()
    assert toolchain.missing_tools() is None
