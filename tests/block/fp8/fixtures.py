import pytest

from liger_lightning.ops import _fp8
from liger_lightning.rewrite.runtime.fp8 import choice


@pytest.fixture
def any_size(monkeypatch):
    """A GPU then takes the small products too, as a CPU does."""
    monkeypatch.setattr(choice, "LEAST_TOKENS", 0)
    monkeypatch.setattr(choice, "LEAST_WIDTH", 0)


@pytest.fixture
def exact_sums(monkeypatch, any_size):
    """A GPU then sums FP8 products in fp32, as a CPU does, so that a model can be compared closely."""

    def scaled_mm(a, b, scales, bias, dtype, fast):
        y = a.float() @ b.float() * scales[0] * scales[1]
        return (y if bias is None else y + bias).to(dtype)

    monkeypatch.setattr(_fp8, "scaled_mm", scaled_mm)
