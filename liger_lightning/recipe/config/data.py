"""Defines the keys of a recipe's loaders, datasets and tokenizer.

docs/data.md is the manual for this file.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from .parse import Section, Within
from .values import DECODER_ONLY, Count, Positive, Ratio, Reasons, Seed

_NO_MDS = "MDS streams are not read: export the data as JSONL or Parquet and name it in `hf_name`."


@dataclass(kw_only=True)
class Tokenizer(Section):
    name: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Columns(Section):
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    text: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    images: str | None = None


@dataclass(kw_only=True)
class Source(Section):
    hf_name: str | None = None
    split: str | None = None
    hf_kwargs: dict[str, Any] = field(default_factory=dict)
    columns: Columns | None = None
    preprocessing_fn: str | None = None
    chat_template: bool = False
    chat_template_kwargs: dict[str, object] | None = None


@dataclass(kw_only=True)
class WeightedSource(Source):
    weight: Positive | None = None


@dataclass(kw_only=True)
class Dataset(Source):
    mix: list[WeightedSource] = field(default_factory=list)
    max_seq_len: Count | None = None
    shuffle: bool | None = None
    shuffle_seed: Seed | None = None
    packing_ratio: Ratio | Literal["auto"] | None = None
    target_prompts: Literal["none", "all"] = "none"
    target_responses: Literal["last", "all"] | None = None  # None is all, apart from those in a prompt.
    overflow: Literal["truncate", "split", "drop"] | None = None  # None splits plain text, and cuts the rest.
    eval_fraction: Annotated[float, Within("a number above 0 and below 1", 1e-300, 1 - 1e-12)] | None = None

    IDLE: ClassVar[Reasons] = {
        "decoder_only_format": "every model here is decoder-only",
        "allow_pad_trimming": "a batch is only as wide as its longest row",
        "pad_to_longest": "a batch is only as wide as its longest row",
        "eos_token_id": "examples are told apart by position, not by token",
        "bos_token_id": "examples are told apart by position, not by token",
        "max_leftover_bins_to_keep": "packing is planned ahead and leaves nothing over",
    }
    LACKING: ClassVar[Reasons] = {
        "decoder_only_format: false": DECODER_ONLY,
        "safe_load": "Remove it: `datasets` runs no loading script unless `hf_kwargs` trusts it.",
        **dict.fromkeys(["local", "remote", "streams"], _NO_MDS),
    }

    @property
    def sources(self) -> list[Source]:
        return list(self.mix) or [self]


@dataclass(kw_only=True)
class Loader(Section):
    name: Literal["finetuning", "text"] = "finetuning"
    dataset: Dataset
    drop_last: bool = False

    IDLE: ClassVar[Reasons] = {
        **dict.fromkeys(
            ["num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout"],
            "rows are tokenised ahead, and only images need workers, which `images.workers` counts",
        ),
        "label": "there is one evaluation set",
    }
