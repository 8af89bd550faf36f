"""Puts the processor's tokens for each image into a conversation's tokens, whose targets keep their places.

The chat template writes a token or three for an image, and the replies are found in that text. The processor
then gets the text before the last reply, as it would at inference, and makes many tokens of each image.
"""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import RecipeError
from ..chat.conversation import Conversation
from ..chat.encoder import ChatExample
from ..chat.image_parts import IMAGE
from ..chat.template import shared_length
from ..text_tokenizer import TextTokenizer, TokenSequence
from .files import ImageFile, image_file
from .processor import ImagePrompt, RowProcessor, unsupported

# Beside an image, this many tokens of text may be cut in another way, since a processor adds line breaks.
_SEAM = 2


class ImageUse(NamedTuple):
    """Holds a sequence's images, and what they come to."""

    prompt: ImagePrompt
    tokens: int
    values: int  # The numbers in their pixel values.


class ImageSequence(TokenSequence):
    """This is a sequence with images. `shorter` gives the one that ends before its last image."""

    use: ImageUse
    shorter: Callable[[], TokenSequence]


def truncated(sequence: TokenSequence, limit: int) -> TokenSequence:
    """Returns the start of a sequence. An image that does not fit whole goes, with all from its turn on."""
    while isinstance(sequence, ImageSequence) and sequence.use.prompt.end > limit:
        sequence = sequence.shorter()
    start = sequence[0][:limit], sequence[1][:limit]
    if isinstance(sequence, ImageSequence):
        start = ImageSequence(start)
        start.use = sequence.use
    return start


def image_digests(sequence: TokenSequence) -> list[str]:
    return [file.digest for file in sequence.use.prompt.files] if isinstance(sequence, ImageSequence) else []


class ImageExpander:
    """Several threads may call it at once. `store` is a folder for the images that have no file."""

    def __init__(
        self, words: TextTokenizer, processor: RowProcessor, store: Path, with_prompts: bool
    ) -> None:
        self._words, self._processor, self._store = words, processor, store
        self._with_prompts = with_prompts  # Whether prompts are targets too.
        self._image_token = set[int]() if processor.image_token is None else {processor.image_token}

    def expand(
        self, conversation: Conversation, examples: list[ChatExample]
    ) -> tuple[list[TokenSequence], list[ImageFile]]:
        """Returns the examples' sequences, and the files of all the conversation's images."""
        settings = self._processor.settings
        files = [image_file(source, settings, self._store) for source in conversation.images]
        return [self._expanded(example, conversation, files) for example in examples], files

    def refuse_image_tokens(self, ids: list[int]) -> None:
        """Refuses a row of text that has the token into which the model would put an image."""
        for token in self._image_token.intersection(ids):
            raise self._stray(token)

    def _stray(self, token: int) -> RecipeError:
        return RecipeError(
            f"the text holds `{self._words.tokenizer.convert_ids_to_tokens(token)}`, which the model keeps "
            "for images. Remove it, or give the row its image."
        )

    def _expanded(
        self, example: ChatExample, conversation: Conversation, files: list[ImageFile]
    ) -> TokenSequence:
        (ids, targets), last = example.sequence, example.replies[-1]
        count = _images_before(last.turn, conversation)
        self._check_marks(example, count)
        prompt = ImagePrompt(example.text[: last.start], tuple(files[:count]))
        short, processed = self._words.ids([prompt.text])[0], self._processor([prompt])
        long, shared = processed.ids[0], shared_length(short, ids)
        places, end = _places(short, long, set(example.image_marks), self._words.control_ids)
        kept = len(long) - (len(short) - shared)  # The prompt's last token may run into the reply.
        is_lost = not self._with_prompts and targets[:shared][places[:shared] < 0].any()
        if is_lost or end >= kept or (count and not self._image_token.issubset(long)):
            raise RecipeError(
                "the processor's tokens do not fit the chat template's, or the model. Use the tokenizer, "
                "the template and the processor that came with the model."
            )
        for name, (types,) in processed.for_tokens.items():
            if types[end:].any():
                raise unsupported(name)
        moved = np.concatenate([np.zeros(kept, dtype=bool), targets[shared:]])
        moved[places[:shared][targets[:shared] & (places[:shared] >= 0)]] = True
        if not count:
            return long[:kept] + ids[shared:], moved
        sequence = ImageSequence((long[:kept] + ids[shared:], moved))
        tokens = sum(map((self._image_token or example.image_marks).__contains__, long))
        values = sum(x.numel() for x in processed.for_images.values() if x.is_floating_point())
        sequence.use = ImageUse(prompt._replace(end=end), tokens, values)
        sequence.shorter = lambda: self._without_last_image(example, conversation, files, count)
        return sequence

    def _without_last_image(
        self, example: ChatExample, conversation: Conversation, files: list[ImageFile], count: int
    ) -> TokenSequence:
        replies = [x for x in example.replies if _images_before(x.turn, conversation) < count]
        if not replies:
            return [], np.zeros(0, dtype=bool)
        length = int(np.searchsorted(self._words.ids_and_ends(example.text)[1], replies[-1].end, "right"))
        ids, targets = example.sequence
        earlier = example._replace(sequence=(ids[:length], targets[:length]), replies=replies)
        return self._expanded(earlier, conversation, files)

    def _check_marks(self, example: ChatExample, count: int) -> None:
        """Refuses an example whose tokens do not stand for exactly `count` images."""
        found, marks = Counter(example.sequence[0]), example.image_marks
        for token in {*marks, *self._image_token}:
            if found[token] > count * marks[token]:
                raise self._stray(token)
        if count and not (marks and all(found[token] == count * marks[token] for token in marks)):
            raise RecipeError(
                "the chat template leaves out an image. Put it in a user's turn, or give a template that "
                "writes it, in `tokenizer.kwargs.chat_template`."
            )


def _images_before(turn: int, conversation: Conversation) -> int:
    return sum(message["content"].count(IMAGE) for message in conversation.messages[:turn])


def _places(short: list[int], long: list[int], marks: set[int], controls: set[int]) -> tuple[np.ndarray, int]:
    """Returns where each token of `short` lies in `long`, or -1, and where the last image ends in `long`.

    `long` has other tokens in place of the `marks`. Each stretch of text between those is found by its
    middle, and followed from there in both directions.
    """
    # With a character for each token, `str` does the searching.
    text = "".join("\0" if token in marks else chr(token + 1) for token in short)
    within = "".join(chr(token + 1) for token in long)
    places, done = np.full(len(short), -1), 0
    for stretch in re.finditer("[^\0]+", text[: text.rfind("\0") + 1]):
        start, stop = stretch.span()
        whole = [n for n in range(start, stop) if short[n] in controls]  # No seam changes these.
        first, last = (whole[0], whole[-1] + 1) if whole else (start + _SEAM, stop - _SEAM)
        if first < last and (at := within.find(text[first:last], done)) >= 0:
            before = shared_length(text[start:first][::-1], within[done:at][::-1])
            after = shared_length(text[first:stop], within[at:])
            places[first - before : first + after] = np.arange(at - before, done := at + after)
    tail = shared_length(text[::-1], within[done:][::-1])
    places[len(short) - tail :] = np.arange(len(long) - tail, len(long))
    return places, len(long) - tail
