"""Describes the prepared data: what was read, what was left out, and rows as they will be trained."""

import itertools
import re
from collections.abc import Iterator

import numpy as np
from transformers import PreTrainedTokenizerBase

from .feed import Feed, StoredSequence
from .notes import printable
from .tokens.cache import TokenisedSet

_SHORTENED_TO = 600
_LISTED_FILES = 20
_TOLERATED_LOSS = 0.1
_REPEATED = re.compile(r"(<[^<>]{1,40}>|\[\w{1,40}\])\1{7,}")  # An image is hundreds of one token.


def data_lines(train: Feed, evaluation: Feed | None) -> list[str]:
    lines = list(_feed_lines("Train", train, with_sets=True))
    if evaluation:
        lines += _feed_lines("Eval", evaluation, with_sets=not train.dataset.eval_fraction)
    return list(map(printable, lines))


def _feed_lines(title: str, feed: Feed, with_sets: bool) -> Iterator[str]:
    tokens, capacity = int(feed.lengths.sum()), feed.dataset.max_seq_len
    line = (
        f"{title}: {len(feed.lengths):,} examples, {tokens:,} tokens, "
        f"{feed.row_supervised.sum():,} supervised, longest {feed.longest:,}"
    )
    if are_prompts := feed.sets[0].holds_prompts:  # Each is stored with one token after it.
        line = f"{title}: {len(feed):,} prompts, {tokens - len(feed):,} tokens, longest {feed.longest - 1:,}"
    if feed.images:
        chosen = list(zip(feed.sets, feed.picks, strict=True))
        images = sum(int(tokenised.images[picks].sum()) for tokenised, picks in chosen)
        in_images = sum(int(tokenised.image_tokens[picks].sum()) for tokenised, picks in chosen)
        line += f"; {images:,} images in {in_images:,} image tokens"
    if feed.packed and capacity:
        unused = 1 - tokens / (len(feed) * capacity)
        line += f"; packed into {len(feed):,} rows of {capacity:,}, {unused:.1%} unused"
    yield line
    if not with_sets:
        yield "  held out of the sets above, by `eval_fraction`"
        return
    for tokenised, picks in zip(feed.sets, feed.picks, strict=True):
        counts = tokenised.counts
        repeats = f", {len(picks):,} an epoch with repeats" if len(picks) != len(tokenised) else ""
        cut = f"{counts.truncated:,} truncated"
        if counts.split:
            cut = f"{counts.split:,} split" + (f", {cut}" if counts.truncated else "")
        overlong = "longer than" if feed.dataset.overflow == "drop" else "with no target within"
        overlong, lacking = ("that fill", "prompt") if are_prompts else (overlong, "response")
        dropped = f"{counts.dropped:,} dropped"
        if counts.dropped:
            equal = f", {counts.equal:,} with equal answers" if counts.equal else ""
            dropped += (
                f" ({counts.empty:,} with no {lacking}, {counts.overlong:,} {overlong} max_seq_len{equal})"
            )
        yield f"  {tokenised.name}: {counts.rows:,} rows, {cut}, {dropped}{repeats}"
        if len(tokenised.read) > 1:
            yield f"    Read: {_listed(tokenised.read)}"
        if tokenised.unread:
            yield f"    Not read, as no part of this split: {_listed(tokenised.unread)}"
        for note, (rows, first) in tokenised.notes.items():
            place = first.removeprefix(f"{tokenised.name}, ")
            yield f"    Notice: {note} ({f'{rows:,} rows, from {place}' if rows > 1 else place})"


def _listed(files: list[str]) -> str:
    more = len(files) - _LISTED_FILES
    return ", ".join(files[:_LISTED_FILES]) + (f" and {more:,} more" if more > 0 else "")


def warnings(train: Feed, evaluation: Feed | None, dropped_last: int) -> list[str]:
    """Returns a warning for each thing that makes a run's result other than its user would think."""
    found = [*_losses("training", train)]
    if dropped_last > _TOLERATED_LOSS * len(train):
        share = dropped_last / len(train)
        found.append(f"`drop_last` leaves {share:.0%} of the rows out of each epoch. Set it to false.")
    if evaluation and not train.dataset.eval_fraction:
        found += _losses("evaluation", evaluation)
        asked = np.concatenate([tokenised.fingerprints for tokenised in evaluation.sets])
        rows = np.unique(asked)
        seen = np.zeros(len(rows), dtype=bool)
        for tokenised in train.sets:
            places = np.searchsorted(rows, tokenised.fingerprints).clip(max=len(rows) - 1)
            seen[places[rows[places] == tokenised.fingerprints]] = True
        if seen.any():
            found.append(
                f"{seen.sum():,} of {len(rows):,} evaluation rows also occur in training, so `eval_loss` "
                "will flatter the model. Remove them from one set, or use `eval_fraction`."
            )
    return [printable(f"WARNING: {warning}") for warning in found]


def _losses(purpose: str, feed: Feed) -> Iterator[str]:
    for tokenised in feed.sets:
        counts = tokenised.counts
        rows = counts.dropped / counts.rows
        targets = counts.lost_targets / (counts.targets + counts.lost_targets)
        if max(rows, targets) > _TOLERATED_LOSS:
            shares = [f"{x:.0%} of the {name}" for name, x in (("rows", rows), ("targets", targets)) if x]
            lacking, also = "response to learn", ", or see `overflow`"
            if tokenised.holds_prompts:  # Their targets only stand for replies, and none is ever cut.
                shares, lacking, also = shares[:1], "prompt", ""
            causes = {
                f"Raise `max_seq_len`{also}.": targets,
                f"{counts.empty:,} of {counts.rows:,} rows have no {lacking}.": counts.empty,
                f"{counts.equal:,} of {counts.rows:,} pairs have equal answers.": counts.equal,
            }
            mends = [cause for cause, applies in causes.items() if applies]
            yield f"{purpose} loses {' and '.join(shares)} of {tokenised.name}. {' '.join(mends)}"


def first_example(feed: Feed, tokenizer: PreTrainedTokenizerBase) -> str:
    text = _marked(_shown(feed.sets[0], 0), tokenizer, bool(feed.images), _SHORTENED_TO)
    title = (
        "First prompt" if feed.sets[0].holds_prompts else "First example, with the supervised span in [[ ]]"
    )
    return f"{title}:\n  {text}"


def _shown(tokenised: TokenisedSet, index: int, second: bool = False) -> StoredSequence:
    ids, targets = tokenised.sequence(index, second)
    return (ids[:-1], targets[:-1]) if tokenised.holds_prompts else (ids, targets)


def shown_rows(feed: Feed, tokenizer: PreTrainedTokenizerBase, count: int) -> str:
    """Returns the rows that training starts with, whole."""
    lines = ["The first rows of training, with targets in [[ ]]:"]
    for number, row in enumerate(feed.rows(1, len(feed))[:count], 1):
        spare = int(feed.sets[0].holds_prompts)
        tokens, targets = feed.row_lengths[row] - spare, feed.row_supervised[row] - spare
        lines.append(f"Row {number}: {tokens:,} tokens, {targets:,} targets")
        for tokenised, index in feed.places(row):
            for second, title in enumerate(_titles(tokenised, index)):
                sequence = _shown(tokenised, index, bool(second))
                lines.append(f"  {title}{_marked(sequence, tokenizer, bool(feed.images))}")
                if feed.images and tokenised.images[index, second]:
                    files = tokenised.image_prompt(index, bool(second)).files
                    lines.append(printable(f"    with {', '.join(file.name for file in files)}"))
    return "\n".join(lines)


def _titles(tokenised: TokenisedSet, index: int) -> list[str]:
    if len(tokenised.desirable):
        return ["desirable: " if tokenised.desirable[index] else "undesirable: "]
    return ["chosen: ", "rejected: "] if tokenised.sequences == 2 else [""]


def _marked(
    sequence: StoredSequence, tokenizer: PreTrainedTokenizerBase, has_images: bool, longest: int | None = None
) -> str:
    ids, text, start = sequence[0].tolist(), "", 0
    for is_target, run in itertools.groupby(sequence[1]):
        end = start + len(list(run))
        # Decoded behind the token before it, since a decoder may drop the space that a text starts with.
        before, both, alone = (
            tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (ids[max(start - 1, 0) : start], ids[max(start - 1, 0) : end], ids[start:end])
        )
        piece = both[len(before) :] if both.startswith(before) else alone
        piece = printable(piece.replace("\\", "\\\\")).replace("[[", "[\\[").replace("]]", "]\\]")
        if has_images:
            piece = _REPEATED.sub(lambda x: f"{x[1]}(x{len(x[0]) // len(x[1]):,})", piece)
        if longest and len(piece) > longest:
            piece = f"{piece[: longest // 2]} ... {piece[-longest // 2 :]}"
        text, start = text + (f"[[{piece}]]" if is_target else piece), end
    return text
