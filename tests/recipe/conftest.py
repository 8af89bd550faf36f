import importlib.util
import sys

import pytest
import torch

from liger_lightning.recipe.ranks import Ranks
from tests.recipe.support import Workspace, save_tiny_model


@pytest.fixture(params=["composer", "lightning"])
def trainer(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return request.param


@pytest.fixture
def work(tmp_path, monkeypatch, capsys, request):
    """A folder of its own to run recipes in. Only tests marked `gpu` use the GPU."""
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("sys.path", sys.path[:])
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 1, 1, torch.device("cpu")))
    return Workspace(tmp_path, capsys)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny "pretrained" Llama, with its tokenizer."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")
