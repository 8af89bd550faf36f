"""Defines the kinds of value that a recipe's keys take."""

from typing import Annotated, Literal

from .parse import Within

Count = Annotated[int, Within("a whole number from 1", 1)]
Limit = Annotated[int, Within("a whole number, or -1 for all", -1)]
Seed = Annotated[int, Within("a whole number from 0 to 2^32 - 1", 0, 2**32 - 1)]
Positive = Annotated[float, Within("a number above 0", 1e-300)]
NonNegative = Annotated[float, Within("a number from 0", 0)]
Beta = Annotated[float, Within("a number from 0 to below 1", 0, 1 - 1e-12)]
Ratio = Annotated[float, Within("a number from 1", 1)]
Duration = int | str
Off = Literal[False]
Reasons = dict[str, str]

DECODER_ONLY = "Encoder-decoder models do not train here: use a decoder-only model with `hf_causal_lm`."
SHARDS_INDEX = "index.pt"  # Written into a folder of shards, which it marks as a checkpoint.
