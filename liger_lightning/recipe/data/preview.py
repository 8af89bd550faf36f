"""Reads a source's first row, to tell what kind of data it holds."""

from contextlib import suppress
from pathlib import Path

from ..config.data import Source
from ..config.parse import Notices
from ..errors import RecipeError
from .cells import is_blank
from .chat.conversation import is_turns
from .chat.image_parts import has_images
from .columns import Row, named_row
from .notes import RowNotes
from .sources import open_source


def first_row(source: Source, code_folder: Path, seed: int) -> Row:
    """Returns the first row's filled columns under our names, or none if that row is broken."""
    opened = open_source(
        source, "train_loader.dataset", code_folder, seed, Notices(), is_legacy=False, fetches=False
    )
    with suppress(RecipeError):  # Whatever reads all the rows names the line and the cause.
        for _, raw in opened.rows(RowNotes()):
            if named := named_row(opened.preprocess(raw) if opened.preprocess else raw, source):
                return {name: value for name, value in named[0].items() if not is_blank(value)}
    return {}


def is_conversation(row: Row) -> bool:
    """Returns whether the row holds messages or images, which always go through the chat template."""
    cells = ("prompt", "question", "response", "completion", "answer", "output", "chosen")
    has_turns = "messages" in row or "conversations" in row or any(is_turns(row.get(name)) for name in cells)
    return has_turns or has_images(row)


def has_prompt(row: Row) -> bool:
    """Returns whether the row has a prompt in a column of its own."""
    return not row.keys().isdisjoint(("prompt", "question", "instruction"))
