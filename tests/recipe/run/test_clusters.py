"""SLURM's tasks, the memory of four sharded ranks, and one rank over NCCL."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

from liger_lightning import distributed
from liger_lightning.recipe.export import model_writer
from liger_lightning.recipe.model.placement import Placement
from tests.recipe.processes import Launch, command, finish, group
from tests.recipe.support import (
    ROOT,
    SHORT,
    SMOKE,
    column,
    cpu_environment,
    free_port,
    pretrained,
    read_jsonl,
    save_tiny_model,
)

TRAIN = ["train", SMOKE, *SHORT]


def tasks(count, **more):
    own = [{"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(count)]
    return [task | {"SLURM_NTASKS": str(count), "SLURM_STEP_NUM_TASKS": str(count)} | more for task in own]


def test_the_tasks_of_a_bare_srun_join_one_run_or_are_refused(work):
    with Launch(work.path, tasks(2), command, *TRAIN) as launch:
        assert launch.statuses() == [1, 1] and launch.output.count("export MASTER_ADDR") == 2
    with Launch(work.path, tasks(4, SLURM_NNODES="2")[2:3], command, *TRAIN) as launch:
        assert launch.statuses() == [1] and "--distribution=block" in launch.output
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert "on 2 ranks" in finish(work.path, tasks(2, **address), command, *TRAIN, "max_duration=1ba")
    assert len(list(work.path.glob("runs/*/hf"))) == len(list(work.path.glob("runs/*"))) == 1
    script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH"}
    assert "on 1 rank " in finish(work.path, [script], command, "check", SMOKE, *SHORT)


def test_the_slurm_script_gives_its_tasks_an_address_and_the_recipe(tmp_path):
    fakes = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'echo "$MASTER_ADDR $MASTER_PORT"; printf "%s\\n" "$@"',
    }
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "nodes"}
    script = ["bash", ROOT / "recipes/slurm.sh", "my recipe.yaml", "seed=1"]
    address, *words = subprocess.check_output(script, env=job, text=True).splitlines()
    assert address == "first 20007"
    assert words[-5:] == ["train", "my recipe.yaml", "run_name=job-7", "autoresume=true", "seed=1"]


def _measure(*models):
    """Prints the peak of resident memory through a run of each model."""
    dist.init_process_group("gloo")
    settings = [*SHORT, "model.peft_config={r: 2, target_modules: [q_proj]}", "fsdp_config.version=2"]
    settings += ["max_duration=1ba", "max_seq_len=24", "global_train_batch_size=4", "algorithms.liger=false"]
    settings += ["device_train_microbatch_size=1"]
    for model in models:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        # Lightning removes WORLD_SIZE when it ends.
        with mock.patch.dict(os.environ), mock.patch.object(model_writer, "_SMALLEST_FILE", 0):
            assert command("train", SMOKE, *pretrained(model), *settings, f"run_dir={model}-run") == 0
        print(re.search(r"VmHWM:\s+\d+", Path("/proc/self/status").read_text())[0])


def measure_four_ranks(folder, *models):
    print(finish(Path(folder), group(4), _measure, *map(Path, models)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_of_four_ever_holds_the_whole_model(work):
    """Through loading, a step, a checkpoint, the export and its proof. A layer has 10 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4}
    # Four layers are as many as are ever in flight, so further ones add only what a rank keeps.
    depths = 4, int(os.environ.get("LIGER_LAYERS", 18))
    models = [save_tiny_model(work.path / f"{n}", "llama", **sizes, num_hidden_layers=n) for n in depths]
    small, large = ((model / "model.safetensors").stat().st_size / 1024 for model in models)
    # glibc keeps freed blocks of under 32 MiB, as a test's weights are and a real model's are not.
    variables = cpu_environment(work.path) | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    code = "import sys, tests.recipe.run.test_clusters as tests; tests.measure_four_ranks(*sys.argv[1:])"
    output = subprocess.check_output(
        [sys.executable, "-c", code, work.path, *models], env=variables, text=True
    )
    peaks = [int(peak) for peak in re.findall(r"VmHWM:\s+(\d+)", output)]
    shares = [
        (after - before) / (large - small) for before, after in zip(peaks[::2], peaks[1::2], strict=True)
    ]
    print(f"{(large - small) / 1024:.0f} MiB more weights raise each rank's peak by these shares: {shares}")
    assert len(shares) == 4 and max(shares) < 0.6
    assert len(list(work.path.glob(f"{depths[1]}-run/hf/model-*.safetensors"))) > 4


def _word_tokenizer(folder):
    words = ["<unk>", "</s>", *map(str, range(62))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")
    made.save_pretrained(folder)


def _moving_inputs_as_on_a_gpu():
    """On a GPU alone, FSDP2 moves a call's arguments to the device, and up to torch 2.11 it needs one."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
    from torch.distributed.utils import _to_kwargs

    begin = FSDPState._root_pre_forward

    def moved(state, module, args, kwargs):
        (args,), (kwargs,) = _to_kwargs(*begin(state, module, args, kwargs), state._device, False)
        return args, kwargs

    FSDPState._root_pre_forward = moved


def _on_one_rank(backend):
    """FSDP is made to take the one rank as a mesh, so that every collective runs."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    _word_tokenizer("model")
    rows = [{"prompt": f"{n} {n + 1}", "response": f" {n + 2}" * (1 + n % 5)} for n in range(16)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    loader = {"dataset": {"hf_name": "rows.jsonl"}}
    recipe = {
        "model": {"pretrained_model_name_or_path": "model"},
        **{"train_loader": loader, "eval_loader": loader, "eval_interval": "2ba", "max_seq_len": 32},
        **{"global_train_batch_size": 4, "device_train_microbatch_size": 2, "max_duration": "4ba"},
        **{"optimizer": {"lr": 1e-3}, "algorithms": {"liger": {}}, "autoresume": True, "progress_bar": False},
        "callbacks": {"generate_callback": {"prompts": ["1 2"], "interval": "2ba", "max_new_tokens": 3}},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    if backend == "nccl":
        torch.cuda.set_device(0)
    else:
        _moving_inputs_as_on_a_gpu()
    dist.init_process_group(backend)

    apply_plan = distributed.apply_plan
    distributed.apply_plan = lambda model, plan, *rest, **options: apply_plan(
        model, replace(plan, shards=2), *rest, **options
    )

    def train(run, *settings, version=None):
        sharding = [f"fsdp_config.version={version}"] if version else []
        with mock.patch.dict(os.environ), mock.patch.object(Placement, "is_sharded", bool(version)):
            assert command("train", "recipe.yaml", f"run_dir={run}", *settings, *sharding) == 0

    trainers = [f"trainer={name}" for name in ("lightning", "composer") if find_spec(name)]
    first, second = (1, 2) if backend == "nccl" else (2, 2)  # FSDP1 needs a GPU.
    train("plain", trainers[0])
    train("resumed", trainers[-1], "max_duration=1ba", "fsdp_config.state_dict_type=sharded", version=first)
    train("resumed", trainers[0], "max_duration=2ba", version=second)
    train("resumed", trainers[-1], "max_duration=3ba")
    train("resumed", trainers[0], "fsdp_config.state_dict_type=sharded", version=second)
    with mock.patch.dict(os.environ):
        assert (
            command("export", "resumed", "--step", "1", "callbacks.hf_checkpointer.precision=bfloat16") == 0
        )
    train("lora", trainers[-1], "model.peft_config={r: 2, target_modules: all-linear}", version=second)
    dist.destroy_process_group()


def check_a_group_of_one(work, backend):
    (rank,) = group(1)
    rank |= {"LOCAL_WORLD_SIZE": "1", "NODE_RANK": "0"}
    if backend == "nccl":
        rank |= {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
            "NCCL_SOCKET_IFNAME": "lo",
        }
    output = finish(work.path, [rank], _on_one_rank, backend)
    plain, resumed = work.path / "plain", work.path / "resumed"
    assert output.count("Resuming after") == 3 and output.count("Loaded again") == 7
    names = [path.name for path in sorted((resumed / "checkpoints").iterdir())]
    assert names == ["ba1.shards", "ba2.pt", "ba3.pt", "ba4.shards"]
    # On a GPU, FSDP also rounds the norms' weights to bf16.
    assert column(resumed, "loss") == pytest.approx(
        column(plain, "loss"), rel=2**-7 if backend == "nccl" else 1e-5
    )
    assert column(resumed, "tokens/real") == column(plain, "tokens/real")
    assert (
        column(resumed, "guard/skipped_steps") == [0] * 4 and min(column(resumed, "memory/weights_mem")) > 0
    )
    assert [row["step"] for row in read_jsonl(resumed / "samples.jsonl")] == [1, 2, 3, 4]
    assert read_jsonl(resumed / "rewrite.json")[0]["backend"] == ("triton" if backend == "nccl" else "torch")


def test_gloo_with_one_rank_saves_resumes_and_monitors(work):
    check_a_group_of_one(work, "gloo")


@pytest.mark.gpu
def test_nccl_with_one_rank_saves_resumes_and_monitors(work):
    check_a_group_of_one(work, "nccl")
