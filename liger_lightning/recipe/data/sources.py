"""Opens what `hf_name` means (files, a folder or a Hub set), and streams its rows as records."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..config.data import Source
from ..config.load import FILE_BUILDERS
from ..config.parse import Notices
from ..errors import RecipeError, first_line, require, unknown_key
from .cells import column_name, is_blank
from .columns import IMAGE_COLUMNS, check_columns, named_row
from .files.arrow import BATCH_ROWS, arrow_digest, arrow_rows
from .files.finding import WILDCARD, FileFinder
from .files.kinds import kind_of, read_as, read_rows
from .files.text import LocatedRows
from .formats import PromptResponse, Reader, Record
from .images.files import not_fetched
from .marks import is_switched_off
from .notes import RowNotes, printable
from .preprocessing import Preprocessor, import_function

# The `hf_kwargs` that only one kind of file has.
_KIND_OF_OPTION = dict.fromkeys(("delimiter", "sep", "quoting", "skiprows"), "csv") | {"field": "json"}
_FILE_OPTIONS = ("data_files", "data_dir", "encoding", *_KIND_OF_OPTION)
_FOR_CONVERSATIONS = ("history", "tools", "functions", "chat_template_kwargs")

Records = Iterator[tuple[str, Record | None]]  # Each row's place, and what there is to learn from it.


@dataclass
class OpenSource:
    """This is a source whose rows can be streamed.

    `digest` hashes the rows as they are stored now. `unread` files lie beside those `read`.
    """

    source: Source
    name: str
    digest: Callable[[], str]
    rows: Callable[[RowNotes], LocatedRows]
    read: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    corrected: bool = False  # As in `RowNotes`.
    preprocess: Preprocessor | None = None

    def records(self, read: Reader, notes: RowNotes) -> Records:
        try:
            for where, row in self.rows(notes):
                notes.where = where
                try:
                    yield where, self._record(row, read, notes)
                except RecursionError:
                    raise RecipeError(f"{where}: the row is nested too deeply. Remove it.") from None
                except RecipeError as error:
                    raise RecipeError(f"{where}: {error}") from None
        except RecipeError as error:
            raise RecipeError(printable(str(error))) from None

    def _record(self, raw: object, read: Reader, notes: RowNotes) -> Record | None:
        raw = self.preprocess(raw) if self.preprocess else raw
        if (named := named_row(raw, self.source)) is None:
            return None
        row, passed_over = named
        if not notes.is_legacy and is_switched_off(row, notes):
            return None
        if (record := read(row, self.source, notes)) and record.is_prompt:
            assert isinstance(raw, Mapping)
            columns = {str(name).strip(): x for name, x in raw.items() if column_name(name) != "prompt"}
            return record._replace(columns=columns)
        if record and (row or passed_over):
            for name, value in (row | passed_over).items():
                if not is_blank(value) and not (isinstance(value, str) and value in ("[]", "{}", "null")):
                    wants_template = name in _FOR_CONVERSATIONS and isinstance(
                        record.sequences[0], PromptResponse
                    )
                    fix = " without `chat_template: true`" if wants_template else ""
                    if name in IMAGE_COLUMNS:
                        fix = " unless `columns` names it as `images`, beside a `response` or `messages`"
                    notes.add(f"the column `{name[:60]}` is not used{fix}")
        return record


def open_source(
    source: Source, key: str, recipe_folder: Path, seed: int, notices: Notices, is_legacy: bool, fetches: bool
) -> OpenSource:
    """Opens a source. `key` is the dataset's place in the recipe, and `is_legacy` is as in `RowNotes`.

    `fetches` says that the addresses of images may be fetched.
    """
    check_columns(source)
    name = str(source.hf_name)
    is_saved = any(os.path.isfile(os.path.join(name, mark)) for mark in ("state.json", "dataset_dict.json"))
    is_path = os.path.isabs(name) or kind_of(Path(name)) or WILDCARD.search(name)
    if not is_saved and (name in FILE_BUILDERS or is_path):
        opened = _open_files(source, key, notices, is_legacy)
    else:
        opened = _open_with_datasets(source, key, is_saved, fetches)
    if source.preprocessing_fn:
        function = import_function(source.preprocessing_fn, f"{key}.preprocessing_fn", recipe_folder)
        opened.preprocess = Preprocessor(function, seed)
    return opened


def _files_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    try:
        for path in paths:
            digest.update(f"{path.stat().st_size} ".encode())
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    except OSError as error:
        raise RecipeError(printable(f"{error.filename}: cannot be read ({error.strerror}).")) from None
    return digest.hexdigest()


def _open_files(source: Source, key: str, notices: Notices, is_legacy: bool) -> OpenSource:
    for option in source.hf_kwargs.keys() - set(_FILE_OPTIONS):
        raise unknown_key(f"{key}.hf_kwargs.{option}", _FILE_OPTIONS)
    paths, found = FileFinder(source, key, notices, is_legacy).find()
    kinds = {read_as(path, source) for path in paths}
    for option in sorted(source.hf_kwargs):
        is_for_others = option in _KIND_OF_OPTION and _KIND_OF_OPTION[option] not in kinds
        if is_for_others or (option == "encoding" and kinds == {"parquet"}):
            notices.add(f"{key}.hf_kwargs.{option}", f"no effect on {' or '.join(sorted(kinds))} files")
    real = set(map(os.path.realpath, paths))

    def rows(notes: RowNotes) -> LocatedRows:
        for path in paths:
            notes.folder = path.absolute().parent
            yield from read_rows(path, source, notes)

    return OpenSource(
        source,
        str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else ""),
        lambda: _files_digest(paths),
        rows,
        read=list(map(str, paths)),
        unread=sorted({str(path) for path in found if os.path.realpath(path) not in real}),
        corrected=len(found) > 1,
    )


def _open_with_datasets(source: Source, key: str, is_saved: bool, fetches: bool) -> OpenSource:
    require("datasets", f"`{key}.hf_name`", "pip install datasets")
    import datasets

    split = source.split or "train"
    try:
        if is_saved:
            dataset = datasets.load_from_disk(source.hf_name, **source.hf_kwargs)
            dataset = dataset[split] if isinstance(dataset, datasets.DatasetDict) else dataset
        else:
            dataset = datasets.load_dataset(source.hf_name, split=split, **source.hf_kwargs)
    except Exception as error:  # The Hub client, the builders and Arrow each have their own types.
        raise RecipeError(
            f"`{key}.hf_name`: {source.hf_name} is not a local file, and its split `{split}` did not load "
            f"({first_line(error)}). Check the name, the split, the network and `hf auth login`."
        ) from None
    if not isinstance(dataset, datasets.Dataset):
        raise RecipeError(
            f"`{key}.hf_kwargs.streaming` is not supported: steps are planned ahead. Remove it."
        )
    name, tables = f"{source.hf_name} ({split})", dataset.with_format("arrow")

    def rows(notes: RowNotes) -> LocatedRows:
        if os.path.isdir(str(source.hf_name)):
            notes.folder = Path(str(source.hf_name)).absolute()
        stored = arrow_rows(tables.iter(BATCH_ROWS), name)
        if not source.preprocessing_fn:
            return stored
        # The function gets the rows as `datasets` gives them.
        if "Image(" in repr(dataset.features):
            return _decoded(iter(dataset), stored, fetches)
        return ((f"{name}, row {number}", row) for number, row in enumerate(dataset, 1))

    return OpenSource(source, name, lambda: arrow_digest(tables.iter(BATCH_ROWS)), rows)


def _decoded(decoded: Iterator[object], stored: LocatedRows, fetches: bool) -> LocatedRows:
    """Yields rows whose images `datasets` opens. It would fetch any address, so each is looked at first."""
    for where, row in stored:
        if not fetches and (url := next(_addresses(row), None)):
            raise RecipeError(f"{where}: {not_fetched(url)}")
        try:
            opened = next(decoded)
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            raise RecipeError(
                f"{where}: an image cannot be read ({first_line(error)}). Replace it, or remove the row."
            ) from None
        yield where, opened


def _addresses(value: object) -> Iterator[str]:
    """Yields the address of each image that has no bytes, at any depth."""
    if isinstance(value, dict) and value.keys() == {"path"} and "://" in str(value["path"]):
        yield value["path"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _addresses(item)
