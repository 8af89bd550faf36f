"""Rewritten models that were pickled, by this release and by earlier ones."""

import copy
import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

from liger_lightning import revert
from tests.accuracy import DEVICE
from tests.block.test_block import blocks_run, saved_bytes
from tests.models import assert_trains_alike, batch, loss_and_gradients, pair, tiny

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_version_1_loads_and_trains(family):
    """The Llama went through `apply` and one forward. The MPT was pickled in a trainer, before its first."""
    pytest.importorskip("kernels")  # transformers put one of that package's functions in the file.
    model = torch.load(STORED / "1/rewritten-models.pt", weights_only=False)[family].to(DEVICE)
    reference = copy.deepcopy(model)
    revert(reference)
    inputs = batch()
    inputs["input_ids"].clamp_(max=60)
    inputs["labels"].clamp_(max=60)
    assert type(model(**inputs).logits) is not torch.Tensor  # Still fused.
    assert_trains_alike(reference, model, inputs)


def test_a_pickle_names_nothing_private_and_is_rewritten_again():
    reference, fused = pair(tiny(), recompute="full")
    del fused.report
    loss_and_gradients(fused, batch())
    torch.save(fused, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {x for _, x, _ in pickletools.genops(data) if isinstance(x, str) and "liger" in x}
    assert names == {"liger_lightning load_forward"}
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert blocks_run(loaded(**batch()).loss) == 2
    assert saved_bytes(loaded, batch()) == saved_bytes(fused, batch())
    assert_trains_alike(reference, loaded, batch())
