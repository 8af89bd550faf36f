"""This module has the options that `apply`, both `Liger` classes and a recipe's `algorithms.liger` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Literal, TypeVar

_Init = TypeVar("_Init", bound=Callable[..., None])

_CHOICES = {
    "recompute": ("none", "cheap", "mlp", "full", "offload", "auto"),
    "backend": ("auto", "triton", "torch"),
}
# These switches take a third value beside True and False.
_THIRD = {"unpad": "always", "graphs": "auto"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options say what to rewrite, and how.

    Attributes:
        norm: Fuse RMSNorm and LayerNorm.
        rope: Fuse rotary position embedding.
        mlp: Fuse the MLP's activation.
        experts: Fuse a mixture's experts.
        delta_rule: Run gated delta rule mixers, as in Qwen3.5, on fused kernels.
        mamba: Run Mamba-2 mixers, as in Granite 4 and Nemotron-H, on fused kernels.
        loss: Fuse the head with its cross-entropy when labels are given.
        block: Run a recognised decoder layer as one fused block. Needs `norm`, `rope` and `mlp`.
        unpad: Do no work on padding. With "always", also in calls without labels: the caller says that
            nothing reads pad positions.
        share_prefixes: Compute once the tokens that open several examples of a batch alike. Needs `unpad`.
        recompute: What a fused block works out again in the backward pass: "none", "cheap" (norm and
            activation outputs), "mlp", "full", "offload" (as "full", and what is kept waits in host
            memory), or "auto" ("cheap" where that fits the card, and otherwise the least that does).
        graphs: Replay the layers as CUDA graphs: True, False, or "auto" (where the host is the limit).
        keep_logits: Build full logits even when labels are given.
        fp8: Do the blocks' wide matrix products in FP8. It changes results.
        backend: "triton", "torch", or "auto" (Triton on a GPU).
        verify: In a trainer, compare loss and gradients with the original's on examples of the first batch.
        strict: A rewrite that is skipped, or that does not run in training, is an error.
    """

    norm: bool = True
    rope: bool = True
    mlp: bool = True
    experts: bool = True
    delta_rule: bool = True
    mamba: bool = True
    loss: bool = True
    block: bool = True
    unpad: bool | Literal["always"] = True
    share_prefixes: bool = True
    recompute: str = "auto"
    graphs: bool | Literal["auto"] = "auto"
    keep_logits: bool = False
    fp8: bool = False
    backend: str = "auto"
    verify: bool = True
    strict: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), _CHOICES.get(field.name)
            if choices and value not in choices:
                raise ValueError(
                    f"{field.name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}."
                )
            third = _THIRD.get(field.name)
            if not (choices or isinstance(value, bool) or (third and value == third)):
                switches = f"True, False or {third!r}" if third else "True or False"
                raise ValueError(f"{field.name}={value!r} is not a switch. Use {switches}.")
        if self.recompute not in ("cheap", "auto") and not self._fuses_blocks:
            raise ValueError(
                f"recompute={self.recompute!r} acts on fused blocks, which need block, norm, rope and mlp. "
                "Turn those on, or leave recompute out and call the model's gradient_checkpointing_enable()."
            )
        if self.graphs is True and not (self.unpad or self._fuses_blocks):
            raise ValueError(
                "graphs=True replays fused or unpadded layers. Turn block or unpad on, or graphs off."
            )
        if self.fp8 and not self._fuses_blocks:
            raise ValueError(
                "fp8=True acts on fused blocks, which need block, norm, rope and mlp. "
                "Turn those on, or leave fp8 out."
            )

    @property
    def _fuses_blocks(self) -> bool:
        return self.block and self.norm and self.rope and self.mlp


def parse(given: dict[str, Any]) -> Options:
    """Returns the `Options` for these keywords. A misspelt one is an error that names the nearest."""
    names = [field.name for field in fields(Options)]
    for name in given.keys() - names:
        nearest = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, names, 1))
        raise TypeError(f"Liger has no option {name!r}.{nearest} The options are {', '.join(names)}.")
    return Options(**given)


def takes_options(init: _Init) -> _Init:
    """Gives `__init__(self, **options)` the options' signature, which LightningCLI and `help` read."""
    self, *options = inspect.signature(Options.__init__).parameters.values()
    init.__signature__ = inspect.Signature([self, *options], return_annotation=None)  # type: ignore[attr-defined]
    init.__annotations__ = {field.name: field.type for field in fields(Options)}
    return init
