"""Runs the processor on the microbatches that come next, in threads, while the model works on this one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ...._compat.transfers import send
from ...errors import RecipeError
from .processor import ImagePrompt, Processed, RowProcessor

NO_IMAGES = -1
Numbers = tuple[int, ...]  # A microbatch's sequences, each as a feed numbers it, or as NO_IMAGES.


class ImageWorkers:
    """Makes what a model takes beside a microbatch's tokens. `look_up` gives a sequence's prompt and ids.

    Pillow, numpy, torch and the tokenizer all release the GIL, so threads do, and nothing is pickled.
    """

    def __init__(
        self, processor: RowProcessor, look_up: Callable[[int], tuple[ImagePrompt, np.ndarray]]
    ) -> None:
        self._processor, self._look_up = processor, look_up
        self._pool = ThreadPoolExecutor(processor.settings.workers, "liger-images")
        self._device = torch.device("cpu")  # The latest microbatch went there.
        self._coming: Iterator[Numbers] = iter(())
        self._started: deque[tuple[Numbers, Future[Processed]]] = deque()

    def expect(self, microbatches: Iterable[Numbers]) -> None:
        """Says which microbatches will be asked for, in order. That decides only how soon they are ready."""
        self._coming = iter(microbatches)
        self._started.clear()
        self._start_more()

    def inputs(self, numbers: Numbers, like: Tensor) -> dict[str, Tensor]:
        """Returns the inputs for these sequences, whose padded ids are `like` this, on the same device."""
        self._device = like.device
        # A rank whose rows have run out asks for an empty microbatch, which was not expected.
        if self._started and self._started[0][0] == numbers:
            _, future = self._started.popleft()
            self._start_more()
            processed = future.result()
        else:
            processed = self._process(numbers)
        inputs, rows = dict(processed.for_images), [n for n, x in enumerate(numbers) if x != NO_IMAGES]
        for name, values in processed.for_tokens.items():
            inputs[name] = torch.zeros(like.shape, dtype=values[0].dtype)
            for row, own in zip(rows, values, strict=True):
                inputs[name][row, : len(own)] = own[: like.shape[1]]
        return {name: send(values, like.device) for name, values in inputs.items()}

    def _start_more(self) -> None:
        room = self._processor.settings.workers + 1 - len(self._started)
        for numbers in itertools.islice(self._coming, room):
            self._started.append((numbers, self._pool.submit(self._process, numbers)))

    def _process(self, numbers: Numbers) -> Processed:
        """Calls the processor on all the images at once, so that it joins and pads them in its own way."""
        if not (stored := [self._look_up(number) for number in numbers if number != NO_IMAGES]):
            return Processed([], {}, {})
        processed = self._processor([prompt for prompt, _ in stored])
        for (prompt, ids), found in zip(stored, processed.ids, strict=True):
            if found[: prompt.end] != ids[: prompt.end].tolist():
                raise RecipeError(
                    f"the processor gives {prompt.files[0].name} other tokens than it did when the row was "
                    "alone. Set `device_train_microbatch_size: 1`, and turn off any of its random choices."
                )
        if (device := self._device).type == "cuda":
            with torch.cuda.device(device):  # This copy would take the training thread milliseconds.
                processed.for_images.update(
                    {name: x.pin_memory() for name, x in processed.for_images.items()}
                )
        return processed
