"""Finetune a small chat model and show a reply before and after. Takes `key=value` overrides."""

import importlib.util
import json
import sys
import time
from pathlib import Path

import torch
import transformers
from omegaconf import OmegaConf

from liger_lightning.cli import main as liger_lightning

YAMLS = Path(__file__).resolve().parents[1] / "yamls"
QUESTION = "What is the capital of Spain?"  # Not in the training data.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def download(name: str) -> str | None:
    """The model's folder, from the Hub or else the cache. Nothing after this needs the network."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except Exception as error:  # Each way of having no network has its own type.
        print(f"{name} cannot be downloaded ({type(error).__name__}).")
        return None
    return folder if Path(folder, "model.safetensors").exists() else None


def load(folder: str | Path) -> torch.nn.Module:
    # Newer transformers would otherwise fetch kernels from the Hub.
    options = {"use_kernels": False} if hasattr(transformers.PreTrainedModel, "use_kernels") else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


def reply(model: torch.nn.Module, tokenizer_name: str | Path, chat: bool) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    text = QUESTION
    if chat:
        turn = [{"role": "user", "content": QUESTION}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, add_special_tokens=not chat, return_tensors="pt").input_ids.to(DEVICE)
    output = (
        model.to(DEVICE)
        .eval()
        .generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=30,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
    )
    return repr(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))


def main(overrides: list[str]) -> int:
    transformers.logging.disable_progress_bar()
    recipe = YAMLS / "quickstart.yaml"
    name = OmegaConf.load(recipe).model.pretrained_model_name_or_path
    print(f"Fetching {name} ...", flush=True)
    folder = download(name)
    chat = folder is not None
    if folder is not None:
        overrides = [
            f"model.pretrained_model_name_or_path={json.dumps(folder, ensure_ascii=False)}",
            *overrides,
        ]
        before = reply(load(folder), folder, chat)
    else:
        print("No Hub in reach: running yamls/smoke.yaml, a tiny Llama from random weights, instead.")
        recipe = YAMLS / "smoke.yaml"
        config = transformers.AutoConfig.for_model(**OmegaConf.load(recipe).model.config_overrides)
        torch.manual_seed(17)  # The recipe's default seed, so these are the weights that it starts from.
        before = reply(transformers.AutoModelForCausalLM.from_config(config), YAMLS / "tiny-tokenizer", chat)

    run = Path("runs", f"quickstart-{time.strftime('%Y%m%d-%H%M%S')}")
    trainer = "composer" if importlib.util.find_spec("composer") else "lightning"
    if status := liger_lightning(["train", str(recipe), f"trainer={trainer}", *overrides, f"run_dir={run}"]):
        return status

    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [step[key] for step in steps for key in ("initial_eval_loss", "eval_loss") if key in step]
    print("\nHeld-out loss:", " -> ".join(f"{loss:.3f}" for loss in losses))
    print(f"Question: {QUESTION}\nBefore:   {before}")
    print(f"After:    {reply(load(run / 'hf'), run / 'hf', chat)}")
    print(f"\nPlots: liger-lightning report {run}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
