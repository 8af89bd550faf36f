"""What Unsloth is given is what the other contenders train. It cannot run here itself."""

import pytest
import torch
import transformers

from benchmarks import unsloth_peer
from benchmarks.workloads import WORKLOADS

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("name", ["chat", "gemma4", "images"])
def test_its_folder_loads_and_gets_the_same_adapters(name, tmp_path, monkeypatch):
    workload = WORKLOADS[name].tiny()
    if workload.model["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    if workload.image:
        pytest.importorskip("torchvision")
    monkeypatch.setenv(unsloth_peer.FOLDER, str(tmp_path / "model"))
    unsloth_peer.save(workload)
    (folder,) = tmp_path.iterdir()
    assert hasattr(transformers.AutoProcessor.from_pretrained(folder), "image_processor") == bool(
        workload.image
    )
    model = workload.base(torch.device("cpu"))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=unsloth_peer.targets(workload, model)))
    assert model.state_dict().keys() == workload.build(torch.device("cpu")).state_dict().keys()
