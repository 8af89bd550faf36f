"""Finds the files that a dataset's paths, folders and globs stand for."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ...config.data import Source
from ...config.load import FILE_BUILDERS
from ...config.parse import Notices
from ...errors import RecipeError
from ..notes import printable
from . import splits
from .kinds import kind_of
from .text import without_compression
from .walking import entries, expand, folders_in

WILDCARD = re.compile(r"[*?[]")


@dataclass
class FileFinder:
    """Finds one dataset's files. `key` is its place in the recipe, and `is_legacy` is as in `RowNotes`."""

    source: Source
    key: str
    notices: Notices
    is_legacy: bool

    @property
    def split(self) -> str:
        return self.source.split or "train"

    @property
    def is_for_training(self) -> bool:
        return self.key.startswith("train") and splits.splits_named(self.split) <= {"train"}

    def find(self) -> tuple[list[Path], list[Path]]:
        """Returns the files to read, in order, and every file that was found, those of other splits too."""
        split, key = self.split, self.key
        if not re.fullmatch(r"[\w.-]+", split):
            raise RecipeError(
                f"`{key}.split: {split}` is not supported for files. Give each split its own file."
            )
        read: list[Path] = []
        found: list[Path] = []
        for pattern in self._patterns():
            names = self._matches(pattern)
            chosen = splits.trainable(names, key) if self.is_for_training else list(names)
            found += [path for path in names if path not in chosen]
            for path in chosen:
                if path.is_dir():
                    files = self._data_files(path)
                    found += files
                    read += self._of_one_kind(path, splits.choose(path, files, split, key))
                else:
                    found.append(path)
                    read.append(path)
                    self._mention_split(path, names[path])
        return self._without_copies(self._once_each(read)), found

    def _patterns(self) -> list[str]:
        source, key, split = self.source, self.key, self.split
        folder, names = source.hf_kwargs.get("data_dir"), source.hf_kwargs.get("data_files")
        if source.hf_name not in FILE_BUILDERS:
            if folder or names:
                raise RecipeError(
                    f"`{key}.hf_name` and its `hf_kwargs` both name the data. "
                    f"Remove one: {key}.hf_kwargs=null"
                )
            names = source.hf_name
        elif not (folder or names):
            raise RecipeError(
                f"`{key}.hf_name: {source.hf_name}` needs `hf_kwargs.data_files` or `data_dir`."
            )
        if isinstance(names, dict):
            if split not in names:
                raise RecipeError(
                    f"`{key}.hf_kwargs.data_files` has no `{split}`. Set `split` to one of its keys."
                )
            names = names[split]
        listed = names if isinstance(names, list) else [names or ""]
        return [os.path.join(str(folder or ""), str(name)) for name in listed]

    def _matches(self, pattern: str) -> dict[Path, Path]:
        """Returns each match with the part of its path that can name a split: the user chose the rest."""
        if os.path.exists(pattern):
            return {Path(pattern): Path(Path(pattern).name)}
        if self.is_legacy:
            matches = list(map(Path, sorted(glob.glob(pattern, recursive=True))))
        else:
            matches = self._with_data(list(map(Path, sorted(expand(pattern)))))
        if not matches:
            raise RecipeError(
                f"`{self.key}`: there is no {pattern}. Give a local path: absolute, or from the working "
                "folder, or from the recipe's folder."
            )
        fixed = Path(WILDCARD.split(pattern)[0] + "x").parent
        return {path: path.relative_to(fixed) for path in matches}

    def _with_data(self, matches: list[Path]) -> list[Path]:
        """Leaves out the matches that hold no data, or only data that another match holds."""
        files = [path for path in matches if not path.is_dir()]
        folders = {path: set(self._data_files(path)) for path in matches if path.is_dir()}
        others = [path.name for path in files if not kind_of(path)]
        has_data = len(others) < len(files) or any(folders.values())
        # A builder's name says how to read a file whose own name does not, so those then stay.
        if others and has_data and self.source.hf_name not in FILE_BUILDERS:
            self.notices.add(
                self.key, printable(f"not read, as no kind of data file: {', '.join(others[:5])}")
            )
            files = list(filter(kind_of, files))
        kept = set(self._once_each(files))
        held = set(map(os.path.realpath, kept))
        # A link back to the folder that holds the matches would bring in files that the glob leaves out.
        parents = {path.parent.resolve() for path in matches}
        above = parents.union(*(parent.parents for parent in parents))
        for folder, inside in folders.items():
            is_loop = folder.is_symlink() and folder.resolve() in above
            if not is_loop and not held.issuperset(map(os.path.realpath, inside)):
                kept.add(folder)
        return [path for path in matches if path in kept]

    def _data_files(self, folder: Path) -> list[Path]:
        kinds = [self.source.hf_name] if self.source.hf_name in FILE_BUILDERS else FILE_BUILDERS
        if self.is_legacy:
            files = [path for path in sorted(folder.rglob("*")) if path.is_file() and kind_of(path) in kinds]
            files = [path for path in files if not path.suffix.lower().startswith(".zst")]
            return [path for path in files if "/." not in f"/{path.relative_to(folder)}"]
        paths = sorted(path for inner in folders_in(folder) for path in entries(inner) if not path.is_dir())
        if broken := [str(path) for path in paths if not path.exists() and kind_of(path) not in kinds]:
            self.notices.add(self.key, printable(f"not read, as a link to nothing: {', '.join(broken[:5])}"))
        return [path for path in paths if kind_of(path) in kinds]

    def _once_each(self, files: list[Path]) -> list[Path]:
        """Returns one name for each file: its real one, if that is among them."""
        if self.is_legacy:
            return files
        names: dict[str, list[Path]] = {}
        for path in files:
            names.setdefault(os.path.realpath(path), []).append(path)
        return [min(paths, key=lambda path: str(path.absolute()) != real) for real, paths in names.items()]

    def _without_copies(self, files: list[Path]) -> list[Path]:
        """Keeps one of x, x.gz and x.zst, since zstd keeps the file that it compresses or restores."""
        if self.is_legacy:
            return files
        read = {without_compression(path): path for path in sorted(files, reverse=True)}  # x sorts first.
        if copies := set(files) - set(read.values()):
            names = ", ".join(sorted(path.name for path in copies)[:5])
            self.notices.add(self.key, printable(f"not read, as a copy of the file is: {names}"))
        return [path for path in files if path not in copies]

    def _of_one_kind(self, folder: Path, files: list[Path]) -> list[Path]:
        if len({kind_of(path) for path in files}) > 1:
            listed = ", ".join(path.name for path in files[:5])
            raise RecipeError(
                f"`{self.key}`: {folder} holds several kinds of file ({listed}). Name the one to read."
            )
        return files

    def _mention_split(self, path: Path, name: Path) -> None:
        """Gives a notice if a named file seems to be of another split, since it is read all the same."""
        split = self.split
        if self.is_for_training and splits.is_held_out(name):
            self.notices.add(
                self.key, printable(f"{path.name} is named as held out, but is trained on, as asked")
            )
        by_split = isinstance(self.source.hf_kwargs.get("data_files"), dict)
        is_named = split.lower() in path.name.lower() or splits.splits_named(split) & splits.splits_of(name)
        if not (by_split or split == "train" or is_named):
            self.notices.add(f"{self.key}.split", "no effect: a file that is named is read whole")
