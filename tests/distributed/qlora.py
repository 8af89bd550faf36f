"""Sharded 4-bit weights give the losses and updates of one process that holds them whole, not rewritten."""

import importlib.util
import shutil
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import liger_lightning
from liger_lightning.distributed import ShardingPlan
from liger_lightning.distributed.footprint import ModelUnits, Precision, StepMemory, footprint
from liger_lightning.recipe.memory import sharding
from tests.accuracy import DEVICE
from tests.distributed import plans
from tests.distributed.case import _update_error, counted_calls
from tests.distributed.recipes import LORA, TRAINERS, assert_same_run, prepare, run, run_alone
from tests.distributed.shared_recipes import SGD
from tests.models import BEFORE_5, tiny
from tests.recipe.support import column

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def saved(family):
    folder = Path(f"qlora-{family}").absolute()
    if dist.get_rank() == 0 and not folder.exists():
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 64,
            "head_dim": 16,
            "intermediate_size": 128,
            "num_hidden_layers": plans.LAYERS,
        }
        tiny(family, **sizes, **_EXPERTS if "moe" in family else {}).save_pretrained(folder)
    dist.barrier()
    return folder


def model_of(folder, dtype, kind="nf4"):
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=kind == "nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=packing, device_map=DEVICE, dtype=dtype
    )
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(base, config).train()


def adapters_of(model):
    return {name: x for name, x in plans.weights_of(model).items() if "lora_" in name}


def one_process(model):
    optimizer, losses = plans.optimizer_of(model), []
    for inputs in plans.steps():
        losses.append(model(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach(), adapters_of(model)


def compare(train, plan, family="qwen2", dtype=torch.float32, kind="nf4", is_fused=True):
    """Qwen2 has biases, which stay whole beside the packed weights."""
    torch.backends.cuda.matmul.allow_tf32 = False
    folder = saved(family)
    model, (expected, truth) = (
        model_of(folder, dtype, kind),
        one_process(model_of(folder, torch.float32, kind)),
    )
    start, allowed = adapters_of(model), 2e-4
    size = isinstance(plan, ShardingPlan) and footprint(
        ModelUnits(model, Precision()), StepMemory({}, 0), plan
    )

    def worst(weights):
        return max((_update_error(weights[name], truth[name], x), name) for name, x in start.items())

    if dtype != torch.float32:
        allowed = 2 * worst(one_process(model_of(folder, dtype, kind))[1])[0]
    layers = [x for x in model.modules() if hasattr(x, "quant_state")]
    for layer in layers if dist.get_rank() else ():  # Rank 0's values and scales must replace these.
        layer.weight.data.zero_()
        layer.quant_state.absmax.zero_()
    apply = partial(liger_lightning.apply, block=is_fused)
    with counted_calls() as calls, mock.patch.object(liger_lightning, "apply", apply):
        losses = torch.stack(train(model, plan)).detach().view(plans.STEPS, 2).sum(1)
    dist.all_reduce(losses)
    torch.testing.assert_close(
        losses / 2, expected, rtol=plans._LOSS_ERROR if dtype == torch.float32 else 2e-2, atol=0
    )
    assert (found := worst(adapters_of(model)))[0] <= allowed, f"the update is off by {found}"
    assert calls["block"] >= 2 * plans.STEPS * plans.LAYERS if is_fused else not calls["block"], calls
    if size:
        states = [state for x in layers for state in (x.quant_state, x.quant_state.state2) if state]
        held = [x.to_local() if isinstance(x, DTensor) else x for x in model.parameters()]
        assert sum(x.nbytes for x in (*held, *(x.absmax for x in states))) == pytest.approx(
            size.weights, 0.01
        )
    return [isinstance(layer.weight, DTensor) for layer in layers]


def sharded(train, plan, count=7 * plans.LAYERS, **options):
    assert sum(compare(train, plan, **options)) == count


def refuses_what_is_not_packed():
    import bitsandbytes as bnb

    for layer, said in (
        (bnb.nn.Linear4bit(32, 48), "not quantised yet"),
        (bnb.nn.Linear8bitLt(32, 48, has_fp16_weights=False).to(DEVICE), "only bitsandbytes' 4-bit"),
    ):
        (model := tiny()).model.layers[0].mlp.up_proj = layer
        with pytest.raises(ValueError, match=said):
            liger_lightning.distributed.shard(model, None, _LEAN)


def in_a_recipe(name, *extra, is_stored=False, reads_parts=True):
    """Each step resumes under another plan or trainer. The last exports."""
    folder = Path(name.replace(" ", "-")).absolute()
    settings = [*prepare(folder, "llama"), *SGD, LORA, *extra, "save_interval=1ba", "algorithms.liger={}"]
    if extra:
        settings += [f"eval_loader.dataset.hf_name={folder / 'rows.jsonl'}", "eval_interval=3ba"]
    if is_stored and dist.get_rank() == 0:
        packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
        transformers.AutoModelForCausalLM.from_pretrained(
            folder / "model", quantization_config=packing, device_map=DEVICE, dtype=torch.float32
        ).save_pretrained(shutil.copytree(folder / "model", folder / "stored"))
    dist.barrier()
    settings += [
        f"model.pretrained_model_name_or_path={folder}/stored" if is_stored else "model.load_in_4bit=true"
    ]
    kept = ShardingPlan(2, 1, replicates_frozen=True, replicates_trained=True, splits_head=True)
    each = [(kept, 3)] if extra else [(ShardingPlan(2), 1), (ShardingPlan(1), 2), (kept, 3)]
    for plan, step in each:
        last = [] if step == 3 else [f"max_duration={step}ba", "callbacks.hf_checkpointer=false"]
        auto = "fsdp_config={sharding_strategy: AUTO, state_dict_type: sharded}"
        with (
            mock.patch.object(sharding, "choose_plan", return_value=plan),
            counted_calls() as calls,
            redirect_stdout(StringIO()) as printed,
        ):
            ours = run(folder / "two", *settings, auto, *last, f"trainer={TRAINERS[-(step // 3)]}")
        assert dist.get_rank() or ("host memory" not in printed.getvalue()) == reads_parts, printed.getvalue()
        assert (calls["block"] or not reads_parts) and calls["score"], calls
    alone = run_alone(folder / "one", *settings, "algorithms.liger=false")
    if not extra:
        return assert_same_run(folder, ours, alone, 1e-4)
    for metric in ("loss", "grad_norm", "eval_loss"):
        assert column(ours, metric) == pytest.approx(column(alone, metric), rel=1e-4), metric
    files = sorted(path.relative_to(alone) for path in alone.glob("hf/**/*.safetensors"))
    assert len(files) == (1 if is_stored else 2)
    for path in files:  # The 4-bit base's bytes must be equal.
        torch.testing.assert_close(load_file(ours / path), load_file(alone / path), rtol=0, atol=1e-5)


_LEAN, _APART = ShardingPlan(2, splits_head=True), ShardingPlan(2, replicates_trained=True, prefetch=2)
_ADAPTERS_ALONE = "callbacks.hf_checkpointer={adapters: apart}"
CASES = {
    "lean": partial(sharded, plans.in_a_loop, _LEAN),
    "on their own code": partial(sharded, plans.in_a_loop, _APART, kind="fp4", is_fused=False),
    "refused": refuses_what_is_not_packed,
    "beside bfloat16": partial(sharded, plans.in_a_loop, _APART, dtype=torch.bfloat16),
    "whole where it fits": partial(sharded, plans.in_a_loop, "AUTO", 0),
    "lightning": partial(
        sharded, partial(plans.under_lightning, activation_checkpointing=True), "FULL_SHARD"
    ),
    "recipe": partial(in_a_recipe, "qlora resumed"),
    "recipe, apart": partial(in_a_recipe, "qlora apart", _ADAPTERS_ALONE),
    "recipe, stored": partial(in_a_recipe, "qlora stored", _ADAPTERS_ALONE, is_stored=True),
    "recipe, dora": partial(in_a_recipe, "qlora dora", "model.peft_config.use_dora=true", reads_parts=False),
}
if not BEFORE_5:  # The experts outweigh the packed weights, which then stay whole.
    CASES["experts"] = partial(sharded, plans.in_a_loop, _APART, 0, family="qwen3_moe", dtype=torch.bfloat16)
if not importlib.util.find_spec("bitsandbytes"):
    CASES = {}
