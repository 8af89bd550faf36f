"""Rewords the library's advice for a recipe. The library speaks to scripts, and so names arguments."""

import contextlib
import dataclasses
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from ...rewrite.core.options import Options
from ..errors import RecipeError

_LIGER, _GUARD = "algorithms.liger", "callbacks.training_guard"
_MICROBATCH = "lower `device_train_microbatch_size`"
_SHARD = "shard over more cards with `fsdp_config`"
_CHECKPOINTING = "fsdp_config.activation_checkpointing=true"
# Advice that names none of Liger's options with a value. A test holds each phrase to the library's source.
PHRASES = {
    "set TrainingGuard's max_skipped_steps": f"set `{_GUARD}.max_skipped_steps`",
    "of max_skipped_steps": f"of `{_GUARD}.max_skipped_steps`",
    "pass pretrained=False": f"set {_GUARD}.pretrained=false",
    "Look for a detach() or no_grad() between them and the loss, or freeze them": (
        "The data may never reach them. Freeze them in `optimizer.disable_grad`, or drop such adapters"
    ),
    "keep fp32 weights under mixed precision, or raise the rate": (
        "set model.master_weights_dtype=float32, or raise `optimizer.lr`"
    ),
    "Check the learning rate of their group, and its schedule": "Check `optimizer.lr` and `scheduler`",
    "Check that truncation leaves the answer": "Check that `max_seq_len` leaves the answer",
    "lower the loader's batch_size and raise accumulate_grad_batches": _MICROBATCH,
    "lower device_train_microbatch_size": _MICROBATCH,
    'shard over more cards with strategy="fsdp"': _SHARD,
    "shard over more cards with FSDP": _SHARD,
    "make its batches smaller": "lower `device_eval_batch_size`",
    "shorten the sequences, or use Liger with": "lower `max_seq_len`, or set",
    "or train LoRA adapters": "or train LoRA adapters with `model.peft_config`",
    "free what the script put on the card before the fit": "set a smaller `objective.teacher`, if any",
    "Use fewer tokens in a micro-batch": "Lower `device_train_microbatch_size`",
    "Call gradient_checkpointing_enable()": f"Remove it. On several cards, set {_CHECKPOINTING}",
    "call the model's gradient_checkpointing_enable()": f"on several cards set {_CHECKPOINTING}",
    "Turn block, norm, rope and mlp on": f"Turn block, norm, rope and mlp on in `{_LIGER}`",
    "Turn those rewrites off, or strict": f"Turn those rewrites off in `{_LIGER}`, or strict",
    "Turn output_attentions off": "Set model.config_overrides.output_attentions=false",
    "Turn output_router_logits off": "Set model.config_overrides.output_router_logits=false",
    "Turn sequence parallelism off": "Set seq_parallel_world_size=1",
    "Use a number of ranks that does": "Use a `seq_parallel_world_size` that does",
    "Use another kind of adapter or linear layer": "Use another `model.peft_config` or model",
    "or batches without padding": "or set device_train_microbatch_size=1",
    "Leave unpad and block on": f"Leave unpad and block on in `{_LIGER}`",
    "Leave out fp8=True, or in a recipe use `precision: amp_bf16`": (
        f"Set precision=amp_bf16, and leave out `{_LIGER}.fp8`"
    ),
    "Use bf16, or": "Set precision=amp_bf16, or",
    "Pass labels to the model and use the loss that it returns, as in model(**batch).loss. If you call "
    "liger_lightning.ops.linear_cross_entropy yourself, Liger(loss=False) silences this": (
        f"The first step's line says why. To silence this, set {_LIGER}.loss=false"
    ),
}
_PHRASE = "|".join(map(re.escape, PHRASES))
_OPTION = "|".join(field.name for field in dataclasses.fields(Options))
_ADVICE = re.compile(
    rf"""{_PHRASE}|(?P<verb>\b[Pp]ass )?(?<![\w./])(?P<option>{_OPTION})=(?P<value>True|False|'\w+'|"\w+")"""
)
_OUR_WARNINGS = ("liger_lightning: ", "TrainingGuard: ")


def for_recipe(message: str) -> str:
    """Returns one of the library's messages, with an override or a key in the place of each argument."""
    return _ADVICE.sub(_reworded, message)


def _reworded(match: re.Match[str]) -> str:
    if not match["option"]:
        return PHRASES[match[0]]
    verb = {"Pass ": "Set ", "pass ": "set "}.get(match["verb"], "")
    value = match["value"].lower() if match["value"] in ("True", "False") else match["value"][1:-1]
    return f"{verb}{_LIGER}.{match['option']}={value}"


@contextlib.contextmanager
def advising_for_recipes() -> Iterator[None]:
    """Rewords the library's warnings and errors. An error that has advice becomes a RecipeError."""
    show = warnings.showwarning

    def show_reworded(message: Warning | str, *rest: Any, **options: Any) -> None:
        if isinstance(message, Warning) and str(message).startswith(_OUR_WARNINGS):
            message = type(message)(for_recipe(str(message)))
        show(message, *rest, **options)

    warnings.showwarning = show_reworded
    try:
        yield
    except (RecipeError, RuntimeError, ValueError) as error:
        # A RecipeError is already worded, and may quote the user's data, unless it passes another error on.
        source = error.__context__ if isinstance(error, RecipeError) else error
        if source and _is_the_librarys(source) and (advice := for_recipe(str(source))) != str(source):
            raise RecipeError(str(error).replace(str(source), advice)) from None
        raise
    finally:
        warnings.showwarning = show


def _is_the_librarys(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(modules and re.match(r"liger_lightning\.(?!recipe)", modules[-1]))
