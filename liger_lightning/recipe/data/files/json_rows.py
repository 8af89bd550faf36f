"""Reads the rows of JSON lines, of a JSON list, or of a document that holds one list of rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ...config.data import Source
from ...errors import RecipeError, first_line
from ..cells import MAX_ROW_CHARACTERS, TOO_LONG, SpelledNumber
from ..columns import recognises
from ..notes import RowNotes
from ..segments import are_segments
from .text import LocatedRows, checked, open_text

_BETWEEN_VALUES = re.compile(r"[^\s,\ufeff]|\Z")
_NAME_THE_LIST = "If it is a document, name its list of rows in `hf_kwargs.field`."


class _TooLong(RecipeError):
    """A value is larger than a row may be."""


class _Cursor:
    """Steps between JSON values without holding the file, and has `json` parse each.

    ijson would stream them too, but it refuses the NaN that Python writes, and gives no line numbers.
    """

    def __init__(self, file: IO[str], path: Path, source: Source) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_unique_keys, parse_float=None if source.preprocessing_fn else SpelledNumber
        )
        self._text, self._start, self._line, self._has_ended = "", 0, 1, False

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def _move_to(self, end: int) -> None:
        self._line, self._start = self._line + self._text.count("\n", self._start, end), end

    def peek(self) -> str:
        """Moves past spaces and commas. Returns the next character, or nothing at the end of the file."""
        while True:
            if not self._has_ended and len(self._text) - self._start <= MAX_ROW_CHARACTERS:
                rest, more = self._text[self._start :], self._file.read(MAX_ROW_CHARACTERS)
                self._text = rest + checked(more, self._path, self._line + rest.count("\n"))
                self._start, self._has_ended = 0, not more
            elif (found := _BETWEEN_VALUES.search(self._text, self._start)) and found.start() > self._start:
                self._move_to(found.start())
            else:
                return self._text[self._start : self._start + 1]

    def skip(self, character: str) -> bool:
        """Moves past `character` if it comes next."""
        if is_next := self.peek() == character:
            self._start += 1
        return is_next

    def value(self) -> object:
        """Returns the value that `peek` has found. The cursor stays where it is if that is too long."""
        try:
            value, end = self._decoder.raw_decode(self._text, self._start)
        except json.JSONDecodeError as error:
            end = len(error.doc) if error.msg.startswith("Unterminated") else error.pos
            # The buffer may end inside a word such as `true`, or inside an escape.
            is_cut_off = not self._has_ended and end > len(error.doc) - 12
            if end - self._start < MAX_ROW_CHARACTERS and not is_cut_off:
                raise RecipeError(f"{self.where}: {self._problem(error)}") from None
            raise _TooLong(f"{self.where}: {TOO_LONG}") from None
        except (ValueError, RecursionError) as error:
            raise RecipeError(f"{self.where}: {first_line(error)}. Mend or remove the row.") from None
        if end - self._start > MAX_ROW_CHARACTERS:
            raise _TooLong(f"{self.where}: {TOO_LONG}")
        self._move_to(end)
        return value

    def _problem(self, error: json.JSONDecodeError) -> str:
        line = self._line + error.doc.count("\n", self._start, error.pos)
        problem = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
        if found := error.doc[error.pos : error.pos + 12].partition("\n")[0]:
            problem += f", where it has {found!r}"
        return f"the row is not valid JSON ({problem}). Mend or remove it."

    def until(self, bracket: str) -> Iterator[str]:
        """Yields the place of each entry of a list or an object that is open, for the caller to read."""
        while not self.skip(bracket):
            if not self.peek():
                kind = "list" if bracket == "]" else "document"
                raise RecipeError(
                    f"{self.where}: the {kind} has no closing `{bracket}`. The file may be cut short."
                )
            yield self.where


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key appears twice")
    return row


def json_rows(path: Path, source: Source, notes: RowNotes) -> LocatedRows:
    with open_text(path, source) as file:
        cursor = _Cursor(file, path, source)
        if cursor.skip("["):
            for where in cursor.until("]"):
                yield from _rows_in(where, cursor.value(), source, notes)
        while first := cursor.peek():
            where = cursor.where
            try:
                value = cursor.value()
            except _TooLong:
                if first != "{":
                    raise
                yield from _document_rows(where, _streamed_entries(cursor), source, notes)
            else:
                yield from _rows_in(where, value, source, notes)


def _rows_in(where: str, value: object, source: Source, notes: RowNotes) -> LocatedRows:
    """Yields a value that is a row, or the rows of a document such as {"version": 1, "data": [rows]}."""
    if isinstance(value, dict) and ("field" in source.hf_kwargs or not _is_row(value, source, notes)):
        lists = {key: items for key, items in value.items() if items and isinstance(items, list)}
        if "field" in source.hf_kwargs or any(_holds_rows(key, x[0], source) for key, x in lists.items()):
            entries = ((key, iter(lists.get(key, ()))) for key in value)
            yield from _document_rows(where, entries, source, notes)
            return
    yield where, value


def _is_row(value: dict, source: Source, notes: RowNotes) -> bool:
    return recognises(value, source) or (not notes.is_legacy and are_segments(value.get("segments")))


def _holds_rows(key: str, first_item: object, source: Source) -> bool:
    if "field" in source.hf_kwargs:
        return key == source.hf_kwargs["field"]
    # A `preprocessing_fn` may want the whole object, so only `field` makes a document of it.
    return not source.preprocessing_fn and isinstance(first_item, dict) and recognises(first_item, source)


def _streamed_entries(cursor: _Cursor) -> Iterator[tuple[str, Iterator[object]]]:
    """Yields each key of an object that is too long to parse at once, with its items if it holds a list."""
    cursor.skip("{")
    for where in cursor.until("}"):
        if not isinstance(key := cursor.value(), str) or not cursor.skip(":"):
            raise RecipeError(f"{where}: the document is not valid JSON (a key and `:` are expected).")
        if cursor.skip("["):
            items = (cursor.value() for _ in cursor.until("]"))
            yield key, items
            for _ in items:  # A list that holds no rows is still to be passed.
                pass
        else:
            cursor.value()
            yield key, iter(())


def _document_rows(
    where: str, entries: Iterator[tuple[str, Iterator[object]]], source: Source, notes: RowNotes
) -> LocatedRows:
    field, others = None, []
    for key, items in entries:
        first = next(items, None)
        if first is None or not _holds_rows(key, first, source):
            others.append(key)
            continue
        if field is not None:
            raise RecipeError(
                f"{where}: both `{field[:60]}` and `{key[:60]}` hold rows. Choose one with `hf_kwargs.field`."
            )
        field = key
        yield f"{where}, item 1", first
        yield from ((f"{where}, item {number}", row) for number, row in enumerate(items, 2))
    if field is None and "field" in source.hf_kwargs:
        raise RecipeError(
            f"{where}: there are no rows under `{source.hf_kwargs['field']}`. "
            f"Set `hf_kwargs.field` to one of: {', '.join(others)[:200]}."
        )
    if field is None or ("field" not in source.hf_kwargs and recognises([field, *others], source)):
        raise RecipeError(f"{where}: {TOO_LONG} {_NAME_THE_LIST}")
    notes.where = where
    for key in others:
        notes.add(f"the key `{key[:60]}` beside the list of rows is not used")
