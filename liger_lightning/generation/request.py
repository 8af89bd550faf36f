"""This module holds what `generate` is asked for, once it has been checked, and what it returns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..rewrite.core.calls import embedding_of
from .sampling import Sampling, require_count

_IDS = (torch.int32, torch.int64)


class Generated(NamedTuple):
    """Each has a row for each reply, padded on the right to the longest.

    Attributes:
        tokens: The new tokens, with the one that ended the reply. Padding is 0.
        mask: True for each of a reply's tokens.
        logprobs: Each token's log-probability at the temperature, in fp32. Padding is 0.
    """

    tokens: Tensor
    mask: Tensor
    logprobs: Tensor


@dataclass(frozen=True)
class Request:
    """It asks for `group` replies to each prompt.

    Attributes:
        prompts: Each one's real tokens, on the host.
        draws: The random numbers of each reply's tokens, on the model's device.
        ends: The tokens that end a reply, on that device.
    """

    prompts: list[Tensor]
    group: int
    sampling: Sampling
    draws: Tensor
    ends: Tensor

    @property
    def rows(self) -> int:
        return len(self.draws)

    @property
    def steps(self) -> int:
        return self.draws.shape[1]

    @property
    def device(self) -> torch.device:
        return self.draws.device

    def rows_of(self, prompts: Tensor) -> Tensor:
        """Returns the rows of the replies to the prompts with these numbers."""
        return (prompts[:, None] * self.group + torch.arange(self.group, device="cpu")).flatten()

    def only(self, prompts: Tensor) -> "Request":
        chosen = [self.prompts[number] for number in prompts.tolist()]
        return replace(self, prompts=chosen, draws=self.draws[self.rows_of(prompts)])

    def halves(self) -> list["Request"]:
        """Returns two requests with this one's rows. Only a lone prompt's group is split."""
        if len(self.prompts) == 1:
            return [replace(self, group=len(draws), draws=draws) for draws in self.draws.tensor_split(2)]
        return [self.only(half) for half in torch.arange(len(self.prompts), device="cpu").tensor_split(2)]

    def idle(self) -> "Request":
        """Returns the least request, for a rank that runs the model only because other ranks do."""
        prompt = torch.zeros(1, dtype=torch.long, device="cpu")
        return replace(self, prompts=[prompt], group=1, draws=self.draws.new_zeros(1, 1, 2))

    def left_padded(self) -> tuple[Tensor, Tensor]:
        """Returns the prompts and their mask, on the host."""
        masks = [torch.ones_like(prompt) for prompt in self.prompts]
        return pad_sequence(self.prompts, True, 0, "left"), pad_sequence(masks, True, 0, "left")

    def is_end(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.ends).any(-1)

    def result(self, tokens: Tensor, logprobs: Tensor) -> Generated:
        """Returns the replies up to their first ends. What follows one may be anything."""
        ends = self.is_end(tokens).long()
        mask = ends.cumsum(1) - ends == 0
        width = int(mask.any(0).sum())
        tokens, logprobs = tokens.masked_fill(~mask, 0), logprobs.masked_fill(~mask, 0)
        return Generated(*(x[:, :width].contiguous() for x in (tokens, mask, logprobs)))


def joined(parts: list[Generated]) -> Generated:
    width = max(part.tokens.shape[1] for part in parts)
    return Generated(
        *(torch.cat([F.pad(x, (0, width - x.shape[1])) for x in same]) for same in zip(*parts, strict=True))
    )


def read_prompts(
    modules: list[nn.Module], input_ids: Tensor, mask: Tensor | None, steps: int
) -> list[Tensor]:
    """Returns each row's real tokens. It refuses those that would make the model read outside a table."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.dtype not in _IDS:
        raise ValueError("input_ids must be a tensor of token ids, with one row for each prompt.")
    mask = torch.ones_like(input_ids) if mask is None else mask
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {tuple(input_ids.shape)}.")
    input_ids, mask = input_ids.long().cpu(), mask.cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must be 1 for a prompt's tokens and 0 for padding.")
    prompts = [row[real] for row, real in zip(input_ids, mask != 0, strict=True)]
    words, positions = getattr(embedding_of(modules[0]), "num_embeddings", 2**62), _learned_positions(modules)
    for row, prompt in enumerate(prompts):
        if not len(prompt):
            raise ValueError(f"Prompt {row} is empty. Give it a token, such as the one that starts a text.")
        if len(outside := prompt[(prompt < 0) | (prompt >= words)]):
            raise ValueError(
                f"Prompt {row} has token {int(outside[0])}, which the model's vocabulary lacks. "
                "Use the model's own tokenizer, and mask any padding."
            )
        if positions is not None and len(prompt) + steps > positions:
            raise ValueError(
                f"Prompt {row} has {len(prompt):,} tokens and max_new_tokens is {steps:,}, but the model has "
                f"learned {positions:,} positions. Shorten one of them."
            )
    return prompts


def _learned_positions(modules: list[nn.Module]) -> int | None:
    """Returns how many positions the model has, if it looks them up in a table."""
    limit, words = getattr(modules[0].config, "max_position_embeddings", None), embedding_of(modules[0])
    tables = {x for x in modules if isinstance(x, nn.Embedding)} - set(words.modules())
    # Some tables start with two spare rows.
    return limit if limit and any(0 <= table.num_embeddings - limit <= 2 for table in tables) else None


def read_ends(model: nn.Module, given: int | Iterable[int] | Tensor | None) -> list[int]:
    if given is None:
        given = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    found = given.tolist() if isinstance(given, Tensor) else given
    ends = [] if found is None else list(found) if isinstance(found, Iterable) else [found]
    for end in ends:
        require_count("eos_token_id", end, 0)
    return ends
