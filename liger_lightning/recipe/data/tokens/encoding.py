"""Turns examples into token ids, and marks the tokens that the loss is taken on."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...config.data import Dataset, Source
from ...errors import RecipeError
from ..cells import MAX_ROW_CHARACTERS, TOO_LONG
from ..chat.conversation import Conversation
from ..chat.encoder import ChatExample, ConversationEncoder
from ..chat.image_parts import refuse_spare_marks
from ..chat.template import end_tokens, without_end
from ..formats import Example, Prompt, PromptResponse
from ..images.expansion import ImageExpander
from ..images.files import ImageFile
from ..images.processor import RowProcessor
from ..notes import RowNotes, printable
from ..segments import Segments
from ..text_tokenizer import TextTokenizer, TokenSequence
from ..token_rows import TokenRow

_NO_TEMPLATE = "the chat template is not used; for a chat model, set `chat_template: true`"


class ImagesFound(RecipeError):
    """A row has images, and there is no processor. The message is the row's place."""


def _size(example: Example) -> int:
    if isinstance(example, Prompt):
        return _size(example.example)
    if isinstance(example, Conversation):
        return sum(len(message["content"]) for message in example.messages)
    if isinstance(example, PromptResponse):
        return len(example.prompt) + len(example.response)
    if isinstance(example, Segments):
        return sum(map(len, example.texts))
    return len(example if isinstance(example, str) else example.ids)


def _prompts(example: Example) -> list[str]:
    if isinstance(example, Conversation):
        return [message["content"] for message in example.messages if message["role"] != "assistant"]
    return [example.prompt] if isinstance(example, PromptResponse) else []


class ExampleEncoder:
    """With a `processor` it takes images too, and copies those that have no file into the folder `store`.

    `files` collects the images of the examples that it has yielded.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        dataset: Dataset,
        source: Source,
        notes: RowNotes,
        processor: RowProcessor | None,
        store: Path,
    ) -> None:
        self.words, self._dataset, self._source, self._notes = (
            TextTokenizer(tokenizer),
            dataset,
            source,
            notes,
        )
        self._chat: ConversationEncoder | None = None
        self._reply_ends: set[int] = set()
        self.processor, self.files = processor, list[ImageFile]()
        with_prompts = dataset.target_prompts == "all"
        self._expander = processor and ImageExpander(self.words, processor, store, with_prompts)

    @property
    def reply_ends(self) -> set[int]:
        return self._reply_ends | (self._chat.reply_ends if self._chat else set())

    @property
    def unreached(self) -> int:
        return self._chat.unreached if self._chat else 0

    @cached_property
    def _end_tokens(self) -> dict[str, int]:
        """Returns the tokens after which a text needs no further end, with their ids."""
        tokenizer = self.words.tokenizer
        tokens = (tokenizer.eos_token,) if self._notes.is_legacy else end_tokens(self.words)
        return {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}

    def _trimmed(self, text: str) -> str:
        """Returns the text without the line break that a template writes after its last end token."""
        is_closed = not self._notes.is_legacy and text.rstrip().endswith(tuple(self._end_tokens))
        return text.rstrip() if is_closed else text

    def _is_empty(self, text: str) -> bool:
        return not self._notes.is_legacy and not without_end(text, tuple(self._end_tokens)).strip()

    def encode(self, batch: list[tuple[str, Example]]) -> Iterator[list[TokenSequence]]:
        """Yields what each example becomes, in order."""
        for where, example in batch:
            if _size(example) > MAX_ROW_CHARACTERS:
                raise RecipeError(f"{where}: {TOO_LONG}")
            if isinstance(example, Conversation) and example.images and not self.processor:
                raise ImagesFound(printable(where))
        return (
            self._with_images(batch, self.processor.settings.workers)
            if self.processor
            else self._as_text(batch)
        )

    def _with_images(self, batch: list[tuple[str, Example]], workers: int) -> Iterator[list[TokenSequence]]:
        """Every conversation goes through the processor, in threads, since that may add a start token."""
        assert self._expander
        others = self._as_text([(where, x) for where, x in batch if not isinstance(x, Conversation)])
        jobs: dict[int, Future[tuple[list[TokenSequence], list[ImageFile]]]] = {}
        with ThreadPoolExecutor(workers) as pool:
            for number, (self._notes.where, example) in enumerate(batch):
                if isinstance(example, Conversation):
                    jobs[number] = pool.submit(self._expander.expand, example, self._conversation(example))
        for number, (self._notes.where, example) in enumerate(batch):
            with self._at_the_row():
                refuse_spare_marks(_prompts(example))
            if number in jobs:
                with self._at_the_row():
                    sequences, files = jobs[number].result()
                self.files += files
            else:
                sequences = next(others)
                with self._at_the_row():
                    self._expander.refuse_image_tokens([token for ids, _ in sequences for token in ids])
            yield sequences

    def _as_text(self, batch: list[tuple[str, Example]]) -> Iterator[list[TokenSequence]]:
        """Texts go to the tokenizer together, which is faster."""
        texts: list[str] = []
        for _, example in batch:
            if isinstance(example, PromptResponse):
                texts += [example.prompt, self._trimmed(example.response)]
            elif isinstance(example, str):
                texts.append(self._trimmed(example))
        pieces = iter(self.words.ids(texts))
        for self._notes.where, example in batch:
            if isinstance(example, Conversation):
                yield [found.sequence for found in self._conversation(example)]
                continue
            if isinstance(example, Prompt):
                ids = [*self._prompt(example.example), self.words.end]
                yield [(ids, np.arange(len(ids)) == len(ids) - 1)]
                continue
            if self._source.chat_template or self._source.chat_template_kwargs:
                self._notes.add("a row that is no conversation does not go through the chat template")
            elif isinstance(example, PromptResponse) and self.words.tokenizer.chat_template:
                self._notes.add(_NO_TEMPLATE)
            if isinstance(example, TokenRow):
                yield self._tokens(example)
            elif isinstance(example, Segments):
                yield [] if self._is_empty("".join(compress(*example))) else [self._segments(example)]
            elif isinstance(example, str):
                text = next(pieces)
                yield [] if self._is_empty(example) else [self._join([], text)]
            else:
                prompt, response = next(pieces), next(pieces)
                if not self.words.joins_plainly:
                    alone = response
                    response = self.words.continued(example.prompt, prompt, self._trimmed(example.response))
                    self._notes.corrected |= alone != response
                yield [] if self._is_empty(example.response) else [self._join(prompt, response)]

    def _prompt(self, example: PromptResponse | Conversation) -> list[int]:
        """Returns the tokens that the model is given before it writes the example's reply."""
        if isinstance(example, Conversation):
            with self._at_the_row():
                return self._chat_encoder().prompt(example)
        if self.words.tokenizer.chat_template:
            self._notes.add(_NO_TEMPLATE)
        return self._join(self.words.ids([example.prompt])[0], [])[0][:-1]

    def _tokens(self, tokens: TokenRow) -> list[TokenSequence]:
        if self._dataset.target_prompts == "all":
            self._notes.add("`target_prompts` is not used on rows of tokens, whose `labels` decide")
        if tokens.text and self._letters(tokens.ids) not in self._letters(self.words.ids([tokens.text])[0]):
            raise RecipeError(
                f"{printable(self._notes.where)}: `input_ids` mark what is learned, but in this tokenizer "
                "they do not spell `text`. Use the tokenizer that made them, remove `text` to train on them "
                "as they are, or train on all of the text with `columns: {text: text}`."
            )
        examples = tokens.examples()
        for ids, targets in examples:
            self._note_ends(ids, targets)
        return examples

    def _letters(self, ids: list[int]) -> str:
        """Returns what the tokens spell, without special tokens, spaces, or a character that is cut off."""
        return "".join(self.words.tokenizer.decode(ids, skip_special_tokens=True).split()).strip("\ufffd")

    def _segments(self, segments: Segments) -> TokenSequence:
        """Each segment gets tokens of its own. The end token is added only after one that is learned."""
        if self._dataset.target_prompts == "all":
            self._notes.add("`target_prompts` is not used on `segments`, whose labels decide")
        *earlier, last = segments.texts
        ids, learned, before = list[int](), list[bool](), ""
        for text, is_learned in zip([*earlier, self._trimmed(last)], segments.learned, strict=True):
            own = self.words.continued(before, ids, text)
            ids, learned, before = ids + own, learned + [is_learned] * len(own), before + text
        if ids[: len(prefix := self.words.prefix)] != prefix:
            ids, learned = prefix + ids, [False] * len(prefix) + learned
        if learned[-1] and ids[-1] not in self._end_tokens.values():
            ids, learned = [*ids, self.words.end], [*learned, True]
        self._note_ends(ids, targets := np.array(learned))
        return ids, targets

    def _note_ends(self, ids: list[int], targets: np.ndarray) -> None:
        run_ends = np.flatnonzero(targets & ~np.append(targets[1:], False))
        self._reply_ends |= {ids[n] for n in run_ends} & self.words.special_ids

    def _join(self, prompt: list[int], response: list[int]) -> TokenSequence:
        prefix, end = self.words.prefix, self.words.end
        if (prompt or response)[: len(prefix)] != prefix:
            prompt = prefix + prompt
        is_closed = bool(response) and response[-1] in self._end_tokens.values()
        ids = prompt + response + ([] if is_closed else [end])
        self._reply_ends.add(ids[-1])
        targets = np.ones(len(ids), dtype=bool)
        targets[: len(prompt)] = self._dataset.target_prompts == "all"
        return ids, targets

    def _conversation(self, conversation: Conversation) -> list[ChatExample]:
        with self._at_the_row():
            return self._chat_encoder().examples(conversation)

    def _chat_encoder(self) -> ConversationEncoder:
        options, takes_images = self._source.chat_template_kwargs or {}, self.processor is not None
        self._chat = self._chat or ConversationEncoder(
            self.words, self._dataset, options, self._notes, takes_images
        )
        return self._chat

    @contextlib.contextmanager
    def _at_the_row(self) -> Iterator[None]:
        try:
            yield
        except RecipeError as error:
            raise RecipeError(printable(f"{self._notes.where}: {error}")) from None
