import pytest
import torch
import transformers
from torch import nn

from liger_lightning import distributed
from tests.distributed.case import Case
from tests.models import BEFORE_5, tiny


def on_meta(model):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(model.config)


def test_layers_that_share_a_weight_stay_in_the_root():
    model = tiny(num_hidden_layers=3)
    holder = nn.ModuleDict({"model": model, "heads": nn.ModuleList([nn.Sequential(nn.Linear(2, 2))])})
    layers = model.model.layers
    assert distributed.units(holder) == list(layers)
    layers[2].mlp.up_proj.weight = layers[0].mlp.up_proj.weight
    assert distributed.units(holder) == [layers[1]]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mpt"])
def test_meta_init_keeps_ties_and_rebuilds_buffers(family):
    real = tiny(family, tie_word_embeddings=True).cpu()
    model = on_meta(real)
    init = distributed.MetaInit(model)
    for module in model.modules():
        init.materialize(module, torch.device("cpu"))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    torch.testing.assert_close(dict(model.named_buffers()), dict(real.named_buffers()))
    fresh = transformers.AutoModelForCausalLM.from_config(real.config)
    for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
        assert ours.square().mean().item() == pytest.approx(theirs.square().mean().item(), rel=0.4)


def test_a_weight_that_nothing_initialises_is_an_error():
    module = nn.Module()
    module.gain = nn.Parameter(torch.empty(3, device="meta"))
    with pytest.raises(ValueError, match=r"Module\.gain"):
        distributed.MetaInit(module).materialize(module, torch.device("cpu"))


@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_the_strategy_comes_from_the_modules_namespace(namespace):
    pl = pytest.importorskip(namespace)
    from liger_lightning.lightning import fsdp_strategy

    module = pl.LightningModule()
    assert isinstance(fsdp_strategy(module), pl.strategies.ModelParallelStrategy)
    assert isinstance(fsdp_strategy(module, version=1), pl.strategies.FSDPStrategy)
    with pytest.raises(ValueError, match="FULL_SHARD"):
        fsdp_strategy(module, sharding_strategy="full")
    with pytest.raises(TypeError, match="LightningModule"):
        fsdp_strategy(nn.Linear(2, 2))


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_ddp_looks_for_unused_weights_only_where_some_may_be():
    model = Case("ddp", "gemma3").whole_model()
    towers = {x for name, x in model.named_parameters() if "vision" in name or "projector" in name}
    assert distributed.tower_weights(torch.nn.ModuleList([model])) == towers
    assert distributed.should_find_unused(model) and not distributed.should_find_unused(
        Case("ddp").whole_model()
    )
    for reenters in (True, False):  # DDP would fail on the first kind, in a script that works without.
        model.gradient_checkpointing_enable({"use_reentrant": reenters})
        assert distributed.should_find_unused(model) != reenters
    for weight in towers:
        weight.requires_grad_(False)
    assert not distributed.should_find_unused(model)
    model.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])  # As in remote code.
    assert distributed.should_find_unused(model)
