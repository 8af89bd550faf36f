"""Two ranks end with one process's weights. The other modules here hold the cases."""

from importlib.util import find_spec

import pytest
import torch

from tests.distributed.ranks import ON_GPU, check

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("lightning"), reason="needs Lightning")]
LAUNCHES = [
    (f"under_{trainer}", part) for trainer in ("lightning", "composer") for part in ("fsdp1", "fsdp2")
]
LAUNCHES += [(f"under_{trainer}", part) for trainer in ("lightning", "composer") for part in ("ddp", "bf16")]
LAUNCHES += [("recipes", part) for part in ("fsdp1", "fsdp2", "ddp", "resumed", "bf16", "grpo")]
LAUNCHES += [("recipes", f"objective {part}") for part in ("fsdp1", "fsdp2", "ddp")]
LAUNCHES += [("shared_rows", "(in bf16|sinks|alibi|recompute offload)")]
LAUNCHES += [("plans", ".*over 2"), ("qlora", "(lean|beside)"), ("some_images", "(all, lean|lora, late)")]
LAUNCHES += [("offloaded", "under")]
LAUNCHES += [("in_fp8", "")] * (ON_GPU and torch.cuda.get_device_capability() >= (8, 9))


@pytest.mark.skipif(ON_GPU, reason="the launches that share the GPU run these cases")
def test_on_a_cpu(tmp_path):
    """One launch, since its imports take as long as twenty cases."""
    modules = [
        "under_lightning",
        "tensor_parallel",
        "recipes",
        "optimizers",
        "in_fp8",
        "shared_rows",
        "shared_recipes",
        "plans",
        "some_images",
        "qlora",
        "offloaded",
        "lost_ranks",
        "balanced",
        "sampling",
    ]
    pattern = "^(?!qlora: recipe, |some_images: recipe)"  # These run beside Composer.
    if find_spec("composer"):  # It runs the cases that depend on the engine and not on the trainer.
        modules.append("under_composer")
        skipped = "under_lightning.*(logits|options|family|lora|rewrite_first|resumed|hybrid)|plans.*resumed"
        skipped += (
            "|some_images: (lightning|text|projector|all, [wd])|qlora: (on their|whole|refused|lightning)"
        )
        pattern = f"^(?!{skipped})"
    check(modules, pattern, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "part"), LAUNCHES)
def test_sharing_one_gpu(module, part, tmp_path):
    if module == "under_composer" and not find_spec("composer"):
        pytest.skip("needs Composer")
    check([module], part if part == "bf16" else f": {part}(?!.*bf16)", tmp_path)


@pytest.mark.skipif(ON_GPU or not find_spec("deepspeed"), reason="needs DeepSpeed, and no GPU in sight")
def test_deepspeed(tmp_path):
    check(["under_deepspeed"], "", tmp_path)
