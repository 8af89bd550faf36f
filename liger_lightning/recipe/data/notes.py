"""Records what was made of a set's rows that its user may not expect, for the summary."""

import unicodedata
from pathlib import Path

_MAX_NOTES = 40


class RowNotes:
    """Collects notes on rows. `seen` has each with its number of rows, and the place of the first."""

    def __init__(self, is_legacy: bool = False) -> None:
        # Whether rows are read by the rules of reading version 2, for a run that it started. See `resuming`.
        self.is_legacy = is_legacy
        self.where = ""
        self.folder = Path.cwd()  # The paths of the row's images start here.
        self.seen: dict[str, tuple[int, str]] = {}
        # Whether reading version 1 may have made other tokens of these rows. See `resuming`.
        self.corrected = False
        self.dated = False  # Whether the chat template writes the day's date.
        self._latest: dict[str, str] = {}

    def add(self, text: str) -> None:
        if text not in self.seen and len(self.seen) >= _MAX_NOTES:
            text = "further columns or fields are not used"
        if self._latest.get(text) != self.where:
            self._latest[text] = self.where
            rows, first = self.seen.get(text, (0, self.where))
            self.seen[text] = (rows + 1, first)


def printable(text: str) -> str:
    """Returns the text with escapes for whatever could move the cursor, change colours or reorder a line."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSEEN else character
        for character in text
    )


_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
