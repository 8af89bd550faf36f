"""What images add to the estimate of memory, and to the choices that rest on it."""

from dataclasses import replace

import pytest
import torch

from liger_lightning.block.recompute import Recompute
from liger_lightning.recipe import memory
from liger_lightning.recipe.config.schema import Fsdp
from liger_lightning.recipe.memory import advice, peak, sharding
from liger_lightning.recipe.memory.images import image_bytes
from liger_lightning.recipe.ranks import Ranks
from tests.recipe.images import models
from tests.recipe.images.models import TALKS


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_estimate_is_near_what_a_trained_tower_keeps(seeing, saved, family):
    model, given = models.load(saved(family)).train(), models.truth(models.processor(family), TALKS[2])
    kept = {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    images = {name: x for name, x in given.items() if name.startswith(("pixel", "image"))}
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        features = model.model.get_image_features(**images)
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    estimate = image_bytes(model, given["pixel_values"].numel(), 4, False).kept
    assert features and estimate == pytest.approx(sum(kept.values()), rel=0.35)


def test_the_advice_counts_a_tower_that_trains(work, seeing):
    settings = [*seeing("llava"), "images.train_tower=true", "device_train_microbatch_size=1"]
    plan, in_bf16 = work.plan(*settings), "model.master_weights_dtype=bfloat16"
    search = advice._Search(plan, report := memory.rewrite_report(plan))
    promised = peak.estimate(replace(search.as_given, **search._with_model(True, False, False)))
    assert promised == memory.estimate(work.plan(*settings, in_bf16), 1, report)


def test_the_plan_and_the_recomputation_make_room_for_the_tower(work, seeing):
    plan = work.plan(*seeing("llava"), "images.train_tower=true", "algorithms.liger=false")
    step = replace(memory.step_shape(plan, 6, None, None), fuses_block=True, recompute=Recompute("auto"))
    text = replace(step, image_values=0)
    assert step.image_values >= 3 * 3 * 8 * 8  # One row has three images.

    def layers_keep(shape, room):
        return peak.estimate(replace(shape, room=room)).activations - shape.images.kept

    room = peak.estimate(replace(text, recompute=Recompute.NONE)).peak * 2
    crowded = replace(step, image_values=step.image_values * (room // step.images.kept))
    assert layers_keep(crowded, room) < layers_keep(text, room) == layers_keep(step, room)

    ranks = Ranks(0, 8, 8, torch.device("cpu"))
    fsdp = Fsdp(sharding_strategy="AUTO", version=2)

    def chosen(shape, room):
        placement = replace(plan.placement, ranks=ranks, fsdp=replace(fsdp, memory_gib=room / memory.GIB))
        found = sharding.choose_sharding(shape := replace(shape, placement=placement), False)
        return found.shards, peak.estimate(replace(shape, placement=replace(placement, sharding=found))).peak

    whole = chosen(text, memory.GIB)[1]
    assert chosen(text, whole)[0] == 1
    shards, most = chosen(step, whole)
    assert shards > 1 and most <= whole
