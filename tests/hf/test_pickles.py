"""A model that has the hook for TRL's trainers can be pickled."""

import pickle
import pickletools
import sys
from types import ModuleType, SimpleNamespace

import torch

from liger_lightning.hf import Liger
from tests.models import assert_trains_alike, batch, tiny


def test_its_pickle_names_nothing_private_and_an_earlier_one_loads(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", sys.modules.get("trl", ModuleType("trl")))
    reference = tiny()
    model = pickle.loads(pickle.dumps(reference))
    arguments, state = SimpleNamespace(device=model.device), SimpleNamespace(is_world_process_zero=False)
    Liger(verify=False).on_init_end(arguments, state, None, model)
    data = pickle.dumps(model, 2)
    names = {x for op, x, _ in pickletools.genops(data) if op.name == "GLOBAL" and x.startswith("liger")}
    assert names == {"liger_lightning load_forward", "liger_lightning.hf lay_out_for_trl"}
    earlier = data.replace(b"hf\nlay_out_for_trl\n", b"hf\n_lay_out_for_trl\n")  # As in formats 1 and 2.
    for stored in (data, earlier):
        loaded = pickle.loads(stored)
        assert_trains_alike(reference, loaded, batch())
        assert type(loaded(**batch()).logits) is not torch.Tensor  # It is still fused.
