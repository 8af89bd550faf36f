"""Unsloth as a contender. It must be imported before transformers, and it loads models from a folder."""

import json
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from . import machine
from .processes import Result
from .workloads import PROJECTIONS, Workload, draw_adapters

FOLDER = "LIGER_BENCHMARK_MODEL"
_MARK = "result: "


def _folder(workload: Workload) -> str:
    return f"{os.environ[FOLDER]}-{zlib.crc32(repr(workload.model).encode()):x}"


def save(workload: Workload) -> Result:
    if Path(_folder(workload)).exists():
        return {}
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"<pad>": 0, "<s>": 1, "</s>": 2, "a": 3}, []))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    reader: Any = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    if workload.image:  # It loads such a model only with a processor, whose classes need torchvision.
        images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
        reader = transformers.Qwen3VLProcessor(images, reader, videos, chat_template="{{ messages }}")
    reader.save_pretrained(_folder(workload))
    workload.base(machine.device()).save_pretrained(_folder(workload))
    return {}


def targets(workload: Workload, model: torch.nn.Module) -> str | list[str]:
    """The layers that the other contenders adapt. Unsloth has a meaning of its own for "all-linear"."""
    if workload.image:
        return rf".*language_model.*\.({'|'.join(PROJECTIONS)})"
    linears = (name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear))
    return sorted({name.rpartition(".")[2] for name in linears} - {"lm_head"})


def load(workload: Workload, device: torch.device, layers: int | None) -> Any:
    loader = getattr(sys.modules["unsloth"], "FastVisionModel" if workload.image else "FastLanguageModel")
    checkpoints = {"use_gradient_checkpointing": "unsloth" if workload.tight else False}
    model, _ = loader.from_pretrained(
        _folder(workload),
        max_seq_length=workload.length,
        dtype=torch.bfloat16,
        load_in_4bit=workload.four_bit,
        full_finetuning=not workload.lora_rank,
        **checkpoints,
    )
    if not workload.lora_rank:
        return model.train()
    adapters = {"r": workload.lora_rank, "lora_alpha": 8, "lora_dropout": workload.lora_dropout}
    model = loader.get_peft_model(model, target_modules=targets(workload, model), **adapters, **checkpoints)
    draw_adapters(model)
    return model.train()


def measure(*job: Any) -> Iterator[Result]:
    """`loop.measure`, in an interpreter of its own."""
    code = "import unsloth; from benchmarks.unsloth_peer import serve; serve()"
    settings = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    process: Any = subprocess.Popen(
        [sys.executable, "-c", code, pickle.dumps(job).hex()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        cwd=Path(os.environ[FOLDER]).parent,  # It writes generated code where it runs.
        text=True,
    )
    for line in process.stdout:
        if line.startswith(_MARK):
            yield json.loads(line.removeprefix(_MARK))
            print(file=process.stdin, flush=True)
    sys.stderr.flush()
    os._exit(1)  # The worker's log, which has the traceback, becomes the result.


def serve() -> None:
    from . import loop

    for result in loop.measure(*pickle.loads(bytes.fromhex(sys.argv[1]))):
        print(f"\n{_MARK}{json.dumps(result)}", flush=True)
        sys.stdin.readline()
