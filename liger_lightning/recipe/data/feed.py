"""Gives the rows of every step as a pure function of the recipe, under any trainer and after a resume."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from ..._compat.host_copies import on_host
from ..config.data import Loader
from ..errors import RecipeError
from .images.processor import ImagePrompt
from .images.workers import NO_IMAGES, ImageWorkers, Numbers
from .packing import pack
from .token_rows import IGNORED
from .tokens.cache import TokenisedSet

PADDED_WITH = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
_MAX_REPEATS = 1000
_IMAGE_INPUT = "image:"  # In a batch, this stands before the name of each tensor that the processor gave.

Batch = dict[str, torch.Tensor]
StoredSequence = tuple[np.ndarray, np.ndarray]  # Token ids, and which are targets.
RowNumbers = Sequence[int] | np.ndarray


class Feed:
    """Serves rows of one example each, or of several when packed, in a fresh order every epoch."""

    keeps_packed_rows = False  # Whether examples that came packed into a row stay in one.

    def __init__(self, sets: list[TokenisedSet], loader: Loader, seed: int, pad_id: int) -> None:
        dataset = self.dataset = loader.dataset
        self.sets, self._loader, self._pad_id = sets, loader, pad_id
        self.seed = seed if dataset.shuffle_seed is None else dataset.shuffle_seed
        self.picks = _mix(sets, [source.weight for source in dataset.mix], self.seed)
        self._set_starts = [0, *itertools.accumulate(map(len, self.picks))]
        chosen = list(zip(sets, self.picks, strict=True))
        self.lengths = np.concatenate([tokenised.lengths[picks] for tokenised, picks in chosen])
        self.longest = max(tokenised.longest for tokenised in sets)
        supervised = np.concatenate([tokenised.supervised[picks] for tokenised, picks in chosen])

        joined = np.concatenate([tokenised.joined[picks] for tokenised, picks in chosen])
        self.packed = dataset.packing_ratio not in (None, 1)
        row_of = np.arange(len(self.lengths))
        if self.packed:
            assert dataset.max_seq_len and dataset.packing_ratio
            row_of = pack(self.lengths, dataset.max_seq_len, dataset.packing_ratio)
        elif self.keeps_packed_rows and joined.any():
            self.packed, row_of = True, np.cumsum(~joined) - 1
        self._members = np.argsort(row_of, kind="stable")
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.row_lengths = np.bincount(row_of, self.lengths).astype(np.int64)
        self.row_supervised = np.bincount(row_of, supervised).astype(np.int64)
        self._order = (-1, np.arange(0))
        self.processor = sets[0].processor
        self.images: ImageWorkers | None = None
        if self.processor and any(tokenised.images.any() for tokenised in sets):
            self.images = ImageWorkers(self.processor, self._with_prompt)

    def __len__(self) -> int:
        return len(self.row_lengths)

    @property
    def reply_ends(self) -> list[int]:
        """Returns the ids of the tokens that end a reply here. Generation has to stop on each."""
        return sorted({token for tokenised in self.sets for token in tokenised.reply_ends})

    @property
    def is_legacy(self) -> bool:
        """Returns whether its rows were read by an earlier release's rules, for a run that resumes."""
        return self.sets[0].is_legacy

    def steps_per_epoch(self, batch_size: int) -> int:
        return len(self) // batch_size if self._loader.drop_last else math.ceil(len(self) / batch_size)

    def rows(self, step: int, batch_size: int) -> np.ndarray:
        """Returns the rows of a step, counted from 1, for all ranks together."""
        epoch, index = divmod(step - 1, self.steps_per_epoch(batch_size))
        if self._order[0] != epoch:
            order = np.arange(len(self))
            if self._loader.dataset.shuffle:
                # RandomState, because numpy promises that its stream never changes.
                np.random.RandomState([self.seed, epoch]).shuffle(order)
            self._order = (epoch, order)
        return self._order[1][index * batch_size : (index + 1) * batch_size]

    def place(self, example: int) -> tuple[TokenisedSet, int]:
        number = bisect.bisect_right(self._set_starts, example) - 1
        return self.sets[number], self.picks[number][example - self._set_starts[number]]

    def places(self, row: int) -> list[tuple[TokenisedSet, int]]:
        return list(map(self.place, self._members[self._bounds[row] : self._bounds[row + 1]]))

    def examples(self, row: int) -> list[StoredSequence]:
        return [tokenised.sequence(index) for tokenised, index in self.places(row)]

    def token_ids(self, row: int) -> list[np.ndarray]:
        """Returns the ids of each sequence that the model is trained on for this row."""
        return [ids for ids, _ in self.examples(row)]

    def row_sums(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns each row's sum of `measure` over the lengths of its sequences, which attend apart."""
        chosen = zip(self.sets, self.picks, strict=True)
        examples = np.concatenate([tokenised.example_sums(measure)[picks] for tokenised, picks in chosen])
        return np.add.reduceat(examples[self._members], self._bounds[:-1])

    def row_weights(self, rows: RowNumbers) -> np.ndarray:
        """Returns each row's number of the items that the loss is a mean over."""
        return self.row_supervised[np.asarray(rows, dtype=np.int64)]

    def collate(self, rows: RowNumbers) -> Batch:
        """Returns a batch, with each row's weight in `supervised`. No rows give one of weight 0."""
        weights = self.row_weights(rows) if len(rows) else np.zeros(1, dtype=np.int64)
        batch = self.pad([self.examples(row) for row in rows]) | self.name_images(rows)
        return batch | {"supervised": torch.from_numpy(weights)}

    def image_numbers(self, rows: RowNumbers, second: bool = False) -> Numbers:
        """Returns the number by which the workers know each row's first or second sequence.

        Rows with images are never packed, so a row is one example.
        """
        places = zip(rows, map(self.place, rows), strict=True)
        numbers = (2 * int(row) + second if x.images[n, int(second)] else NO_IMAGES for row, (x, n) in places)
        return tuple(numbers) or (NO_IMAGES,)

    def name_images(self, rows: RowNumbers, second: bool = False) -> Batch:
        """Returns what stands for the rows' images until `image_inputs` is asked for them.

        It has one number for each row, so it follows its row however a trainer cuts the batch.
        """
        return {"images": torch.tensor(self.image_numbers(rows, second))} if self.images else {}

    def scored_together(self, rows: RowNumbers) -> Numbers:
        """Returns the numbers of the sequences that the model gets for a microbatch of these rows."""
        return self.image_numbers(rows)

    def expect(self, microbatches: Iterable[RowNumbers]) -> None:
        """Has the images of these microbatches prepared, each a little before it is needed."""
        if self.images:
            self.images.expect(map(self.scored_together, microbatches))

    def image_inputs(self, batch: Batch, ids: torch.Tensor) -> Batch:
        """Returns the processor's tensors for the sequences that `batch` names, padded as `ids` are."""
        if not self.images:
            return {}
        named = on_host(*(batch[name] for name in ("images", "rejected_images") if name in batch))
        inputs = self.images.inputs(tuple(number for x in named for number in x.tolist()), ids)
        return {_IMAGE_INPUT + name: values for name, values in inputs.items()}

    def row_image_values(self, rows: RowNumbers) -> int:
        """Returns how many numbers the pixel values of these rows' images hold."""
        return sum(int(tokenised.image_values[index].sum()) for tokenised, index in map(self.place, rows))

    def _with_prompt(self, number: int) -> tuple[ImagePrompt, np.ndarray]:
        (tokenised, index), second = self.place(number // 2), bool(number % 2)
        return tokenised.image_prompt(index, second), tokenised.sequence(index, second)[0]

    def pad(self, contents: list[list[StoredSequence]]) -> Batch:
        """Returns right-padded tensors. No rows give one of two tokens, with which a rank keeps in step."""
        contents = contents or [[(np.full(2, self._pad_id), np.array([False, True]))]]
        shape = (len(contents), max(sum(len(ids) for ids, _ in row) for row in contents))
        batch = {
            "input_ids": np.full(shape, self._pad_id, dtype=np.int64),
            "attention_mask": np.zeros(shape, dtype=np.int64),
            "labels": np.full(shape, IGNORED, dtype=np.int64),
            "position_ids": np.zeros(shape, dtype=np.int64),
        }
        for index, row in enumerate(contents):
            start = 0
            for ids, targets in row:
                span = (index, slice(start, start + len(ids)))
                batch["input_ids"][span] = ids
                batch["attention_mask"][span] = 1
                batch["labels"][span] = np.where(targets, ids, IGNORED)
                batch["position_ids"][span] = np.arange(len(ids))
                start += len(ids)
        if not self.packed:
            del batch["position_ids"]
        return {name: torch.from_numpy(values) for name, values in batch.items()}


class NextTokenFeed(Feed):
    """This is the feed of the one objective whose loss can keep the examples of a row apart."""

    keeps_packed_rows = True


def processor_inputs(batch: Batch) -> Batch:
    """Returns the tensors that `image_inputs` added to a batch, by the names that the model takes."""
    return {name.removeprefix(_IMAGE_INPUT): x for name, x in batch.items() if name.startswith(_IMAGE_INPUT)}


def split_batch(batch: Batch, size: int) -> list[Batch]:
    """Returns microbatches, each only as wide as its longest row."""
    parts = []
    for start in range(0, len(batch["input_ids"]), size):
        rows = slice(start, start + size)
        widths = {name: int(x[rows].sum(1).max()) for name, x in batch.items() if "attention_mask" in name}
        part = {}
        for name, values in batch.items():
            width = widths["rejected_attention_mask" if name.startswith("rejected_") else "attention_mask"]
            part[name] = (values[rows, :width] if values.ndim > 1 else values[rows]).contiguous()
        parts.append(part)
    return parts


def _mix(sets: list[TokenisedSet], weights: list[float | None], seed: int) -> list[np.ndarray]:
    """Returns the examples of an epoch.

    Every one is in it; sets that fall short of their share are repeated.
    """
    shares = [weight for weight in weights if weight]
    if not shares:
        return [np.arange(len(tokenised)) for tokenised in sets]
    # The examples of a row that came packed count as one, and are repeated together.
    starts = [np.flatnonzero(~tokenised.joined) for tokenised in sets]
    scale = max(len(own) / share for own, share in zip(starts, shares, strict=True))
    picks = []
    for tokenised, own, share in zip(sets, starts, shares, strict=True):
        if share * scale > _MAX_REPEATS * len(own):
            raise RecipeError(
                f"the `mix` weights repeat {tokenised.name} over {_MAX_REPEATS:,} times an epoch. "
                "Lower its weight."
            )
        order = np.random.RandomState(seed).permutation(len(own))
        rows = np.sort(np.resize(order, round(share * scale)))
        sizes = np.diff(own, append=len(tokenised))[rows]
        picks.append(np.repeat(own[rows] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum()))
    return picks
