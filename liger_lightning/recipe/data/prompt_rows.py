"""Reads and serves rows that hold a prompt alone, to which the model will sample its own replies."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ..config.data import Source
from ..errors import RecipeError
from .cells import is_blank
from .chat.conversation import Conversation, is_turns, turns_of
from .chat.image_parts import has_images
from .columns import COMPANIONS, Row
from .feed import Batch, Feed, RowNumbers
from .formats import Prompt, PromptResponse, Record, answered, refuse_media
from .notes import RowNotes

_PROMPTS = ("prompt", "question", "problem", "instruction", "messages", "conversations")
_ADDITIONS = ("input", "context")  # These may be joined to a prompt that is text.
_PARTS_OF_A_PROMPT = (*COMPANIONS, *_ADDITIONS)
_STAND_IN = "..."  # With a reply, a row goes through the rules of ordinary data.


@dataclasses.dataclass(frozen=True)
class PromptReader:
    def __call__(self, row: Row, source: Source, notes: RowNotes) -> Record | None:
        if not (names := [name for name in _PROMPTS if name in row]):
            raise RecipeError(
                f"`objective.name: grpo` reads a prompt, and the row has the columns {', '.join(row)[:200]}. "
                "Mend the row, or name your column: `columns: {prompt: NAME}`."
            )
        if (name := next((name for name in names if not is_blank(row[name])), None)) is None:
            return None
        asked = (
            turns_of(row.pop(name), name) if name in _PROMPTS[-2:] or is_turns(row[name]) else row.pop(name)
        )
        beside = {column: row[column] for column in _PARTS_OF_A_PROMPT if column in row}
        additions = {column: row[column] for column in _ADDITIONS if column in row}
        refuse_media(row)
        if (
            example := answered(asked, _STAND_IN, (name, "reply"), beside, source.chat_template, notes)
        ) is None:
            return None
        if has_images(row) or (isinstance(example, Conversation) and example.images):
            raise RecipeError(
                "the row has images, and `objective.name: grpo` takes only text. Remove such rows, or train "
                "without the images by naming the prompt: `columns: {prompt: NAME}`."
            )
        if isinstance(example, Conversation) and example.messages[-2]["role"] == "assistant":
            raise RecipeError(
                f"`{name}` ends with the assistant's turn, which `objective.name: grpo` has the model write. "
                "Move that turn to a column of its own, such as `answer`."
            )
        assert isinstance(example, Conversation | PromptResponse)
        for column, value in ({x: row[x] for x in names if x in row} | beside).items():
            if not is_blank(value):
                notes.add(f"the prompt is `{name}`: only reward functions get `{column}`, and not the model")
        if not isinstance(asked, list):
            joined = answered(asked, _STAND_IN, (name, "reply"), additions, False, RowNotes())
            assert isinstance(joined, PromptResponse)
            asked = joined.question
        return Record((Prompt(example, asked),))


class PromptRow(NamedTuple):
    """Holds a row as reward functions get it: its prompt, as text or as messages, and its other columns."""

    where: str
    prompt: str | list[object]
    columns: Mapping[str, object]


class PromptFeed(Feed):
    """Serves prompts. Each is stored with one target after it, which stands for its replies."""

    @cached_property
    def columns(self) -> list[str]:
        """Returns the name of each column that some row has."""
        return list(dict.fromkeys(name for tokenised in self.sets for name in tokenised.columns))

    def prompt_ids(self, row: int) -> np.ndarray:
        return self.examples(row)[0][0][:-1]

    def prompt_row(self, row: int) -> PromptRow:
        tokenised, index = self.place(row)
        return PromptRow(*json.loads(tokenised.cells(index)))

    def collate(self, rows: RowNumbers) -> Batch:
        return super().collate(rows) | {"row": torch.from_numpy(np.array(rows if len(rows) else [-1]))}
