"""Makes the parts of the token cache's key: the rows after preprocessing, and all that a tokenizer does."""

import contextlib
import copy
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import IO, NamedTuple

import tqdm
from transformers import PreTrainedTokenizerBase

from ...errors import RecipeError, first_line
from ..formats import Reader
from ..notes import RowNotes, printable
from ..preprocessing import seeded
from ..sources import OpenSource, Records


class HashedRecords(NamedTuple):
    """Holds a source's records, with a digest that differs whenever they do."""

    opened: OpenSource
    read: Reader
    digest: str
    stream: Callable[[], tuple[Records, RowNotes]]  # Each call starts at the first row.


@contextlib.contextmanager
def hashed_records(
    opened: OpenSource, read: Reader, is_legacy: bool, scratch: Path
) -> Iterator[HashedRecords]:
    """Yields the records with their digest. Preprocessed ones wait in a file in `scratch` once hashed.

    So a `preprocessing_fn` sees each row once, as one that counts rows or drops repeats needs.
    """
    if opened.preprocess is None:
        stored = opened.digest()

        def stream() -> tuple[Records, RowNotes]:
            notes = RowNotes(is_legacy)
            return _unless_changed(opened, opened.records(read, notes), stored), notes

        yield HashedRecords(opened, read, stored, stream)
        return
    notes = RowNotes(is_legacy)
    digest, title = hashlib.sha256(), printable(f"Preprocessing {Path(opened.name).name}")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        with seeded(opened.preprocess.seed):
            records = opened.records(read, notes)
            for where, record in tqdm.tqdm(records, title, unit=" rows", delay=1, mininterval=1):
                try:
                    content = pickle.dumps((where, record))
                except (pickle.PicklingError, TypeError, AttributeError) as error:
                    problem = f"`preprocessing_fn` returned more than plain data ({first_line(error)})"
                    raise RecipeError(
                        printable(f"{where}: {problem}. Return text, lists and dicts.")
                    ) from None
                digest.update(content)
                spool.write(content)
        digest.update(ascii([notes.seen, notes.corrected]).encode())
        yield HashedRecords(opened, read, digest.hexdigest(), lambda: (_spooled(spool), copy.deepcopy(notes)))


def _unless_changed(opened: OpenSource, records: Records, digest: str) -> Records:
    yield from records
    if opened.digest() != digest:
        raise RecipeError(
            printable(f"{opened.name} changed while it was read. Start again once it is written.")
        )


def _spooled(spool: IO[bytes]) -> Records:
    end = spool.seek(0, os.SEEK_END)
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)  # This process wrote it, to a file that has no name.


def tokenizer_behaviour(tokenizer: PreTrainedTokenizerBase) -> list[object] | None:
    """Returns all that decides the tokens of a text or a conversation, or None if other code has a say."""
    kind = type(tokenizer)
    if not (tokenizer.is_fast and kind.__module__.startswith("transformers.")):
        return None
    framed = tokenizer("a b")["input_ids"]  # This call also hands the tokenizer's settings to its back end.
    backend = tokenizer.backend_tokenizer
    return [
        [kind.__name__, *map(version, ("transformers", "tokenizers", "jinja2"))],
        # The JSON has the normaliser, model, post-processor and added tokens, but lacks this one switch.
        [backend.to_str(), backend.encode_special_tokens, framed],
        [tokenizer.chat_template, tokenizer.special_tokens_map, sorted(tokenizer.all_special_ids)],
    ]
