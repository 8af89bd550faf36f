"""Reads the rows of a CSV or TSV file, whose header may stand below a title."""

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from ...config.data import Source
from ...errors import RecipeError
from ..cells import MAX_ROW_CHARACTERS, TOO_LONG, column_name
from ..columns import recognises
from ..notes import RowNotes
from .text import LocatedRows, read_lines

_HEADER_SEARCH_LINES = 100
_LIKE_A_NAME = re.compile(r"\s*[^\W\d][\w .()-]{0,39}\s*")


class _Line(NamedTuple):
    """This is one way to cut a line into cells."""

    number: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def table_rows(path: Path, source: Source, notes: RowNotes) -> LocatedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped = source.hf_kwargs.get("skiprows", 0)
    if type(skipped) is not int or skipped < 0:
        raise RecipeError("`hf_kwargs.skiprows` must be the number of lines above the header.")
    lines = itertools.islice(read_lines(path, source), skipped, None)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, skipped, path, source, notes)
    names = [name.strip() for name in header.cells]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise RecipeError(f"{path}, line {header.number}: two columns have the same name. Rename one.")
    reader = csv.reader(
        itertools.chain(head[header.number - skipped :], lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if source.hf_kwargs.get("quoting") == csv.QUOTE_NONE else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    width = max(index for index, name in enumerate(names, 1) if name)
    while True:
        notes.where = where = f"{path}, line {header.number + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RecipeError(
                f"{where}: {TOO_LONG}"
                if "limit" in str(error)
                else f"{where}: a quote is not closed, or text follows it. Write a quote inside a cell "
                'as "", or set `hf_kwargs.quoting: 3` if quotes are plain text in this file.'
            ) from None
        if cells is None:
            return
        if cells == header.cells:
            notes.add("a line that repeats the header is not used")
        elif any(cell.strip() for cell in cells):
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise RecipeError(
                    f"{where}: {len(cells)} cells, where the header has {width}. Put quotes round a cell "
                    f"that holds {header.delimiter!r} or a line break, or remove the row."
                )
            if len(named) < width and any(c.strip() for n, c in zip(names, cells, strict=False) if not n):
                notes.add("a column with no name is not used")
            yield where, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _find_header(head: list[str], skipped: int, path: Path, source: Source, notes: RowNotes) -> _Line:
    given = source.hf_kwargs.get("delimiter") or source.hf_kwargs.get("sep")
    if given and not (isinstance(given, str) and len(given) == 1):
        raise RecipeError('`hf_kwargs.delimiter` must be one character, such as ";" or "\\t".')
    cuts = [
        _Line(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(head, skipped + 1)
        for delimiter in given or ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
        if line.strip(' \n",;\t|') and not line.lower().startswith("sep=")
    ]
    if "skiprows" in source.hf_kwargs:
        cuts = [cut for cut in cuts if cut.number == cuts[0].number]
    widest = [
        max(ways, key=lambda cut: cut.filled) for _, ways in itertools.groupby(cuts, lambda cut: cut.number)
    ]
    known = [cut for cut in cuts if recognises(cut.cells, source)]
    distinct = [cut for cut in widest if cut.filled == len(set(map(column_name, cut.cells)) - {""})]
    # Several cells first: a title may be the one word "Text".
    choices = [cut for cut in known or distinct if cut.filled > 1] or known or widest
    if not choices:
        raise RecipeError(f"{path}: there is no header. Start the table with a line such as prompt,response.")
    header = choices[0]
    if above := [cut for cut in widest if cut.number < header.number]:
        if first := _start_of_a_table(above, header, source):
            raise RecipeError(
                f"{path}: the header could be line {first.number} ({', '.join(first.cells)[:80]}) or line "
                f"{header.number} ({', '.join(header.cells)[:80]}). If it is line {first.number}, name its "
                "columns: `columns: {prompt: NAME, response: NAME}`. Say how many lines stand above "
                "the header in `hf_kwargs.skiprows`."
            )
        notes.where = f"{path}, line {above[0].number}"
        notes.add("the lines above the header are taken for a title, and not used")
    return header


def _start_of_a_table(above: list[_Line], header: _Line, source: Source) -> _Line | None:
    """Returns where a table starts that `header` could be a row of. A title is narrower, or stands apart."""
    rows = [
        line
        for line in above
        if line.filled >= min(header.filled, 2)
        and len(line.cells) >= header.filled
        and (header.is_spaced or not line.is_spaced)  # A space follows the commas of a sentence.
    ]
    if not rows and recognises(above[0].cells, source):
        rows = above if above[-1].number + 1 == header.number and len(above) > 1 else []
    if not rows:
        return None
    adjoins = rows[-1].number + 1 == header.number
    has_names = rows[0].filled > 1 and all(_LIKE_A_NAME.fullmatch(cell) for cell in rows[0].cells if cell)
    return rows[0] if [adjoins, has_names, len(rows) > 1].count(True) >= 2 else None
