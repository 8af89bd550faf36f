"""The private name behind `all-linear` does what we use it for."""

import pytest

from liger_lightning._compat.peft import refuses_lora
from tests.models import tiny


def test_what_peft_refuses():
    peft = pytest.importorskip("peft", minversion="0.18")
    model = tiny("mamba2", num_heads=8, state_size=4)
    assert refuses_lora(model, "out_proj") and not refuses_lora(model, "in_proj")
    assert not refuses_lora(tiny(), "out_proj")
    with pytest.raises(ValueError, match="out_proj"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["out_proj"]))
