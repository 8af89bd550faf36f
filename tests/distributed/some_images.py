"""Steps in which only some ranks have images give one process's losses and updates."""

import contextlib
import importlib.util
from functools import partial, partialmethod
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import fully_shard

import liger_lightning
from liger_lightning import distributed
from liger_lightning._compat import coalescing
from liger_lightning.distributed import ShardingPlan
from liger_lightning.lightning import Liger, fsdp_strategy
from liger_lightning.recipe.memory import sharding
from tests.accuracy import DEVICE
from tests.distributed import plans, recipes, under_lightning
from tests.distributed.case import _update_error, counted_calls, targets
from tests.distributed.shared_recipes import SGD
from tests.models import BEFORE_5, SIZES, batch
from tests.recipe import support
from tests.recipe.images import models as seeing

IMAGE = 2  # No text has this token.
# LLaVA never uses its tower's last layer, which so gets no gradient even from an image.
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
# These are the rows with an image in each step. Rank 0 has rows 0 and 1, one in each microbatch.
WITH_IMAGES = ({0}, set(), {1, 2}, {3})


def model_of(trained):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llava",
        text_config=SIZES | {"model_type": "llama"},
        vision_config=TOWER | {"image_size": 8, "patch_size": 4},
        image_token_index=IMAGE,
        image_seq_length=4,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).train()
    for name, weight in model.named_parameters():
        weight.detach().add_(torch.randn_like(weight) * 0.1)
        is_frozen = {"text": "language_model" not in name, "projector": "projector" not in name}.get(trained)
        weight.requires_grad_(not (is_frozen or name.endswith("k_proj.bias")))  # Its gradient is only noise.
    if trained.startswith("lora"):
        # With no adapter in the first layer, a rank without images has no need to go back through it.
        layers = r"(vision_tower.*|language_model.layers.1.*)" if trained == "lora, late" else ".*"
        config = peft.LoraConfig(target_modules=rf".*{layers}\.[qv]_proj", init_lora_weights=False)
        return peft.get_peft_model(model, config)
    return model


def steps():
    """Returns each step's four rows, and each row's share of the step's targets."""
    torch.manual_seed(1)
    made = []
    for with_images in WITH_IMAGES:
        rows = [batch((length,), prompt=6) for length in (12, 9, 8, 10)]
        for number in with_images:
            rows[number]["input_ids"][:, 1:5] = IMAGE
            rows[number]["pixel_values"] = torch.randn(1, 3, 8, 8).to(DEVICE)
        made.append([(row, targets(row) / sum(map(targets, rows))) for row in rows])
    return made


def microbatches():
    return [(row, 2 * share) for step in steps() for row, share in step[2 * dist.get_rank() :][:2]]


def optimizer_of(model):
    """Momentum and decay tell a gradient of zeros from none."""
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1, 0.5, weight_decay=0.01)


def in_a_loop(model, plan, dtype=None):
    distributed.shard(model.to(DEVICE), None, plan, dtype=dtype)
    liger_lightning.apply(model)
    optimizer, losses = optimizer_of(model), []
    for number, (row, weight) in enumerate(microbatches()):
        with distributed.accumulating(model, number % 2 == 0):
            with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
                losses.append(model(**row).loss * weight)
            losses[-1].backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses


class Finetuner(plans.Finetuner):
    def configure_optimizers(self):
        return optimizer_of(self)


def in_lightning(model, plan, **options):
    module = Finetuner(model)
    strategy = fsdp_strategy(module, sharding_strategy=plan, **options) if plan else DDPStrategy()
    loader = torch.utils.data.DataLoader(microbatches(), batch_size=None)
    under_lightning.trainer_for(strategy, Liger()).fit(module, loader)
    return module.losses


def in_composer(model, is_sharded, version=2):
    import composer

    from liger_lightning.composer import Liger

    own, losses = microbatches(), []

    class Weighted(composer.models.HuggingFaceModel):
        def forward(self, number):
            return self.model(**own[int(number)][0])

        def loss(self, outputs, number):
            losses.append(outputs.loss * own[int(number)][1])
            return 2 * losses[-1]

    wrapper, mesh = Weighted(model, should_save_peft_only=False), distributed.device_mesh(model.device, 2)
    fsdp = composer.utils.FSDP2Config(mesh) if version == 2 else {}
    trainer = composer.Trainer(
        model=wrapper,
        optimizers=optimizer_of(wrapper),
        algorithms=[Liger()],
        train_dataloader=list(torch.arange(len(own)).split(2)),
        max_duration="1ep",
        device_train_microbatch_size=1,
        parallelism_config={"fsdp": fsdp} if is_sharded else None,
        precision="fp32",
        progress_bar=False,
        run_name="images",
        seed=0,
    )
    distributed.fix_gloo_reduce_avg(wrapper, mesh)
    with contextlib.closing(trainer):
        trainer.fit()
    return losses


@contextlib.contextmanager
def in_one_order():
    """gloo may forgive ranks whose collectives come in different orders, where NCCL would hang."""
    order = []

    def noted(name, function, *args, **kwargs):
        order.append((name, next(x.numel() for x in (*args, *kwargs.values()) if torch.is_tensor(x))))
        return function(*args, **kwargs)

    def noted_together(name, function, group, outputs, *args):
        order.append((name, [x.numel() for x in outputs]))
        return function(group, outputs, *args)

    with contextlib.ExitStack() as stack:
        for name in dir(dist):
            if name.startswith(("all_gather_", "reduce_scatter_", "all_reduce")) and "object" not in name:
                stack.enter_context(mock.patch.object(dist, name, partial(noted, name, getattr(dist, name))))
        for name in (coalescing.GATHER, coalescing.SCATTER):
            spy = partialmethod(partial(noted_together, name, getattr(dist.ProcessGroup, name)))
            stack.enter_context(mock.patch.object(dist.ProcessGroup, name, spy))
        yield
    dist.all_gather_object(both := [None, None], order)
    assert both[0] == both[1]


def one_process(trained, dtype=None):
    model, losses = model_of(trained).to(DEVICE), []
    optimizer = optimizer_of(model)
    for step in steps():
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            losses.append(sum(model(**row).loss * share for row, share in step))
        if losses[-1].requires_grad:
            losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach(), plans.weights_of(model)


def compare(train, trained, plan, **options):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model, (expected, truth) = model_of(trained), one_process(trained)
    start = plans.weights_of(model)
    with counted_calls() as calls, in_one_order():
        losses = torch.stack(train(model, plan, **options)).detach().view(-1, 2).sum(1)
    dist.all_reduce(losses)

    def worst(weights):
        return max((_update_error(weights[name], truth[name], x), name) for name, x in start.items())

    is_rounded = "dtype" in options
    torch.testing.assert_close(losses / 2, expected, rtol=1e-2 if is_rounded else plans._LOSS_ERROR, atol=0)
    allowed = 2 * worst(one_process(trained, options["dtype"])[1])[0] if is_rounded else 2e-4
    assert (found := worst(plans.weights_of(model)))[0] <= allowed, f"the update is off by {found}"
    assert calls["block"] >= 2 * len(microbatches()) and calls["score"] >= len(microbatches()), calls


def with_a_small_root():
    """It has few enough weights to coalesce. Only rank 0 keeps fp32 gradients from the first microbatch."""
    with mock.patch.dict(TOWER, num_hidden_layers=1):
        compare(in_a_loop, "projector", _PLANS["deferred"], dtype=torch.bfloat16)


def in_a_recipe(family, trainer, plan, *extra):
    """In the first and last steps one rank has images, and in the second neither has."""
    folder = Path(f"images-{family}-{trainer}-{plan.shards}-{len(extra)}").absolute()
    if dist.get_rank() == 0:
        seeing.save(folder / "model", family)
        seeing.write_images(folder)
        rows = [{"messages": seeing.TALKS[number]} for number in (0, 1, 1, 5, 5, 2)]
        support.Workspace(folder, None).write("rows.jsonl", rows)
    dist.barrier()
    settings = [*recipes.SETTINGS, *SGD, *support.pretrained(folder / "model"), "tokenizer=null", *extra]
    settings += [support.data(folder / "rows.jsonl"), "max_seq_len=256", "global_train_batch_size=2"]
    settings += [f"eval_loader.dataset.hf_name={folder}/rows.jsonl", "eval_interval=3ba", "max_duration=3ba"]
    settings += ["device_eval_batch_size=1"]
    with mock.patch.object(sharding, "choose_plan", return_value=plan), counted_calls() as calls:
        auto = "fsdp_config.sharding_strategy=AUTO"
        ours = recipes.run(folder / "two", *settings, auto, f"trainer={trainer}")
    assert calls["block"] and calls["score"], calls
    alone = recipes.run_alone(folder / "one", *settings, "algorithms.liger=false")
    for name in ("loss", "grad_norm", "eval_loss"):
        assert support.column(ours, name) == pytest.approx(support.column(alone, name), rel=1e-4), name
    torch.testing.assert_close(support.weights(ours), support.weights(alone), rtol=0, atol=1e-5)


def refused(train, *args, **options):
    with pytest.raises(RuntimeError, match=r"CLIPVisionModel and others LlamaModel.* Give images to all"):
        train(model_of("all"), *args, **options)


def with_images_on_both(train, *args, **options):
    """Ranks that agree are let through, and the layers still run as blocks."""
    with mock.patch(f"{__name__}.WITH_IMAGES", ({0, 2}, set())), counted_calls() as calls:
        assert len(train(model_of("text"), *args, **options)) == 4
    assert calls["block"] >= 8 and calls["score"] >= 4, calls


def under_its_own_fsdp2(model):
    mesh = distributed.device_mesh(torch.device(DEVICE), 2)
    for unit in (*distributed.units(model.to(DEVICE)), model):
        fully_shard(unit, mesh=mesh)
    distributed.refuse_uneven_images(model, model.device)
    model(**microbatches()[0][0])


_PLANS = {
    "whole": ShardingPlan(1),
    "lean": ShardingPlan(2),
    "deferred": ShardingPlan(2, 2, defers_sum=True),
    "apart": ShardingPlan(2, replicates_trained=True, prefetch=2),
    "one kept": ShardingPlan(2, 1, replicates_frozen=True, replicates_trained=True),
}
_IN_A_LOOP = {
    "all": ("whole", "lean", "deferred"),
    "text": ("lean",),
    "projector": ("whole", "lean"),
    "lora": ("lean", "one kept"),
    "lora, late": ("apart",),
}
CASES = {
    f"{trained}, {name}": partial(compare, in_a_loop, trained, _PLANS[name])
    for trained, names in _IN_A_LOOP.items()
    for name in names
}
CASES["deferred in bf16"] = partial(compare, in_a_loop, "all", _PLANS["deferred"], dtype=torch.bfloat16)
CASES["small root in bf16"] = with_a_small_root
CASES["lightning, ddp"] = partial(compare, in_lightning, "all", None)
CASES["lightning, all"] = partial(compare, in_lightning, "all", "FULL_SHARD", activation_checkpointing=True)
CASES["lightning, lora"] = partial(compare, in_lightning, "lora", "SHARD_GRAD_OP")
CASES["fsdp1 refuses"] = partial(refused, in_lightning, "FULL_SHARD", version=1)
CASES["fsdp1, images on both"] = partial(with_images_on_both, in_lightning, "FULL_SHARD", version=1)
CASES["own fsdp2 refuses"] = partial(refused, under_its_own_fsdp2)
if importlib.util.find_spec("composer"):
    CASES["composer, ddp"] = partial(compare, in_composer, "all", False)
    CASES["composer, all"] = partial(compare, in_composer, "all", True)
    CASES["composer, lora"] = partial(compare, in_composer, "lora", True)
    CASES["composer, fsdp1 refuses"] = partial(refused, in_composer, True, version=1)
_TOWER, _LAST = "images.train_tower=true", recipes.TRAINERS[-1]
CASES["recipe, ddp"] = partial(in_a_recipe, "llava", _LAST, _PLANS["whole"], _TOWER)
CASES["recipe, all"] = partial(in_a_recipe, "llava", _LAST, _PLANS["lean"], _TOWER)
CASES["recipe, lora"] = partial(in_a_recipe, "llava", "lightning", _PLANS["one kept"], recipes.LORA)
if BEFORE_5:  # The language model is a child of the wrapper itself.
    CASES = {}
