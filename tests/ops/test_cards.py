"""What is asked of cards that lack something."""

import pytest
import torch
import triton

from liger_lightning.ops import _backend, _precision


@pytest.mark.parametrize(("capability", "widens"), [((7, 5), False), ((0, 0), False), ((8, 0), True)])
def test_cublas_widens_only_where_torch_allows_it(capability, widens, monkeypatch):
    monkeypatch.setattr(_precision, "_CUBLAS_WIDENS", True)
    monkeypatch.setattr(_precision, "capability", lambda device: capability)
    assert _precision._widens(torch.ones(1, dtype=torch.float16), torch.float32) == widens


def test_the_triton_that_cannot_multiply_on_sm_120_is_named(monkeypatch):
    multiplies, device = _backend.triton_multiplies.__wrapped__, torch.device("cpu")
    monkeypatch.setattr(_backend, "capability", lambda device: (12, 0))
    monkeypatch.setattr(triton, "__version__", "3.3.0")
    with pytest.warns(UserWarning, match="cu128 build, and then triton==3.3.1"):
        assert not multiplies(device)
    monkeypatch.setattr(triton, "__version__", "3.3.1")
    assert multiplies(device)
