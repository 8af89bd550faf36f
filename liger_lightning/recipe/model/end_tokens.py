"""Lets LoRA train the tokens that end a reply, where the base model never did.

Many base models keep their chat tokens as spare rows that are all alike. Under a frozen head those tie,
whatever the adapters learn, and the model never ends its turn. Only the head tells: a token that was learned
late and is seldom read, as SmolVLM's was, keeps the embedding that it started with.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config.parse import Notices
from ..ranks import Ranks
from ..storage.checkpoints import read_header
from ..storage.pieces import LazyTensor, run_of
from ..storage.reading import read_checkpoint, stored_weights
from . import models
from .adapters import add_adapters
from .pretrained import PretrainedFiles
from .spec import ModelSpec
from .towers import find_wrapper
from .vocabulary import grow, table_names, trainable_tokens

# As a share of a typical row's distance from the mean row. In SmolLM2-135M, the row nearest to <|im_end|> is
# at 0.02, and at 0.2 after instruction tuning. Those nearest to ordinary tokens are beyond 0.4.
_ALIKE = 0.1
_CHUNK_ROWS = 4096


def train_end_tokens(
    spec: ModelSpec,
    ends: Sequence[int],
    resumed: Path | None,
    tokenizer: PreTrainedTokenizerBase,
    ranks: Ranks,
    notices: Notices,
) -> None:
    """Adds the untrained ones among `ends` to `spec`. A resumed run keeps those that it had."""
    settings = spec.settings
    if settings.peft_config is None or not settings.complete_peft_config:
        return
    base = models.build_model(settings, copy.deepcopy(spec.config), torch.device("meta"))

    def choose() -> list[int]:
        path = resumed or spec.weights_from
        earlier = ((path and read_header(path)) or {}).get("end_tokens", [])
        return earlier if earlier or resumed else _untrained(spec, base, ends)

    if not (tokens := ranks.on_main(choose)):
        return
    grow(base, spec.grown_to)
    if not (rows := trainable_tokens(base, settings.peft_config, tokens)):
        return  # The embedding and the head are trained already.
    spec.end_tokens, settings.peft_config = tokens, settings.peft_config | rows
    with torch.device("meta"):
        spec.skeleton = add_adapters(base, settings)
    names = ", ".join(tokenizer.convert_ids_to_tokens(tokens))
    notices.add(
        "model.peft_config", f"the base never learned to end a reply with {names}, so LoRA trains its rows"
    )


def _untrained(spec: ModelSpec, base: PreTrainedModel, ends: Sequence[int]) -> list[int]:
    tokens = [token for token in ends if token < base.get_input_embeddings().num_embeddings]
    if not (tokens and (spec.settings.pretrained or spec.base_weights_from)):
        return []
    if (head := _stored_head(spec, base)) is None:
        # Without weights to look at, a token counts as trained if the base's config ends text with it.
        known = getattr(spec.config.get_text_config(), "eos_token_id", None)
        return [token for token in tokens if token not in (known if isinstance(known, list) else [known])]
    return [token for token, is_alike in zip(tokens, _has_twin(head, tokens), strict=True) if is_alike]


def _stored_head(spec: ModelSpec, base: PreTrainedModel) -> LazyTensor | Tensor | None:
    """Returns the head's weight, if it can be read without loading the model."""
    names = [f"{name}.weight" for name in reversed(table_names(base))]
    if base.get_input_embeddings().weight is not base.get_output_embeddings().weight:
        del names[1]  # Only a tied head may be stored as the embedding.
    if path := spec.base_weights_from:
        stored = stored_weights(read_checkpoint(path, spec.trusted))
        return next((value for name, value in stored.items() if name.endswith(tuple(names))), None)
    files, wrapper = PretrainedFiles(spec.settings), find_wrapper(spec.config, base)
    for name in names:
        shape = base.get_parameter(name).shape
        found = files.find(base, name, shape)
        if wrapper and not found:
            found = files.find(wrapper.skeleton, wrapper.names[name], shape)
        if found:
            return found
    return None


def _has_twin(table: LazyTensor | Tensor, tokens: list[int]) -> Tensor:
    """Returns for each token whether its row is all but equal to another row, to the mean row or to zero."""
    count, width = table.shape

    def rows(first: int, length: int) -> Tensor:
        return run_of(table, first * width, min(length, count - first) * width).view(-1, width).float()

    own = torch.cat([rows(token, 1) for token in tokens])
    distances, total, squares = [], torch.zeros(width, dtype=torch.float64), 0.0
    for first in range(0, count, _CHUNK_ROWS):
        chunk = rows(first, _CHUNK_ROWS)
        distances.append(torch.cdist(own, chunk))
        total += chunk.sum(0)
        squares += float(chunk.square().sum())
    mean = (total / count).float()
    typical = (squares / count - mean.square().sum()).clamp(min=0).sqrt()
    others = torch.cat([*distances, torch.cdist(own, torch.stack([mean, torch.zeros(width)]))], dim=1)
    others[range(len(tokens)), tokens] = torch.inf
    return others.amin(1) <= _ALIKE * typical
