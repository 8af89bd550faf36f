"""The cases for recipes. Each is judged by the same recipe in one process, neither sharded nor rewritten."""

import contextlib
import importlib.util
import os
import pickle
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from liger_lightning.distributed import ShardingPlan
from liger_lightning.recipe import train
from liger_lightning.recipe.config import fsdp
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.memory import sharding
from liger_lightning.recipe.model.placed import PlacedModel
from tests.accuracy import DEVICE, distance
from tests.distributed.case import ALL_FAMILIES, counted_calls
from tests.models import BEFORE_5
from tests.recipe import support
from tests.recipe.objectives import plain_grpo, plain_loop
from tests.recipe.support import IN_ORDER, SHORT, SMOKE, UNEVEN, column

TRAINERS = [name for name in ("lightning", "composer") if importlib.util.find_spec(name)]
for _name in TRAINERS:  # Before the ranks are forked.
    importlib.import_module(f"liger_lightning.recipe.run.{_name}_runner")
# The last step has three rows: rank 1 runs out, a microbatch before rank 0.
ROWS = [*UNEVEN, *UNEVEN[1:3]]
SETTINGS = [
    *SHORT,
    *IN_ORDER,
    "global_train_batch_size=4",
    "device_train_microbatch_size=1",
    "autoresume=true",
]
SETTINGS += ["optimizer.eps=1e-3", "algorithms.gradient_clipping.clipping_threshold=0.1", "save_interval=2ba"]
LORA = "model.peft_config={r: 4, target_modules: all-linear}"
ON_EXPERTS = f"model.peft_config={{r: 2, target_modules: [q_proj], target_parameters: {support.EXPERTS}}}"
LAYER = re.compile(r"\.(layers|blocks)\.(?!.*lora_)")
PACKED = ["train_loader.dataset.packing_ratio=auto", "max_seq_len=128", "global_train_batch_size=2"]


def prepare(folder, family):
    if dist.get_rank() == 0:
        support.save_tiny_model(folder / "model", family)
        transformers.GenerationConfig(max_new_tokens=7).save_pretrained(folder / "model")
        support.Workspace(folder, None).write("rows.jsonl", ROWS)
    dist.barrier()
    return [*SETTINGS, *support.pretrained(folder / "model"), support.data(folder / "rows.jsonl")]


def without_tensors(value, *rest, pack=dist.distributed_c10d._object_to_tensor):
    """Every collective of objects packs them here. On NCCL, a tensor in one would land on the card."""
    assert b"_rebuild_tensor" not in pickle.dumps(value)
    return pack(value, *rest)


def run(folder, *settings):
    with (
        mock.patch.object(dist.distributed_c10d, "_object_to_tensor", without_tensors),
        mock.patch.dict("os.environ", HF_DATASETS_CACHE=str(Path("cache").absolute())),
        mock.patch.object(fsdp, "_runs_version_1", lambda ranks: True),
    ):
        return train.train(load_recipe(SMOKE, [*settings, f"run_dir={folder}"], Notices()), SMOKE, Notices())


def run_alone(folder, *settings):
    """Rank 1 waits. The process group is hidden, or the trainer and the monitors would use it."""
    if dist.get_rank() == 0:
        with (
            mock.patch.dict("os.environ", WORLD_SIZE="1"),
            mock.patch.object(dist, "is_initialized", lambda: False),
        ):
            run(folder, *settings, "trainer=lightning")
    dist.barrier()
    return folder


def assert_same_run(folder, ours, theirs, tolerance):
    for name in ("loss", "grad_norm", "eval_loss", "initial_eval_loss", "lm_loss", "head_2_loss"):
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=tolerance), name
    assert column(ours, "step") == [1, 2, 3]
    start = load_file(folder / "model/model.safetensors")
    if (
        "load_in_4bit: true" in (ours / "recipe.yaml").read_text()
    ):  # Or the rounding would pass for an update.
        start = load_file(
            support.rounded_copy(folder / "model", ours / f"rounded{dist.get_rank()}") / "model.safetensors"
        )
    weights, expected = support.weights(ours), support.weights(theirs)
    assert weights.keys() == expected.keys() == start.keys()
    if (ours / "hf/medusa").exists():
        heads = [load_file(run / "hf/medusa/medusa_lm_head.safetensors") for run in (ours, theirs)]
        start |= {name: start["lm_head.weight"] if name.endswith("1.weight") else 0 for name in heads[0]}
        weights, expected = weights | heads[0], expected | heads[1]
    updates = [torch.cat([(x[name] - start[name]).flatten() for name in start]) for x in (weights, expected)]
    assert updates[1].any() and distance(*updates) < 10 * tolerance, distance(*updates)
    kind = transformers.AutoConfig.from_pretrained(ours / "hf").model_type
    assert support.auto_class(kind).from_pretrained(ours / "hf").generation_config.max_new_tokens == 7


def straight(name, trainer, version, *extra, family="llama", sharded=(), tolerance=1e-4, eval_rows=None):
    folder = Path(name.replace(" ", "-")).absolute()
    settings = [*prepare(folder, family), *extra]
    settings += [f"eval_loader.dataset.hf_name={eval_rows or folder / 'rows.jsonl'}", "eval_first=true"]
    settings += ["eval_interval=2ba", "eval_subset_num_batches=1"]
    with mock.patch.object(PlacedModel, "__init__", watched_init(version)):
        ours = run(
            folder / "two", *settings, f"trainer={trainer}", f"fsdp_config.version={version}", *sharded
        )
    alone = run_alone(folder / "one", *settings, "algorithms.liger=false", "device_eval_batch_size=2")
    assert_same_run(folder, ours, alone, tolerance)


def with_objective(name, trainer, version, objective, *extra, **settings):
    folder = Path(name.replace(" ", "-") + "-data").absolute()
    if dist.get_rank() == 0:
        listed = plain_loop.rows_for(objective)
        support.Workspace(folder, None).write("rows.jsonl", [*listed, *listed[1:3]])
        plain_loop.save_teacher(folder / "teacher")
    extra = [f"objective.name={objective}", support.data(folder / "rows.jsonl"), *extra]
    extra += [f"objective.teacher={folder}/teacher"] * (objective == "distill")
    straight(name, trainer, version, *extra, eval_rows=folder / "rows.jsonl", **settings)


def with_sampled_replies(name, trainer, version, *extra, sharded=(), **keys):
    """Rank 1 has fewer prompts in the first step, and none in the last. Evaluations' batches differ too."""
    folder = Path(name.replace(" ", "-")).absolute()
    if dist.get_rank() == 0:
        plain_grpo.save_model(folder / "model")
        support.Workspace(folder, None).write("rows.jsonl", plain_grpo.ROWS[:4])
    dist.barrier()
    settings = [*SETTINGS, *plain_grpo.settings(folder / "model", folder / "rows.jsonl", **keys), *extra]
    settings += [f"eval_loader.dataset.hf_name={folder}/rows.jsonl", "device_eval_batch_size=3"]
    several = [*settings, f"trainer={trainer}", f"fsdp_config.version={version}", *sharded]
    interval = "2ba" if "iterations" in keys else "3ba"
    with (  # A function fails on one rank alone, in step 3 or in an evaluation before it.
        mock.patch.object(plain_grpo, "FAILS_AFTER", 2 if dist.get_rank() == 0 else None),
        pytest.raises(RecipeError, match=r"raised ZeroDivisionError.* saved in \S+ba2\."),
    ):
        run(folder / "two", *several, "save_interval=10ba", f"eval_interval={interval}")
    if not keys.get("iterations"):  # One rank alone cannot sample step 3.
        faults = mock.patch("liger_lightning.generation.sampler.Generated.logprobs", torch.tensor(torch.nan))
        with (
            faults if dist.get_rank() == 0 else contextlib.nullcontext(),
            pytest.raises(RecipeError, match=r"logits are not finite.* saved in \S+ba2\."),
        ):
            run(folder / "two", *several, "eval_interval=3ba")
    ours = run(folder / "two", *several, "eval_interval=3ba")
    alone = run_alone(folder / "one", *settings, "algorithms.liger=false", "eval_interval=3ba")
    for metric in ("reward", "length", "entropy", "kl", "clip_ratio", "grad_norm", "loss", "eval_reward"):
        assert column(ours, metric) == pytest.approx(column(alone, metric), rel=1e-4, abs=1e-6), metric
    assert len(column(ours, "reward")) == 3 and column(ours, "eval_reward")
    torch.testing.assert_close(support.weights(ours), support.weights(alone), rtol=0, atol=2e-5)


def watched_init(version):
    init = PlacedModel.__init__

    def watched(self, model, placement):
        if placement.fsdp.sharding_strategy == "NO_SHARD":
            return init(self, model, placement)
        assert {p.device.type for p in model.parameters()} == {"meta" if dist.get_rank() else "cpu"}
        # No layer's weights have been read yet.
        assert not any(
            p.is_contiguous() and p.is_cpu for name, p in model.named_parameters() if LAYER.search(name)
        )
        init(self, model, placement)
        assert (type(self.module).__name__ == "FullyShardedDataParallel") == (version == 1)
        sharded = [name for name in self.weights if name in self.split]
        held = sum(len(self.piece(name).values) for name in sharded)
        assert 0.48 < held / sum(self.shapes[name].numel() for name in sharded) < 0.52
        # Only adapters, and the norms beside them, are on every rank.
        whole = self.weights.keys() - self.split
        assert not whole or placement.sharding.replicates_trained
        assert all(name in self.trained or len(self.shapes[name]) == 1 for name in whole), whole

    return watched


def resumed(name, *extra):
    """Two ranks under FSDP1 save shards; one process and FSDP2 each go on; so does FSDP1, from one file."""
    folder = Path(name.replace(" ", "-")).absolute()
    settings = [*prepare(folder, "llama"), *extra, "save_interval=1ba", "max_duration=4ba"]
    expected = run_alone(folder / "straight", *settings)
    ours, shards = folder / "resumed", "fsdp_config.state_dict_type=sharded"
    run(ours, *settings, "max_duration=1ba", f"trainer={TRAINERS[-1]}", "fsdp_config.version=1", shards)
    dcp_to_torch_save(ours / "checkpoints/ba1.shards", plain := folder / f"plain{dist.get_rank()}.pt")
    stored, wanted = torch.load(plain), torch.load(expected / "checkpoints/ba1.pt", "cpu")["weights"]
    torch.testing.assert_close(
        {name: stored[f"weights.{name}"] for name in wanted}, wanted, rtol=0, atol=2e-6
    )
    run(ours, *settings, "max_duration=2ba", "fsdp_config.version=2")
    assert (ours / "checkpoints/ba2.pt").is_file()
    run(
        ours, *settings, "max_duration=3ba", "fsdp_config.version=1", shards, "save_num_checkpoints_to_keep=1"
    )
    assert [path.name for path in ours.glob("checkpoints/ba*")] == ["ba3.shards"]
    if dist.get_rank() == 0:
        shutil.copytree(ours / "checkpoints/ba3.shards", folder / "damaged")
        with (folder / "damaged/__1_0.distcp").open("r+b") as file:
            file.seek(2000)
            file.write(b"harm")
    dist.barrier()
    with pytest.raises(RecipeError, match=r"__1_0\.distcp does not match its checksum"):
        run(folder / "refused", *settings, "fsdp_config.version=2", f"load_path={folder}/damaged")
    ours = run_alone(folder / "last", *settings, f"load_path={ours}/checkpoints/ba3.shards")
    assert column(ours, "loss") == pytest.approx(column(expected, "loss")[3:], rel=1e-5)
    torch.testing.assert_close(support.weights(ours), support.weights(expected), rtol=0, atol=2e-6)


def planned(name, *extra):
    """Each step runs under another plan and trainer, from the checkpoint of the step before."""
    folder = Path(name.replace(" ", "-")).absolute()
    settings = [*prepare(folder, "llama"), *extra, "save_interval=1ba", "algorithms.liger={}"]
    size = dist.get_world_size()
    if extra:
        plans = [
            ShardingPlan(size, 1, replicates_frozen=True, replicates_trained=True, splits_head=True),
            ShardingPlan(1),
            ShardingPlan(size, replicates_trained=True, prefetch=2),
        ]
    else:
        plans = [ShardingPlan(size, 2, splits_head=True, defers_sum=True), ShardingPlan(1)]
        plans += [ShardingPlan(size, 1, splits_head=True, defers_sum=True)]
    if size > 2 and torch.__version__ >= "2.8":  # Before that, gloo cannot average between FSDP2's replicas.
        plans[1] = replace(plans[0], shards=2)
    for step, plan in enumerate(plans, 1):
        last = [] if step == 3 else [f"max_duration={step}ba", "callbacks.hf_checkpointer=false"]
        auto = "fsdp_config={sharding_strategy: AUTO, state_dict_type: sharded}"
        trainer = TRAINERS[(step // 3 + len(extra)) % len(TRAINERS)]
        with mock.patch.object(sharding, "choose_plan", return_value=plan), counted_calls() as calls:
            run(folder / "several", *settings, auto, *last, f"trainer={trainer}")
        assert calls["block"] and calls["score"], calls
    assert_same_run(
        folder, folder / "several", run_alone(folder / "one", *settings, "algorithms.liger=false"), 1e-4
    )


def beside_bfloat16(name):
    """torch 2.7 cannot hold two dtypes in a unit, and the fp32 adapters are in none."""
    folder = Path(name.replace(" ", "-")).absolute()
    settings = [*prepare(folder, "llama"), LORA, "model.master_weights_dtype=bfloat16", "trainer=lightning"]
    ours, alone = (
        run(folder / "two", *settings, "fsdp_config.version=2"),
        run_alone(folder / "one", *settings),
    )
    for metric in ("loss", "grad_norm"):
        assert column(ours, metric) == pytest.approx(column(alone, metric), rel=2e-2)


def stored_by_the_last_release(name, run_name, plan):
    """Its run has the metrics of four steps, and the checkpoint of the second."""
    folder = Path(name.replace(" ", "-")).absolute()
    if dist.get_rank() == 0:
        shutil.copytree(Path(__file__).parents[1] / "stored/2", folder)
        shutil.copytree(support.TOKENIZER, folder / "tokenizer")
    dist.barrier()
    expected, path = column(folder / run_name, "loss"), folder / f"{run_name}.yaml"
    auto = ["fsdp_config.sharding_strategy=AUTO", "device_train_microbatch_size=1"]
    with (
        ExitStack() as stack,
        mock.patch.dict("os.environ", HF_DATASETS_CACHE=str(folder / "cache")),
        mock.patch.object(sharding, "choose_plan", return_value=plan),
    ):
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        dist.barrier()
        train.train(load_recipe(path, auto, Notices()), path, Notices())
    dist.barrier()
    assert len(expected) == 4 and column(folder / run_name, "loss") == pytest.approx(expected, rel=1e-4)
    assert (folder / run_name / "hf").is_dir()


def case(name, function, *arguments, **settings):
    CASES[name] = partial(function, name, *arguments, **settings)


CASES = {}
_CHECKPOINTED = ["fsdp_config.activation_checkpointing=true", "fsdp_config.activation_cpu_offload=true"]
_LION = ["optimizer.name=decoupled_lionw", "optimizer.eps=null"]
_UNFUSED = [*PACKED, "algorithms.liger=false"]  # Ranks then need unequal numbers of forwards.
case(
    "fsdp2 tied",
    straight,
    "lightning",
    2,
    family="mpt",
    sharded=["fsdp_config.sharding_strategy=SHARD_GRAD_OP"],
)
# Short rows and long ones take different frequencies.
_FACTORS = f"short_factor: {[1.0] * 8}, long_factor: {[4.0] * 8}, original_max_position_embeddings: 32"
_LONG_ROPE = f"model.config_overrides.rope_scaling={{rope_type: longrope, factor: 4.0, {_FACTORS}}}"
case("fsdp2 long rope", straight, "lightning", 2, _LONG_ROPE)
case("fsdp2 lion", straight, TRAINERS[-1], 2, *_LION, sharded=_CHECKPOINTED, tolerance=1e-3)
_AUTO_MICROBATCH = [
    "device_train_microbatch_size=auto",
    "fsdp_config.memory_gib=1",
    "device_eval_batch_size=1",
]
case("fsdp2 auto microbatch", straight, "lightning", 2, sharded=_AUTO_MICROBATCH)
case("fsdp2 packed", straight, TRAINERS[-1], 2, *_UNFUSED)
case("fsdp1 packed", straight, "lightning", 1, *PACKED, sharded=_CHECKPOINTED)
case("fsdp1 tied", straight, TRAINERS[-1], 1, family="mpt")
for _version, _first, _second in ((1, TRAINERS[-1], "lightning"), (2, "lightning", TRAINERS[-1])):
    _name = f"objective fsdp{_version}"
    case(f"{_name} dpo", with_objective, _first, _version, "dpo")
    case(f"{_name} kto", with_objective, _second, _version, "kto", LORA, "optimizer.lr=1e-2")
    case(f"{_name} distill", with_objective, _first, _version, "distill")
    _medusa = ["objective.heads=2", f"objective.train_backbone={_version == 2}"]
    case(f"{_name} medusa", with_objective, _second, _version, "medusa", *_medusa)
_DDP = ["fsdp_config.sharding_strategy=NO_SHARD"]
case("objective fsdp2 precomputed", with_objective, "lightning", 2, "dpo", "objective.reference=precomputed")
case("objective ddp kto", with_objective, TRAINERS[-1], 2, "kto", "optimizer.lr=1e-2", sharded=_DDP)
case("objective ddp orpo", with_objective, "lightning", 2, "orpo", sharded=_DDP)
case("grpo fsdp2", with_sampled_replies, "lightning", 2, beta=0.1, scale_rewards="batch")
case("grpo fsdp1 lora", with_sampled_replies, TRAINERS[-1], 1, LORA, beta=0.1, iterations=3, loss_type="grpo")
case("grpo ddp", with_sampled_replies, TRAINERS[-1], 2, sharded=_DDP, loss_type="dr_grpo")
# Some experts get no token in a step, and no tower ever gets an image.
_KINDS = {
    "qwen3_moe": [],
    "qwen3_moe lora": [ON_EXPERTS],
    "gpt_oss": [],
    "gpt_oss lora": [ON_EXPERTS],
    "gemma3": [],
    "gemma3 lora": [LORA],
    "gemma3 4-bit": [LORA, "model.load_in_4bit=true"],
    "gemma4": [],
    "gemma4 unfused": ["algorithms.liger=false"],  # Its layers have buffers.
    "mistral3": [],
    "mistral3 unfused": ["algorithms.liger=false"],
}
_REFUSED = {"fsdp1 qwen3_moe lora", "fsdp1 gpt_oss lora", "fsdp1 gemma3 4-bit", "fsdp2 gemma3 4-bit"}
_USUAL = {"ddp gemma3 4-bit", "ddp mistral3 unfused", "fsdp1 gemma4 unfused", "fsdp2 qwen3_moe lora"}
for _engine, _kind, _trainer in product(("ddp", "fsdp1", "fsdp2"), () if BEFORE_5 else _KINDS, TRAINERS):
    _name = f"{_engine} {_kind}"
    if _name not in _REFUSED if ALL_FAMILIES else _name in _USUAL and _trainer == TRAINERS[-1]:
        _how = {"family": _kind.split()[0], "sharded": _DDP * (_engine == "ddp")}
        case(
            f"{_name} {_trainer}", straight, _trainer, 1 if _engine == "fsdp1" else 2, *_KINDS[_kind], **_how
        )
case("fsdp2 planned", planned)
case("fsdp2 planned lora", planned, LORA)
case("fsdp2 two dtypes", beside_bfloat16)
case("stored shards", stored_by_the_last_release, "shards", ShardingPlan(2, 1, defers_sum=True))
case("stored lora", stored_by_the_last_release, "lora", ShardingPlan(2, replicates_trained=True))
case("resumed", resumed)
case("resumed lora", resumed, LORA)
for _version in (1, 2) if DEVICE == "cuda" else ():
    for _trainer, _mixed in zip(TRAINERS, ("DEFAULT", "PURE"), strict=False):
        _bf16 = ["precision=amp_bf16", f"fsdp_config.mixed_precision={_mixed}"]
        case(f"bf16 {_trainer} {_version}", straight, _trainer, _version, sharded=_bf16, tolerance=2e-2)
    _half = {"sharded": ["precision=amp_bf16"], "tolerance": 2e-2}
    case(f"bf16 distill {_version}", with_objective, "lightning", _version, "distill", **_half)
