"""Tokenises a source's rows, fits them to `max_seq_len`, and writes them to the token cache's files."""

import array
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tqdm

from ...config.data import Dataset
from ...errors import RecipeError
from ..formats import Prompt, Record
from ..images.expansion import ImageSequence, image_digests, truncated
from ..notes import RowNotes, printable
from ..sources import OpenSource, Records
from ..text_tokenizer import TokenSequence
from .encoding import ExampleEncoder
from .row_hashes import fingerprint, spelled

# Raise it whenever the same rows would be stored or tokenised differently.
FORMAT_VERSION = 10
FILES = (
    *("sizes", "ids", "targets", "desirable", "teacher", "teacher_sizes", "fingerprints", "joined"),
    *("image_sizes", "image_prompts", "image_files", "cells", "cell_sizes"),
)
_BATCH_ROWS, _BATCH_CHARACTERS = 1000, 1 << 20
_BATCH_ROWS_WITH_IMAGES = 64  # A row may hold its images' bytes.

_PendingRows = list[tuple[str, Record, bytes]]


@dataclasses.dataclass
class RowCounts:
    rows: int = 0
    empty: int = 0
    overlong: int = 0
    equal: int = 0  # Pairs whose two answers have the same tokens.
    truncated: int = 0
    split: int = 0
    targets: int = 0
    lost_targets: int = 0
    largest_id: int = 0
    largest_id_at: str = ""

    @property
    def dropped(self) -> int:
        return self.empty + self.overlong + self.equal


def write_tokens(
    opened: OpenSource,
    records: Records,
    notes: RowNotes,
    dataset: Dataset,
    encoder: ExampleEncoder,
    folder: Path,
) -> None:
    """Writes `FILES`, and counts.json with what there is to know about them."""
    counts, digest, sequences = RowCounts(), hashlib.sha256(), 0
    tokenizer, processor, columns = encoder.words.tokenizer, encoder.processor, dict[str, object]()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        for batch in _batches(opened.name, records, counts, notes.is_legacy):
            encoded = encoder.encode([(where, x) for where, record, _ in batch for x in record.sequences])
            for where, record, row_print in batch:
                # An example takes one sequence of each part. Only rows of one part become several.
                examples = list(zip(*[next(encoded) for _ in record.sequences], strict=False))
                overflow = dataset.overflow or ("split" if record.is_plain_text else "truncate")
                if encoder.files:
                    # Rows with the same text and other images are no copies, and are other data to a resume.
                    row_print = fingerprint("".join([row_print.hex(), *(x.digest for x in encoder.files)]))
                    digest.update(row_print)
                    files["image_files"].writelines(f"{json.dumps(x)}\n".encode() for x in encoder.files)
                    encoder.files.clear()
                    if overflow == "split":
                        overflow = "truncate"
                        notes.add("a row with images is never split: if it is too long, it is truncated")
                limit, prefix = dataset.max_seq_len or 0, encoder.words.prefix
                examples = _fitted(examples, overflow, limit, prefix, counts, notes)
                joined = _joined(examples, limit) if record.is_packed else bytes(len(examples))
                files["joined"].write(joined)
                digest.update(joined if record.is_packed else b"")
                for example in examples:
                    for name, content in _contents(record, example, where, counts).items():
                        files[name].write(content)
                        digest.update(content)
                    for name, content in _image_contents(example).items() if processor else ():
                        files[name].write(content)
                    if isinstance(prompt := record.sequences[0], Prompt):
                        cells = _cells(prompt, record, where, notes)
                        digest.update(cells.encode())  # Without the row's place, since a file may move.
                        size = files["cells"].write(f"[{json.dumps(where)}, {cells}]".encode())
                        files["cell_sizes"].write(np.int64(size).tobytes())
                        columns |= record.columns or {}
                    files["fingerprints"].write(row_print)
                    sequences = len(example)
    counts.lost_targets += encoder.unreached
    if not sequences:
        overlong = "are longer than" if dataset.overflow == "drop" else "have none within"
        equal = f", {counts.equal} have equal answers" if counts.equal else ""
        raise RecipeError(
            f"{opened.name}: nothing to train on. Of {counts.rows} rows, {counts.empty} have no response"
            f"{equal} and {counts.overlong} {overlong} {dataset.max_seq_len} tokens. "
            "Check the file, or raise `max_seq_len`."
            + "".join(f" Note that {printable(note)}." for note in list(notes.seen)[:3])
        )
    if notes.dated:  # Tomorrow's tokens will differ, and a run that resumes then has the same data.
        settings = dataset.max_seq_len, dataset.target_prompts, dataset.target_responses, dataset.overflow
        digest = hashlib.sha256(repr([settings, tokenizer.chat_template]).encode())
        digest.update((folder / "fingerprints").read_bytes())
    if processor and (changes := processor.settings.processor_kwargs):
        digest.update(json.dumps(changes, sort_keys=True).encode())
    stored = {
        "format_version": FORMAT_VERSION,
        "digest": digest.hexdigest(),
        "sequences": sequences,
        "counts": vars(counts),
        "reply_ends": sorted(encoder.reply_ends),
        "columns": list(columns),
        "notes": notes.seen,
        "corrected": notes.corrected,
        "is_legacy": notes.is_legacy,
    }
    (folder / "counts.json").write_text(json.dumps(stored))


def _batches(name: str, records: Records, counts: RowCounts, is_legacy: bool) -> Iterator[_PendingRows]:
    batch: _PendingRows = []
    size = 0
    title = printable(f"Tokenising {Path(name).name}")
    with tqdm.tqdm(desc=title, unit=" rows", delay=1, mininterval=1) as progress:
        for where, record in records:
            counts.rows += 1
            if record is None:
                counts.empty += 1
                continue
            text = "\0".join(spelled(example, is_legacy) for example in record.sequences)
            batch.append((where, record, fingerprint(text)))
            size += len(text) if record.teacher is None else record.teacher.size
            size += _BATCH_CHARACTERS // _BATCH_ROWS_WITH_IMAGES if record.has_images else 0
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield batch
                progress.update(counts.rows - progress.n)
                batch, size = [], 0
        yield batch


def _fitted(
    examples: list[tuple[TokenSequence, ...]],
    overflow: str,
    limit: int,
    prefix: list[int],
    counts: RowCounts,
    notes: RowNotes,
) -> list[tuple[TokenSequence, ...]]:
    """Returns a row's examples within `limit`, without those that would give no gradient."""
    fits = True
    for example in examples:
        for ids, targets in example:
            targets[0] = False  # Nothing comes before it to predict it from.
            fits = fits and len(ids) <= limit and bool(np.count_nonzero(targets))
    kept = examples if fits else _shortened(examples, overflow, limit, prefix)
    if kept and not notes.is_legacy and _has_equal_sides(kept[0]):
        counts.equal += 1
        cause = "" if _has_equal_sides(examples[0]) else " within `max_seq_len`"
        notes.add(f"a pair whose answers are equal{cause} teaches nothing, so it is dropped")
        return []
    if fits:
        if not examples:
            counts.empty += 1
        return examples
    counts.lost_targets += _targets_in(examples) - _targets_in(kept)
    if not kept:
        counts.overlong += 1
    elif overflow == "split":
        counts.split += 1
    else:
        counts.truncated += 1
    return kept


def _shortened(
    examples: list[tuple[TokenSequence, ...]], overflow: str, limit: int, prefix: list[int]
) -> list[tuple[TokenSequence, ...]]:
    kept: list[tuple[TokenSequence, ...]] = []
    for example in examples:
        if overflow == "split":
            kept += [(piece,) for piece in pieces(*example[0], limit, prefix)]
        elif overflow != "drop" or all(len(ids) <= limit for ids, _ in example):
            kept.append(tuple(truncated(sequence, limit) for sequence in example))
    return [example for example in kept if all(targets.any() for _, targets in example)]


def _joined(examples: list[tuple[TokenSequence, ...]], limit: int) -> bytes:
    """Returns, for each example of a packed row, whether it fits into one row with those before it."""
    joined, room = [], 0
    for ((ids, _),) in examples:
        joined.append(len(ids) <= room)
        room = (room if joined[-1] else limit) - len(ids)
    return bytes(joined)


def _has_equal_sides(example: tuple[TokenSequence, ...]) -> bool:
    """Returns whether it is a pair whose sides are equal up to their last scored tokens, images and all."""
    if len(example) != 2:
        return False
    chosen, rejected = (ids[: np.flatnonzero(targets).max(initial=0) + 1] for ids, targets in example)
    return chosen == rejected and image_digests(example[0]) == image_digests(example[1])


def _targets_in(examples: list[tuple[TokenSequence, ...]]) -> int:
    return sum(int(targets.sum()) for example in examples for _, targets in example)


def pieces(ids: list[int], targets: np.ndarray, limit: int, prefix: list[int]) -> Iterator[TokenSequence]:
    """Yields sequences within `limit` that hold each target once, after the start token and some context."""
    prefix = prefix if ids[: len(prefix)] == prefix and limit > 2 * len(prefix) + 1 else []
    places, done = np.flatnonzero(targets), 0
    while limit > 1 and (number := np.searchsorted(places, done)) < len(places):
        first, room = int(places[number]), limit - len(prefix)
        # A document's piece needs one token to start from. A reply's prompt may take half of the room.
        start = first - max(1, min(first - done, room // 2))
        head = prefix
        if not done and first < limit:
            start, head, room = 0, [], limit
        done = start + room
        own = np.concatenate([np.zeros(len(head), dtype=bool), targets[start:done]])
        own[: len(head) + first - start] = False
        yield head + ids[start:done], own


def _contents(
    record: Record, example: tuple[TokenSequence, ...], where: str, counts: RowCounts
) -> dict[str, bytes]:
    """Returns what one example adds to each file."""
    contents = {"sizes": b"", "ids": b"", "targets": b""}
    for ids, targets in example:
        counts.targets += (learned := int(np.count_nonzero(targets)))
        if (largest := max(ids)) > counts.largest_id:
            counts.largest_id, counts.largest_id_at = largest, where
        contents["sizes"] += array.array("q", (len(ids), learned))
        contents["ids"] += array.array("i", ids)
        contents["targets"] += targets.tobytes()
    if record.desirable is not None:
        contents["desirable"] = bytes([record.desirable])
    if record.teacher is not None:
        table = record.teacher[np.flatnonzero(example[0][1]) - 1]
        contents |= {"teacher": table.tobytes(), "teacher_sizes": np.int64(table.size).tobytes()}
    return contents


def _cells(prompt: Prompt, record: Record, where: str, notes: RowNotes) -> str:
    """Returns the prompt and the other columns as JSON, with a comma between them."""

    def plain(value: object) -> object:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        notes.where = where
        notes.add(f"reward functions get each {type(value).__name__} as text")
        return str(value)

    try:
        return json.dumps([prompt.given, record.columns], default=plain)[1:-1]
    except (TypeError, ValueError) as error:
        raise RecipeError(
            printable(f"{where}: the row is more than plain data ({error}). Keep to text, numbers and lists.")
        ) from None


def _image_contents(example: tuple[TokenSequence, ...]) -> dict[str, bytes]:
    """Returns what one example adds to the files on images. They name paths, so no digest takes them in."""
    contents = {"image_sizes": b"", "image_prompts": b""}
    for sequence in example:
        sizes = (0, 0, 0, 0)
        if isinstance(sequence, ImageSequence):
            prompt, tokens, values = sequence.use
            contents["image_prompts"] += (stored := prompt.to_bytes())
            sizes = (len(prompt.files), tokens, values, len(stored))
        contents["image_sizes"] += array.array("q", sizes)
    return contents
