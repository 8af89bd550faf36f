"""Chooses a recipe's settings from the model, the rows and this machine."""

import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from transformers import PretrainedConfig

from .. import memory
from ..config.parse import Notices
from ..data import preview
from ..data.cells import as_flag
from ..data.columns import Row
from ..errors import RecipeError
from ..model import models, quantisation
from ..plan import Plan, position_limit
from .draft import Draft

_DOCUMENT_TOKENS, _MOST_TOKENS, _FEWEST_TOKENS, _ROUNDED_TO = 2048, 32768, 256, 64
_SMALL_MODEL = 500_000_000  # Parameters.
_MUCH_DATA = 50_000_000  # Supervised tokens.
_FEWEST_TO_HOLD_OUT, _MOST_HELD_OUT = 5, 500
_STEPS_BETWEEN_SAVES = 500
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# For fewer examples than the first number: the rows of a step, and the epochs.
_SCHEDULES = ((100, 4, 3), (1000, 8, 3), (10_000, 16, 2), (math.inf, 32, 1))


class Method(NamedTuple):
    """This is a way to train. They are tried in order of the memory that they need."""

    lora: bool
    recompute: str | None = None
    four_bit: bool = False


def choose_all(draft: Draft) -> None:
    _choose_for_machine(draft)
    # These stand in until the rows have been counted.
    draft.choose("max_seq_len", _FEWEST_TOKENS)
    draft.choose("optimizer.name", "adamw")
    draft.choose("optimizer.lr", 1.0)
    draft.choose("max_duration", "1ep")
    draft.choose("global_train_batch_size", 1)
    recipe = draft.recipe()
    config = models.load_config(recipe.model, Notices())
    has_template = bool(models.load_tokenizer(recipe.tokenizer, recipe.model).chat_template)
    row = preview.first_row(recipe.train_loader.dataset.sources[0], Path.cwd(), recipe.seed)
    is_text = _choose_layout(draft, row, has_template)
    _choose_for_evaluation(draft)
    is_continued = bool(recipe.model.pretrained_lora_id_or_path)
    if quantisation.cause(recipe.model, config) and not is_continued:
        draft.choose("model.peft_config", _LORA)
    plan = _choose_length(draft, config, is_text)
    _choose_steps(draft, plan)
    plan = _choose_method(draft, plan)
    _choose_rate(draft, plan)
    _choose_checkpoints(draft, plan)


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _choose_for_machine(draft: Draft) -> None:
    if not importlib.util.find_spec("composer"):
        draft.choose("trainer", "lightning", "Composer, the default, is not installed.")
    if draft.ranks.device.type != "cuda":
        draft.choose("precision", "fp32", "This machine has no GPU. On one, use amp_bf16.")
    elif not _has_bf16(draft.ranks.device):
        draft.choose("precision", "amp_fp16", "This card has no bf16.")
    draft.choose("algorithms.liger", {}, "Fuses the model's layers, and skips padding.")
    draft.choose("algorithms.gradient_clipping", {"clipping_threshold": 1.0})


def _choose_layout(draft: Draft, row: Row, has_template: bool) -> bool:
    """Chooses the objective and the template. Returns whether the rows are plain text."""
    if {"chosen", "rejected"} <= row.keys():
        draft.choose("objective.name", "dpo", "Each row has a chosen and a rejected answer.")
    elif "per_step_logits" in row:
        draft.choose("objective.name", "distill", "The rows hold a teacher's outputs.")
    elif "prompt" in row and as_flag(row.get("label")) is not None:
        draft.choose("objective.name", "kto", "Each row's label says whether its answer is desirable.")
    key, columns = "train_loader.dataset.chat_template", ", ".join(row)[:80]
    if preview.is_conversation(row):
        draft.choose(key, True, f"The rows ({columns}) are conversations, and the replies are learned.")
    elif preview.has_prompt(row):
        how = "the model's chat template formats them" if has_template else "the model has no chat template"
        draft.choose(key, has_template, f"The rows ({columns}) are prompts with answers, and {how}.")
    else:
        draft.choose(key, False, f"The rows ({columns}) have no prompt to format, and are taken as they are.")
        return "text" in row
    return False


def _choose_for_evaluation(draft: Draft) -> None:
    """Formats a typed `eval_loader` as the training rows are formatted, since it inherits nothing."""
    recipe = draft.recipe()
    if recipe.eval_loader and not recipe.eval_loader.dataset.mix:
        dataset = recipe.train_loader.dataset
        draft.choose("eval_loader.dataset.chat_template", dataset.chat_template, "As in training.")
        draft.choose("eval_loader.dataset.chat_template_kwargs", dataset.chat_template_kwargs)


def _choose_length(draft: Draft, config: PretrainedConfig, is_text: bool) -> Plan:
    """Returns a plan that has counted the rows' tokens."""
    limit = min(position_limit(config)[1] or _MOST_TOKENS, _DOCUMENT_TOKENS if is_text else _MOST_TOKENS)
    draft.choose("max_seq_len", limit)
    plan = draft.plan()
    feeds = [plan.train, plan.eval] if plan.eval else [plan.train]
    longest = max(feed.longest for feed in feeds)
    reason = f"The longest example has {longest:,} tokens, so none is cut."
    if any(x.counts.truncated or x.counts.split or x.counts.overlong for feed in feeds for x in feed.sets):
        longest, reason = limit, "Longer documents are split." if is_text else "Longer examples are cut."
        reason += " The model has no more positions." if limit == position_limit(config)[1] else ""
    draft.choose("max_seq_len", min(math.ceil(longest / _ROUNDED_TO) * _ROUNDED_TO, limit), reason)
    return plan


def _choose_steps(draft: Draft, plan: Plan) -> None:
    rows = len(np.unique(np.concatenate([tokenised.fingerprints for tokenised in plan.train.sets])))
    if not plan.eval and rows >= _FEWEST_TO_HOLD_OUT:
        share = float(f"{min(0.1, _MOST_HELD_OUT / rows):.1g}")
        count = max(round(share * rows), 1)
        reason = f"Holds out {count:,} of {rows:,} different rows, to tell learning from memorising."
        draft.choose("train_loader.dataset.eval_fraction", share, reason)
    if plan.eval or rows >= _FEWEST_TO_HOLD_OUT:
        draft.choose("eval_first", True)
    examples = len(plan.train)
    size, epochs = next((size, epochs) for limit, size, epochs in _SCHEDULES if examples < limit)
    reason = (
        "A small set needs several passes." if epochs > 1 else "One pass over a set of this size is enough."
    )
    draft.choose("max_duration", f"{epochs}ep", reason)
    reason = f"Rows in a step, chosen for a set of {examples:,} examples."
    draft.choose("global_train_batch_size", size, reason)


def _choose_checkpoints(draft: Draft, plan: Plan) -> None:
    if plan.schedule.steps > _STEPS_BETWEEN_SAVES and not any(
        x.startswith("save_interval=") for x in draft.overrides
    ):
        reason = "After an interruption, add autoresume=true to the command."
        draft.choose("save_interval", f"{_STEPS_BETWEEN_SAVES}ba", reason)
        draft.choose("save_num_checkpoints_to_keep", 1)


def _methods(draft: Draft, plan: Plan, prefers_lora: bool) -> Iterator[Method]:
    model = plan.recipe.model
    is_full_typed = "model.peft_config=null" in draft.overrides and model.peft_config is None
    if is_full_typed or not (prefers_lora or model.peft_config is not None):
        yield from (Method(lora=False), Method(lora=False, recompute="full"))
    if not is_full_typed:
        yield from (Method(lora=True), Method(lora=True, recompute="full"))
        if importlib.util.find_spec("bitsandbytes") and not quantisation.cause(model, plan.config):
            yield Method(lora=True, recompute="full", four_bit=True)


def _choose_method(draft: Draft, plan: Plan) -> Plan:
    """Takes the first method that fits. If none does, the leanest are tried on shorter rows."""
    parameters = sum(x.numel() for name, x in plan.skeleton.named_parameters() if "lora_" not in name)
    tokens, model = int(plan.train.row_supervised.sum()), plan.recipe.model
    prefers_lora = parameters >= _SMALL_MODEL and tokens < _MUCH_DATA
    if model.peft_config is not None:
        why_lora = "LoRA"
    elif prefers_lora:
        why_lora = f"LoRA, which is enough for {tokens:,} tokens to learn, and needs far less memory"
    else:
        why_lora = "LoRA, since training every weight does not fit"
    card, host = memory.card_size(plan), psutil.virtual_memory().total
    room, place = card or host, "card" if card else "machine"
    methods, report = list(_methods(draft, plan, prefers_lora)), memory.rewrite_report(plan)
    leanest = [methods[-1], methods[-1]._replace(recompute="offload")] if card else [methods[-1]]
    methods[-1:] = leanest
    while True:
        method = methods.pop(0)
        _apply(draft, method, is_continued=bool(model.pretrained_lora_id_or_path))
        plan = draft.plan()
        found = memory.estimate(plan, 1, report)
        peak = found.peak
        need = f"about {peak / memory.GIB:.1f} GiB at the least, of this {place}'s {room / memory.GIB:.1f}"
        if (
            peak <= memory.USABLE_SHARE * room
            and found.host + found.host_weights <= memory.USABLE_SHARE * host
        ):
            break
        if not methods:
            _shorten(draft, plan, need)
            methods = list(leanest)
    if model.pretrained_lora_id_or_path:
        draft.choose("model", None, f"These adapters train on, with their own settings. It takes {need}.")
    elif method.lora:
        draft.choose("model.peft_config", _LORA, f"{why_lora}. It takes {need}.")
    else:
        why = "the model is small" if parameters < _SMALL_MODEL else "it fits"
        draft.choose("model", None, f"All {parameters:,} weights train, since {why}. It takes {need}.")
    return plan


def _apply(draft: Draft, method: Method, is_continued: bool) -> None:
    draft.choose("model.peft_config", _LORA if method.lora and not is_continued else None)
    if method.lora and _has_bf16(draft.ranks.device):
        draft.choose("model.master_weights_dtype", "bfloat16", "Frozen weights need no more precision.")
    if method.four_bit:
        draft.choose("model.load_in_4bit", True, "The frozen weights fit only in 4 bits.")
    reason = "Each further row would take as much of the host's memory again."
    draft.choose("device_train_microbatch_size", 1 if method.recompute == "offload" else None, reason)
    if method.recompute:
        reason = "Fuses the model's layers and skips padding. To fit, it recomputes their activations"
        reason += ", from inputs that wait in the host's memory." if method.recompute == "offload" else "."
        draft.choose("algorithms.liger", {"recompute": method.recompute}, reason)
    else:
        draft.choose("algorithms.liger", {}, "Fuses the model's layers, and skips padding.")


def _shorten(draft: Draft, plan: Plan, need: str) -> None:
    length = plan.train.dataset.max_seq_len or 0
    if length <= _FEWEST_TOKENS or any("max_seq_len=" in override for override in draft.overrides):
        four_bit = "" if importlib.util.find_spec("bitsandbytes") else ", install bitsandbytes for QLoRA"
        may_offload = memory.card_size(plan) and plan.recipe.model.peft_config is not None
        offload = ", add fsdp_config.cpu_offload=true" if may_offload and not plan.recipe.fsdp_config else ""
        raise RecipeError(
            f"the model does not fit: with rows of {length:,} tokens it takes {need}. Choose a smaller "
            f"model{four_bit}{offload}, or start from llama-3-8b-fsdp.yaml to use several cards."
        )
    draft.choose("max_seq_len", max(length // 2, _FEWEST_TOKENS), "Longer rows do not fit in memory.")


def _choose_rate(draft: Draft, plan: Plan) -> None:
    if plan.recipe.model.peft_config is not None:
        rate, kind = 2e-4, "LoRA"
    elif sum(weight.numel() for weight in plan.skeleton.parameters()) < _SMALL_MODEL:
        rate, kind = 1e-4, "every weight of a small model"
    else:
        rate, kind = 1e-5, "every weight of a large model"
    reason = f"A usual rate for {kind}."
    if plan.recipe.objective and plan.recipe.objective["name"] not in ("distill", "medusa"):
        rate, reason = rate / 20, f"A twentieth of the usual rate for {kind}, since preferences need less."
    draft.choose("optimizer.lr", float(f"{rate:.1g}"), reason)
    steps = plan.schedule.steps
    warmup = steps // 20 or min(1, steps - 1)
    draft.choose("scheduler.name", "cosine_with_warmup")
    name = draft.recipe().scheduler.name
    if name != "constant":
        reason = f"The rate rises for {warmup:,} of the run's {steps:,} steps."
        draft.choose("scheduler.t_warmup", f"{warmup}ba", reason)
    if not name.startswith("constant"):
        draft.choose("scheduler.alpha_f", 0.1, "It ends at a tenth of its peak.")
