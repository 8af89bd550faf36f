"""Every sharding plan gives one process's losses and updates, in a plain loop and under Lightning."""

import multiprocessing
import os
import traceback
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from functools import partial, partialmethod
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import liger_lightning
from liger_lightning import distributed
from liger_lightning._compat import coalescing
from liger_lightning.distributed import ShardingPlan
from liger_lightning.lightning import Liger, fsdp_strategy
from liger_lightning.rewrite.core.patch import rewrite_of
from tests.accuracy import DEVICE
from tests.distributed import recipes
from tests.distributed.case import _update_error, counted_calls, targets
from tests.models import batch, tiny
from tests.rewrite.runtime.stand_in_card import with_room

STEPS, LAYERS = 3, 3
_LOSS_ERROR = 1e-5 if DEVICE == "cpu" else 1e-4


def model_of(kind):
    torch.manual_seed(0)
    model = tiny(num_hidden_layers=LAYERS, tie_word_embeddings=kind == "tied").cpu()
    if kind.startswith("lora"):
        saved = ["lm_head"] if kind == "lora and head" else None
        config = peft.LoraConfig(target_modules="all-linear", modules_to_save=saved, init_lora_weights=False)
        return peft.get_peft_model(model, config)
    return model


def steps():
    """Eight rows a step. In the second, the later half of the ranks have no target.

    In the third, only the first rank's rows open alike.
    """
    torch.manual_seed(1)
    made = [batch((12, 9, 11, 3, 4, 6 - step, 7, 5)) for step in range(STEPS)]
    made[1]["labels"][4:] = -100
    made[2]["input_ids"][1, :8] = made[2]["input_ids"][0, :8]
    return made


def microbatches():
    """Yields this rank's two microbatches of each step, with their weights in a mean over ranks."""
    ranks = dist.get_world_size()
    for inputs in steps():
        for part in range(2):
            rows = {name: x.chunk(2 * ranks)[2 * dist.get_rank() + part] for name, x in inputs.items()}
            yield rows, ranks * targets(rows) / targets(inputs)


def optimizer_of(model):
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1, momentum=0.5)


def weights_of(model):
    def whole(x):
        if not isinstance(x, DTensor):
            return x.cpu().clone()
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, x.to_local().cpu())
        return torch.cat(parts[: x.device_mesh.size(-1)])

    return {name: whole(x) for name, x in model.state_dict().items()}


def own_loss(model, rows):
    """It never calls the head, and reads its weight."""
    hidden = model.model(rows["input_ids"], rows["attention_mask"]).last_hidden_state[:, :-1].flatten(0, 1)
    total = liger_lightning.ops.linear_cross_entropy(
        hidden, model.lm_head.weight, rows["labels"][:, 1:].flatten(), reduction="sum"
    )
    return total / max(targets(rows), 1)


def in_a_loop(model, plan, **options):
    distributed.shard(model.to(DEVICE) if dist.get_rank() == 0 else model, None, plan, **options)
    liger_lightning.apply(model)
    optimizer, losses = optimizer_of(model), []
    for number, (rows, weight) in enumerate(microbatches()):
        with distributed.accumulating(model, number % 2 == 0):
            losses.append(model(**rows).loss * weight)
            losses[-1].backward()
        if number % 2:
            with torch.no_grad():  # What an evaluation leaves gathered must not outlive the update.
                model(**rows)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def under_fabric(model, plan):
    strategy = ModelParallelStrategy(
        lambda model, mesh: distributed.shard(model, mesh["data_parallel"], plan)
    )
    nodes, plugins = dist.get_world_size(), [LightningEnvironment()]
    fabric = Fabric(accelerator=DEVICE, strategy=strategy, devices=1, num_nodes=nodes, plugins=plugins)
    fabric.launch()
    wrapped, losses = fabric.setup(model), []
    liger_lightning.apply(model)
    optimizer = fabric.setup_optimizers(optimizer_of(model))
    for number, (rows, weight) in enumerate(microbatches()):
        with fabric.no_backward_sync(wrapped, number % 2 == 0):
            losses.append(wrapped(**rows).loss * weight)
            fabric.backward(losses[-1])
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def in_two_calls(model, rows):
    """Reads the logits of two forward passes before one backward pass."""
    total = 0
    for row in range(2):
        logits = model(**{name: x[row : row + 1] for name, x in rows.items()}).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(
            logits.roll(1, 0).roll(-1, 0), rows["labels"][row, 1:], reduction="sum"
        )
    return total / max(targets(rows), 1)


class Finetuner(pl.LightningModule):
    def __init__(self, model, loss=None):
        super().__init__()
        self.model, self.losses = model, []
        self.loss = loss or (lambda model, rows: model(**rows).loss)

    def training_step(self, batch):
        self.losses.append(self.loss(self.model, batch[0]) * batch[1])
        return 2 * self.losses[-1]

    def configure_optimizers(self):
        return optimizer_of(self)


def fit(module, plan, steps=range(STEPS), resume=None, **options):
    trainer = pl.Trainer(
        accelerator=DEVICE,
        devices=1,
        num_nodes=dist.get_world_size(),
        strategy=fsdp_strategy(module, sharding_strategy=plan, **options),
        plugins=[LightningEnvironment()],
        callbacks=[Liger()],
        max_epochs=2 if resume else 1,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    own = list(microbatches())[2 * steps[0] : 2 * steps[-1] + 2]
    trainer.fit(module, torch.utils.data.DataLoader(own, batch_size=None), ckpt_path=resume)
    return trainer


def under_lightning(model, plan, loss=None, **options):
    fit(module := Finetuner(model, loss), plan, **options)
    return module.losses


def resumed(first, second, kind, model, plan):
    """The first step runs under one plan, and the rest under another, from the checkpoint."""
    path = Path(f"plans-{kind}-{first.shards}-{second.shards}-{len(model.state_dict())}.ckpt").absolute()
    before = Finetuner(model_of("lora" if isinstance(model, peft.PeftModel) else "untied"))
    fit(before, first, range(1), state_dict_type=kind).save_checkpoint(path)
    fit(after := Finetuner(model), second, range(1, STEPS), path, state_dict_type=kind)
    return before.losses + after.losses


def compare(train, kind, plan, fused=True):
    torch.backends.cuda.matmul.allow_tf32 = False
    plain, model, expected = model_of(kind).to(DEVICE), model_of(kind), []
    start, optimizer = weights_of(plain), optimizer_of(plain)
    for inputs in steps():
        expected.append(plain(**inputs).loss)
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() and not kind.startswith("lora"):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(model.config)
    with counted_calls() as calls, mock.patch("tests.distributed.case.LAYERS", LAYERS):
        losses = torch.stack(train(model, plan)).detach().view(STEPS, 2).sum(1)
    dist.all_reduce(losses)
    torch.testing.assert_close(
        losses / dist.get_world_size(), torch.stack(expected), rtol=_LOSS_ERROR, atol=0
    )
    end, truth = weights_of(model), weights_of(plain)
    worst = max((_update_error(end[name], truth[name], x), name) for name, x in start.items())
    assert worst[0] <= 2e-4, f"the update is off by {worst}"
    if fused:
        assert calls["block"] >= 2 * STEPS * LAYERS and calls["score"] >= 2 * STEPS, calls
        assert "logits" not in calls, calls
    return model


def traffic(kind, plan, gathers, scatters, sums):
    """Counts the collectives in a step of two microbatches, which are worked out on paper."""
    model, counts = distributed.shard(model_of(kind).to(DEVICE), None, plan), Counter()
    liger_lightning.apply(model)

    def counted(name, function, *args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    with ExitStack() as stack:
        for name in dir(dist):
            if name.startswith(("all_gather_", "reduce_scatter_", "all_reduce")):
                spy = partial(counted, name.split("_")[1], getattr(dist, name))
                stack.enter_context(mock.patch.object(dist, name, spy))
        for name, method in (("gather", coalescing.GATHER), ("scatter", coalescing.SCATTER)):
            spy = partialmethod(partial(counted, name, getattr(dist.ProcessGroup, method)))
            stack.enter_context(mock.patch.object(dist.ProcessGroup, method, spy))
        for number, (rows, _) in enumerate(list(microbatches())[:2]):
            with distributed.accumulating(model, number == 0):
                model(**rows).loss.backward()
    assert (counts["gather"], counts["scatter"], counts["reduce"]) == (gathers, scatters, sums), counts


def sums_fp32_gradients_of_bf16_layers():
    """Kept layers make them so. The truth is the mean of what the ranks' unsharded models make."""
    plain, rows = model_of("untied").to(DEVICE, torch.bfloat16), next(microbatches())[0]
    model = distributed.shard(model_of("untied").to(DEVICE), None, _TWO["deferred"], dtype=torch.bfloat16)
    for own, rounded in zip(model.buffers(), plain.buffers(), strict=True):
        own.data = rounded.clone()
    for each in (plain, model):
        liger_lightning.apply(each)
        each(**rows).loss.backward()
    for (name, x), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        dist.all_reduce(both := torch.stack([whole.grad, whole.grad.abs()]).float() / 2)
        mean, size = both.chunk(2, 1)[dist.get_rank()]
        assert (x.grad.to_local() - mean).norm() <= 2**-8 * size.norm(), name


def refuses_gradients_that_it_would_not_average():
    model = distributed.shard(model_of("lora").to(DEVICE))
    assert distributed.plan_of(model).shards == 1
    assert not any(isinstance(module, FSDPModule) for module in model.modules())
    with pytest.raises(RuntimeError, match="Call the model that was sharded"):
        model.base_model(**steps()[0]).loss.backward()
    with pytest.raises(ValueError, match="already sharded"):
        distributed.shard(model)


def plans_for_the_smallest_card():
    """Only rank 1 is short of memory."""
    memory = 1000 if dist.get_rank() else None
    model = compare(partial(in_a_loop, tokens=24, memory=memory), "tied", "AUTO")
    assert distributed.plan_of(model).shards == 2


def short_of_room(model, plan):
    """Only rank 1 recomputes."""
    with with_room(1 if dist.get_rank() else 1e12):
        losses = in_a_loop(model, plan)
    assert ("recompute='auto' chose" in str(rewrite_of(model).stats.report)) == bool(dist.get_rank())
    return losses


def plans(shards):
    sharded = partial(ShardingPlan, shards, splits_head=True)
    return {
        "whole": ("untied", ShardingPlan(1)),
        "lean": ("untied", sharded()),
        "one kept": ("tied", sharded(1, prefetch=2)),
        "deferred": ("untied", sharded(LAYERS, defers_sum=True)),
        "lora whole": ("lora", ShardingPlan(1)),
        "lora lean": ("lora", sharded()),
        "lora apart": ("lora", sharded(replicates_trained=True, prefetch=2)),
        "lora two kept": ("lora and head", sharded(2, replicates_frozen=True, replicates_trained=True)),
        "lora frozen kept": ("lora", sharded(LAYERS, replicates_frozen=True)),
    }


def cases(shards, *chosen):
    """Each of `chosen` is a plan's name and what trains under it."""
    return {
        f"{name}, over {shards}, {train.__name__}": partial(compare, train, *plans(shards)[name])
        for name, train in chosen
    }


_TWO = {name: plan for name, (_, plan) in plans(2).items()}
# Lightning runs most plans in the cases that resume.
CASES = cases(2, *((name, in_a_loop) for name in _TWO), ("lora frozen kept", under_lightning)) | {
    "named, with lora": partial(compare, under_lightning, "lora", "FULL_SHARD"),
    "checkpointed": partial(compare, partial(under_lightning, activation_checkpointing=True), "lora", "AUTO"),
    "own loss": partial(compare, partial(under_lightning, loss=own_loss), "untied", _TWO["lean"], False),
    "two calls": partial(compare, partial(under_lightning, loss=in_two_calls), "untied", _TWO["lean"], False),
    "fabric": partial(compare, under_fabric, "lora", "FULL_SHARD"),
    "wide gradients": sums_fp32_gradients_of_bf16_layers,
    "not averaged": refuses_gradients_that_it_would_not_average,
    "other levels": partial(compare, short_of_room, "untied", _TWO["lean"]),
    "one plan": plans_for_the_smallest_card,
    # The root, three layers and the head are gathered, and the layers again, for each microbatch.
    "traffic, lean": partial(traffic, "untied", _TWO["lean"], 16, 10, 0),
    "traffic, one kept": partial(traffic, "tied", _TWO["one kept"], 12, 8, 0),
    "traffic, deferred": partial(traffic, "untied", _TWO["deferred"], 5, 5, 0),
    "traffic, lora whole": partial(traffic, "lora", _TWO["lora whole"], 0, 0, 1),
    "traffic, lora two kept": partial(traffic, "lora", _TWO["lora two kept"], 4, 0, 1),
}
for _first, _second, _kind, _model in (
    ("whole", "deferred", "sharded", "untied"),
    ("lean", "whole", "full", "untied"),
    ("lora lean", "lora two kept", "sharded", "lora"),
    ("lora apart", "lora lean", "full", "lora"),
    ("lora whole", "lora apart", "full", "lora"),
):
    _train = partial(resumed, _TWO[_first], _TWO[_second], _kind)
    CASES[f"{_first}, resumed as {_second}"] = partial(compare, _train, _model, None, False)


def _one_of_four(rank, folder):
    os.environ.update(RANK=str(rank), NODE_RANK=str(rank), WORLD_SIZE="4")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=4, rank=rank)
    chosen = cases(4, ("whole", in_a_loop), ("one kept", in_a_loop), ("lora two kept", under_lightning))
    if torch.__version__ >= "2.8":  # Before that, gloo cannot average between FSDP2's replicas.
        chosen |= cases(2, ("lora apart", in_a_loop), ("deferred", under_lightning))
    chosen["recipe"] = partial(recipes.planned, "four ranks")
    os.chdir(folder)
    for name, case in chosen.items():
        try:
            with mock.patch.dict(os.environ):
                case()
        except Exception:
            (folder / f"{rank}.failed").write_text(f"{name}\n{traceback.format_exc()}")
            os._exit(1)
    os._exit(0)


def on_four_ranks(folder):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_one_of_four, args=(rank, folder)) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert not any(x.exitcode for x in ranks), "\n".join(x.read_text() for x in folder.glob("*.failed"))


FORKING_CASES = {} if DEVICE == "cuda" else {"four ranks": on_four_ranks}
