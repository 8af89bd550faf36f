"""Running recipes as a user does, and a plain float64 loop to compare them with."""

import copy
import importlib.util
import json
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from liger_lightning.cli import main
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.memory import fitted
from liger_lightning.recipe.plan import make_plan
from liger_lightning.recipe.ranks import Ranks

ROOT = Path(__file__).parents[2]
SMOKE = SHIPPED / "smoke.yaml"
TOKENIZER = SHIPPED / "tiny-tokenizer"
SAMPLE = SHIPPED / "data" / "train.jsonl"
SHORT = ["trainer=lightning", "precision=fp32", "eval_loader=null", "max_duration=3ba", "progress_bar=false"]
# For a test that is too slow to run under both. One of the two stacks has no Composer.
ONE_TRAINER = "composer" if importlib.util.find_spec("composer") else "lightning"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]  # For peft's `target_parameters`.
TINY = {
    "llama": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 2},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
}
TINY["qwen2"] = TINY["llama"] | {"num_key_value_heads": 1}
_MIXTURE = TINY["qwen2"] | {"head_dim": 16, "num_experts_per_tok": 2}
TINY["qwen3_moe"] = _MIXTURE | {"num_experts": 16, "moe_intermediate_size": 8}
TINY["gpt_oss"] = _MIXTURE | {"num_local_experts": 16, "intermediate_size": 32, "sliding_window": 8}
_TEXT = TINY["qwen2"] | {"vocab_size": 512, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 1}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SEES = {"image_size": 28, "patch_size": 14}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
TINY["gemma3"] = {"text_config": _TEXT | _WINDOWS, "vision_config": _TOWER | _SEES}
TINY["mistral3"] = {
    "text_config": _TEXT | {"model_type": "mistral"},
    "vision_config": _TOWER | _SEES | {"model_type": "pixtral", "head_dim": 8},
}
_PER_LAYER = {"global_head_dim": 32, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
TINY["gemma4"] = {
    "text_config": _TEXT | _WINDOWS | _PER_LAYER,
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
TINY["qwen3_5"] = {
    "text_config": _TEXT | _HYBRID | {"linear_num_value_heads": 2},
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 32,
    },
}
TINY["granite"] = TINY["llama"] | {"logits_scaling": 0.25}


def shared(path):
    if not (found := ROOT.parent / "shared" / path).exists():
        pytest.skip(f"../shared/{path} is absent")
    return found


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TOKENIZER)


def auto_class(kind):
    is_wrapper = "vision_config" in TINY.get(kind, ())
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def save_tiny_model(folder, kind, **settings):
    torch.manual_seed(0)
    settings = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1} | TINY[kind] | settings
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    auto_class(kind).from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_as_bin(folder):
    """Stores a model's weights as transformers did before safetensors."""
    tensors = load_file(folder / "model.safetensors")
    torch.save({name: x.clone() for name, x in tensors.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def rounded_copy(source, folder, kind="nf4", nested=True, dense=("vision",)):
    """The model with each layer's matrices at the values that bitsandbytes rounds them to."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name, x in tensors.items():
        if ".layers." in name and x.ndim == 2 and not any(part in name for part in dense):
            packed = quantize_4bit(x, quant_type=kind, compress_statistics=nested)
            tensors[name] = dequantize_4bit(*packed).view_as(x)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def pretrained(folder):
    return ["model=null", f"model.pretrained_model_name_or_path={folder}"]


def data(path):
    return f"train_loader.dataset.hf_name={path}"


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def column(run, name):
    return [row[name] for row in read_jsonl(run / "metrics.jsonl") if name in row]


def weights(run, export="hf"):
    return load_file(run / export / "model.safetensors")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def cpu_environment(folder):
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | settings | {"PYTHONPATH": path, "HF_DATASETS_CACHE": str(folder / "cache")}


class Workspace:
    def __init__(self, path, capsys):
        self.path, self._capsys, self._runs = path, capsys, 0
        self.out = self.err = ""

    def command(self, *arguments):
        status = main([str(argument) for argument in arguments])
        self.out, self.err = self._capsys.readouterr()
        return status

    def train(self, *overrides, recipe=SMOKE, run=None, short=True):
        self._runs += 1
        folder = self.path / (run or f"run{self._runs}")
        status = self.command("train", recipe, *(SHORT if short else ()), f"run_dir={folder}", *overrides)
        assert status == 0, self.err
        return folder

    def refusal(self, *overrides, recipe=SMOKE, command="train", short=True):
        """The one message of a command that must fail."""
        assert self.command(command, recipe, *(SHORT if short else ()), *overrides) == 1
        message = self.err[self.err.index("liger-lightning:") :].strip()
        assert str(recipe) in message
        return message

    def plan(self, *overrides, recipe=SMOKE):
        notices = Notices()
        loaded = load_recipe(recipe, [*SHORT, *overrides], notices)
        return fitted(make_plan(loaded, recipe.parent, Ranks.from_environment(), notices))

    def examples(self, *overrides):
        """Each training example as (all of its text, its supervised text)."""
        plan = self.plan(*overrides)
        examples = [example for row in range(len(plan.train)) for example in plan.train.examples(row)]
        return [
            tuple(plan.tokenizer.decode(part.tolist()) for part in (ids, ids[on])) for ids, on in examples
        ]

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path


def reference(folder, steps, lr, clip=1.0):
    """Losses, gradient norms and the model after AdamW in float64. A step is rows, run one by one."""
    model, encode = transformers.AutoModelForCausalLM.from_pretrained(folder).double(), tokenizer().encode
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0)
    losses, norms = [], []
    for rows in steps:
        terms = []
        for row in rows:
            prompt, response = encode(row["prompt"]), [*encode(row["response"], add_special_tokens=False), 1]
            logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            terms.append(torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="none"))
        loss = torch.cat(terms).mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        optimizer.step()
    return losses, norms, model


# Responses of 1 to about 100 tokens, so that any weighting but by token shows.
UNEVEN = [{"prompt": f"Count {n}:", "response": "x" * n} for n in (1, 98, 3, 40, 2, 70, 9, 1, 55)]
IN_ORDER = ["train_loader.dataset.shuffle=false", "scheduler=null", "optimizer.lr=1e-3"]
