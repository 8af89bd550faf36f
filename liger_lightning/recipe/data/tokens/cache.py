"""Tokenises a source once into flat files, which every rank and every later run maps into memory."""

import contextlib
import copy
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
from transformers import PreTrainedTokenizerBase

from ...config.data import Dataset
from ...errors import RecipeError
from ..formats import Reader
from ..images.files import ImageFile
from ..images.processor import ImagePrompt, RowProcessor
from ..sources import OpenSource
from .encoding import ExampleEncoder
from .keys import HashedRecords, hashed_records, tokenizer_behaviour
from .writer import FILES, FORMAT_VERSION, RowCounts, write_tokens

_SCANNED_TOKENS = 1 << 22


class TokenisedSet:
    """Maps a source's cached tokens. `lengths` and `supervised` count them by example: a sequence or a pair.

    Examples from equal rows have equal `fingerprints`. `counts` and `notes` are the whole source's.
    """

    def __init__(self, folder: Path, opened: OpenSource, processor: RowProcessor | None) -> None:
        self.processor = processor  # It is None unless some row of the recipe has images.
        stored = json.loads((folder / "counts.json").read_text())
        self.name, self.read, self.unread = opened.name, opened.read, opened.unread
        self.counts, self.digest, self.notes = (
            RowCounts(**stored["counts"]),
            stored["digest"],
            stored["notes"],
        )
        self.sequences, self.reply_ends = stored["sequences"], stored["reply_ends"]
        self.is_legacy: bool = stored["is_legacy"]  # As in `RowNotes`.
        self.corrected = stored["corrected"] or opened.corrected
        sizes = np.fromfile(folder / "sizes", dtype=np.int64).reshape(-1, self.sequences, 2)
        self.lengths, self.supervised = (sizes[:, 0] if self.sequences == 1 else sizes.sum(1)).T
        self._lengths, self.first_supervised = sizes[..., 0], sizes[:, 0, 1]
        self._ends = self._lengths.cumsum().reshape(self._lengths.shape)
        self._ids = np.memmap(folder / "ids", dtype=np.int32, mode="r")
        self._targets = np.memmap(folder / "targets", dtype=bool, mode="r")
        self.fingerprints: np.ndarray = np.memmap(folder / "fingerprints", dtype="<u8", mode="r")
        # True for an example that came packed into one row with the example before it.
        self.joined = np.fromfile(folder / "joined", dtype=bool)
        self.desirable = np.fromfile(folder / "desirable", dtype=bool)
        self._table_sizes = np.fromfile(folder / "teacher_sizes", dtype=np.int64)
        self._table_ends = self._table_sizes.cumsum()
        if len(self._table_sizes):
            self._teacher = np.memmap(folder / "teacher", dtype=np.float32, mode="r")
        # For each sequence: its images, their tokens, their pixel values, and the bytes of its `ImagePrompt`.
        used = np.fromfile(folder / "image_sizes", dtype=np.int64).reshape(-1, self.sequences, 4)
        self.images, self.image_tokens, self.image_values, self._prompt_sizes = used.transpose(2, 0, 1)
        self._prompt_ends = self._prompt_sizes.cumsum().reshape(self._prompt_sizes.shape)
        if self.images.any():
            self._prompts = np.memmap(folder / "image_prompts", dtype=np.uint8, mode="r")
        # For rows that are prompts: the names of their other columns, and the bytes of each row's cells.
        self.columns: list[str] = stored["columns"]
        self._cell_sizes = np.fromfile(folder / "cell_sizes", dtype=np.int64)
        self._cell_ends = self._cell_sizes.cumsum()
        if self.holds_prompts:
            self._cells = np.memmap(folder / "cells", dtype=np.uint8, mode="r")

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def holds_prompts(self) -> bool:
        return bool(len(self._cell_sizes))

    @property
    def longest(self) -> int:
        return int(self._lengths.max(initial=0))

    def example_sums(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns each example's sum of `measure` over its sequences' lengths."""
        return measure(self._lengths).sum(1)

    def part(self, kept: np.ndarray) -> "TokenisedSet":
        """Returns the examples for which `kept` is true."""
        part = copy.copy(self)
        for name, values in vars(self).items():
            if (
                isinstance(values, np.ndarray)
                and len(values)
                and name not in ("_ids", "_targets", "_teacher", "_prompts", "_cells")
            ):
                setattr(part, name, values[kept])
        part.digest = hashlib.sha256(self.digest.encode() + kept.tobytes()).hexdigest()
        return part

    def ids_among(self, wanted: list[int]) -> set[int]:
        """Returns those of the token ids `wanted` that occur in the source."""
        blocks = (self._ids[n : n + _SCANNED_TOKENS] for n in range(0, len(self._ids), _SCANNED_TOKENS))
        return {int(x) for block in blocks for x in np.unique(block[np.isin(block, wanted)])}

    def sequence(self, index: int, second: bool = False) -> tuple[np.ndarray, np.ndarray]:
        end = self._ends[index, int(second)]
        span = slice(end - self._lengths[index, int(second)], end)
        return self._ids[span], self._targets[span]

    def image_prompt(self, index: int, second: bool) -> ImagePrompt:
        end, size = self._prompt_ends[index, int(second)], self._prompt_sizes[index, int(second)]
        return ImagePrompt.from_bytes(self._prompts[end - size : end].tobytes())

    def cells(self, index: int) -> bytes:
        """Returns the JSON of a prompt's row: its place, its prompt, and its other columns."""
        end = self._cell_ends[index]
        return self._cells[end - self._cell_sizes[index] : end].tobytes()

    def teacher(self, index: int) -> np.ndarray:
        """Returns k stored logits and then their k ids, for each target."""
        end = self._table_ends[index]
        return self._teacher[end - self._table_sizes[index] : end].reshape(self.supervised[index], -1)


def cache_root() -> Path:
    from huggingface_hub.constants import HF_HOME

    return (
        Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).absolute() / "liger_lightning"
    )


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecipeError(
            f"the token cache {folder} cannot be used ({error.strerror}). "
            "Delete it, free some space, or point HF_DATASETS_CACHE at another folder."
        ) from None


def hash_rows(
    opened: OpenSource, read: Reader, is_legacy: bool, stack: contextlib.ExitStack
) -> HashedRecords:
    """Returns the source's records, which last as long as `stack`. `is_legacy` is as in `RowNotes`."""
    with _explained(root := cache_root()):
        root.mkdir(parents=True, exist_ok=True)
        return stack.enter_context(hashed_records(opened, read, is_legacy, root))


def tokenise(
    rows: HashedRecords, dataset: Dataset, tokenizer: PreTrainedTokenizerBase, processor: RowProcessor | None
) -> TokenisedSet:
    """Returns the source's tokens, from the cache if it has them."""
    root, opened, (records, notes) = cache_root(), rows.opened, rows.stream()
    behaviour = [tokenizer_behaviour(tokenizer)]
    if processor:  # Where no file holds the rows, the paths of their images start in the working folder.
        behaviour += [processor.behaviour, [opened.read or os.getcwd()]]

    def write(folder: Path) -> None:
        encoder = ExampleEncoder(tokenizer, dataset, opened.source, notes, processor, root / "images")
        write_tokens(opened, records, notes, dataset, encoder, folder)

    if None in behaviour:  # No key could tell when the tokens are stale, so they are not kept.
        with (
            _explained(root),
            tempfile.TemporaryDirectory(".partial", dir=root, ignore_cleanup_errors=True) as own,
        ):
            write(Path(own))
            return TokenisedSet(Path(own), opened, processor)  # What is mapped into memory outlives its name.
    with _explained(
        folder := root / _key([rows.digest, behaviour, rows.read, notes.is_legacy], opened, dataset)
    ):
        _fill(folder, write)
        return TokenisedSet(folder, opened, processor)


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    # The first rank to arrive does the work; the others wait here, outside any collective's timeout.
    with filelock.FileLock(folder.with_suffix(".lock")):
        if _is_intact(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
        unfinished = folder.with_suffix(".partial")
        try:
            unfinished.mkdir(exist_ok=True)
            write(unfinished)
            (unfinished / "checksums").write_bytes(_checksums(unfinished))
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _checksums(folder: Path) -> bytes:
    lines = []
    for name in (*FILES, "counts.json"):
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            lines.append(f"{name} {file.tell()} {checksum:08x}\n")
    return "".join(lines).encode()


def _is_intact(folder: Path) -> bool:
    try:
        if (folder / "checksums").read_bytes() != _checksums(folder):
            return False
        with (folder / "image_files").open() as lines:
            return all(ImageFile(*json.loads(line)).is_unchanged for line in lines)
    except FileNotFoundError:
        return False


def _key(contents: list[object], opened: OpenSource, dataset: Dataset) -> str:
    source = opened.source
    settings = [
        [FORMAT_VERSION, *contents],
        [opened.name, opened.read],  # Notes name them, and a file's name says how it is read.
        [source.hf_name, source.hf_kwargs, source.columns, source.chat_template, source.chat_template_kwargs],
        [dataset.max_seq_len, dataset.target_prompts, dataset.target_responses, dataset.overflow],
    ]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]
