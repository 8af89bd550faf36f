"""Tokenises a source once into flat files, which every rank and every later run maps into memory."""

import array
import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tqdm

from ..errors import RecipeError
from ..schema import Dataset
from .encoding import Encoder, characters
from .formats import Example
from .sources import OpenSource

# Raise it whenever the same rows would be stored or tokenised differently.
FORMAT_VERSION = 1
_BATCH_ROWS, _BATCH_CHARACTERS = 1000, 1 << 20


@dataclasses.dataclass
class Counts:
    rows: int = 0
    empty: int = 0
    overlong: int = 0
    truncated: int = 0
    largest_id: int = 0


class Tokenised:
    def __init__(self, folder: Path, name: str) -> None:
        stored = json.loads((folder / "counts.json").read_text())
        self.name, self.counts, self.digest = name, Counts(**stored["counts"]), stored["digest"]
        self.lengths, self.supervised = np.fromfile(folder / "sizes", dtype=np.int64).reshape(-1, 2).T
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._ids = np.memmap(folder / "ids", dtype=np.int32, mode="r")
        self._targets = np.memmap(folder / "targets", dtype=bool, mode="r")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        return self._ids[span], self._targets[span]


def _cache_root() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")) / "liger_lightning"


def tokenise(opened: OpenSource, dataset: Dataset, tokenizer: Any) -> Tokenised:
    folder = _cache_root() / _key(opened, dataset, tokenizer)
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The first rank to arrive does the work; the others wait here, outside any collective's timeout.
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                try:
                    partial.mkdir(exist_ok=True)
                    _write(partial, opened, dataset, tokenizer)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return Tokenised(folder, opened.name)
    except OSError as error:
        raise RecipeError(
            f"the token cache {folder} cannot be used ({error.strerror}). "
            "Delete it, free some space, or point HF_DATASETS_CACHE at another folder."
        ) from None


def _key(opened: OpenSource, dataset: Dataset, tokenizer: Any) -> str:
    source = opened.source
    vocabulary = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    settings = [
        FORMAT_VERSION,
        opened.digest,
        [source.hf_name if source.hf_name in ("json", "csv", "text") else None, source.hf_kwargs],
        [source.columns, source.preprocessing_fn, source.chat_template],
        [dataset.max_seq_len, dataset.target_prompts, dataset.target_responses],
        [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer("a b")["input_ids"]],
    ]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


def _batches(opened: OpenSource, counts: Counts) -> Iterator[list[tuple[str, Example]]]:
    batch: list[tuple[str, Example]] = []
    size = 0
    progress = tqdm.tqdm(desc=f"Tokenising {Path(opened.name).name}", unit=" rows", delay=1, mininterval=1)
    with progress:
        for where, example in opened.examples():
            counts.rows += 1
            progress.update()
            if example is None:
                counts.empty += 1
                continue
            batch.append((where, example))
            size += characters(example)
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch


def _write(folder: Path, opened: OpenSource, dataset: Dataset, tokenizer: Any) -> None:
    encoder, counts, sizes = Encoder(tokenizer, dataset), Counts(), array.array("q")
    digest = hashlib.sha256()
    with (folder / "ids").open("wb") as id_file, (folder / "targets").open("wb") as target_file:
        for batch in _batches(opened, counts):
            for all_ids, all_targets in encoder.encode(batch):
                ids, targets = all_ids[: dataset.max_seq_len], all_targets[: dataset.max_seq_len]
                targets[0] = False  # Nothing comes before it to predict it from.
                supervised = np.count_nonzero(targets)
                if not supervised:
                    counts.overlong += 1
                    continue
                counts.truncated += len(ids) < len(all_ids)
                counts.largest_id = max(counts.largest_id, *ids)
                sizes.extend((len(ids), int(supervised)))
                for file, content in ((id_file, array.array("i", ids)), (target_file, targets.tobytes())):
                    file.write(content)
                    digest.update(content)
    if not sizes:
        raise RecipeError(
            f"{opened.name}: nothing to train on. Of {counts.rows} rows, {counts.empty} have no response and "
            f"{counts.overlong} have none within {dataset.max_seq_len} tokens. "
            "Check the file, or raise `max_seq_len`."
        )
    (folder / "sizes").write_bytes(sizes)
    stored = {"format_version": FORMAT_VERSION, "digest": digest.hexdigest(), "counts": vars(counts)}
    (folder / "counts.json").write_text(json.dumps(stored))
