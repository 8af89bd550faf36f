"""Decides which split a file belongs to, by its name and its folders' names."""

import re
from pathlib import Path

from ...errors import RecipeError

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "tests", "testing", "eval", "evals", "evaluation", "holdout", "heldout", "devtest"),
}
_SPLIT_OF = {
    word + end: split for split, words in _WORDS.items() for word in words for end in ("", "set", "data")
}
_SPLIT_OF |= {"train" + word: f"train {split}" for word, split in _SPLIT_OF.items() if split != "train"}


def splits_named(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[a-z]+", re.sub(r"(held|hold)[ _-]out", r"\1out", spaced))
    return {split for word in words for split in _SPLIT_OF.get(word, "").split()}


def splits_of(relative: Path) -> set[str]:
    """Returns the splits that a file's name says, or else the nearest folder's.

    Several mean it is unclear.
    """
    own, *folders = map(splits_named, reversed(relative.parts))
    nearest = next(filter(None, folders), set())
    # test/train.jsonl may be either. train/test.jsonl is held out, which is the safe reading.
    return own | nearest if own == {"train"} and nearest and "train" not in nearest else own or nearest


def is_held_out(relative: Path) -> bool:
    return bool(splits_of(relative) - {"train"})


def choose(folder: Path, files: list[Path], split: str, key: str) -> list[Path]:
    """Returns those of a folder's files that make up the split."""
    wanted, chosen = splits_named(split), []
    for path in files:
        relative = path.relative_to(folder)
        found = splits_of(relative)
        if split.lower() in _SPLIT_OF:
            belongs = bool(found & wanted)
        else:  # A name of the user's own, such as train_sft.
            is_named = re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", str(relative).lower())
            belongs = bool(is_named) and (not found or bool(found & (wanted or {"train"})))
        if belongs and len(found) > 1 and found != wanted:
            raise _unclear(path, found, key)
        if belongs:
            chosen.append(path)
    if not chosen and split == "train" and not any(splits_of(path.relative_to(folder)) for path in files):
        chosen = files
    if not chosen:
        raise RecipeError(
            f"`{key}`: {folder} has no data file for the split `{split}`. "
            f"Name one like {split}.jsonl, or give the file itself as `hf_name`."
        )
    return chosen


def trainable(matches: dict[Path, Path], key: str) -> list[Path]:
    """Returns a glob's files that are not held out. `matches` has the part of each path that varies."""
    if (
        all(map(is_held_out, matches.values()))
        and len({*map(frozenset, map(splits_of, matches.values()))}) == 1
    ):
        return list(matches)  # The pattern asks for them.
    for path, relative in matches.items():
        if "train" in (found := splits_of(relative)) and len(found) > 1:
            raise _unclear(path, found, key)
    if not (kept := [path for path, relative in matches.items() if not is_held_out(relative)]):
        raise RecipeError(
            f"`{key}`: every file that the pattern finds is named as held out. Name the ones to read."
        )
    return kept


def _unclear(path: Path, found: set[str], key: str) -> RecipeError:
    return RecipeError(
        f"`{key}`: {path} is named for {' and for '.join(sorted(found))}, so its split is unclear. "
        "Rename it, or name the files to read in `hf_name` or `hf_kwargs.data_files`."
    )
