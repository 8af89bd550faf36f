"""Each private name behind stored weights does what we use it for."""

import pickle
import pickletools
import re

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from liger_lightning._compat import checkpoints as compat
from tests.models import tiny


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_metadata_of_pytorchs_own_checkpoint_names_nothing_else(tmp_path):
    class Listed(pickle.Unpickler):
        def find_class(self, module, name):
            assert name == "float32" or name in compat.METADATA_GLOBALS[module]
            return super().find_class(module, name)

    dcp.save({"x": torch.ones(2, 3)}, checkpoint_id=tmp_path, no_dist=True)
    with (tmp_path / ".metadata").open("rb") as file:
        assert Listed(file).load().state_dict_metadata["x"].size == (2, 3)


def test_an_arrays_builder_is_the_one_that_its_pickle_names():
    module, name = next(pickletools.genops(pickle.dumps(np.zeros(1), 0)))[1].split()
    assert f"{module}.{name}" in compat.UNUSED_GLOBALS


def test_published_tensors_are_those_that_transformers_saves(tmp_path):
    model = tiny("mixtral", num_local_experts=2).cpu()
    model.save_pretrained(tmp_path)
    published = compat.as_published(model, model.state_dict())
    torch.testing.assert_close(published, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_each_key_of_the_files_leads_to_a_tensor_of_the_model():
    model = tiny("mixtral", num_local_experts=2).cpu()
    names = compat.loaded_names(model, [*compat.as_published(model, model.state_dict()), "mtp.fc.weight"])
    assert names.pop("mtp.fc.weight") == "mtp.fc.weight"
    assert set(names.values()) == model.state_dict().keys()
    assert compat.loaded_names(model, ["norm.weight"]) == {"norm.weight": "model.norm.weight"}


def test_the_tensors_that_load_in_fp32_are_those_that_the_patterns_match(tmp_path):
    built = tiny("ernie4_5_moe", moe_num_experts=4, moe_k=2, moe_intermediate_size=8).cpu()
    built.save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    pattern = "|".join(compat.fp32_patterns(built, torch.bfloat16))
    wide = {name for name, x in loaded.items() if x.dtype == torch.float32}
    assert wide and wide == {name for name in loaded if re.search(pattern, name)}


def test_the_masks_of_gpt2s_files_are_ignored():
    assert re.search("|".join(compat.ignored_patterns(tiny("gpt2"))) or "$^", "h.0.attn.bias")
