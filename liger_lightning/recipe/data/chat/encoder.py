"""Turns a conversation into one example, or into several where one would not be exact."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...config.data import Dataset
from ...errors import RecipeError
from ..cells import as_text
from ..notes import RowNotes
from ..text_tokenizer import TextTokenizer, TokenSequence
from . import coverage
from .conversation import Conversation, is_empty
from .replies import Passage, Reply, ReplyLocator
from .template import ChatTemplate, Span, without_end
from .tools import tools_of

_MAX_REMEMBERED = 4096
# Enough of a prompt's end to tell its last token.
_SEAM_CHARACTERS = 64
_SCORED_IN_PART = (
    "the later replies of an answer are not scored, since the chat template rewrites the earlier ones "
    "once those follow"
)


class ChatExample(NamedTuple):
    """Holds a sequence with the text that it spells, its replies, and the template's tokens for an image."""

    sequence: TokenSequence
    text: str
    replies: list[Reply]
    image_marks: Counter[int]


class ConversationEncoder:
    """Turns conversations into tokens and targets.

    `reply_ends` are the tokens that ended replies. `unreached` counts targets left beyond the limit.
    """

    def __init__(
        self,
        words: TextTokenizer,
        dataset: Dataset,
        options: dict[str, object],
        notes: RowNotes,
        takes_images: bool = False,
    ) -> None:
        if not words.tokenizer.chat_template:
            raise RecipeError(
                "a conversation needs a chat template, and the tokenizer has none. Use the tokenizer "
                "of the model's chat version, or give one in `tokenizer.kwargs.chat_template`."
            )
        if not words.tokenizer.is_fast:
            raise RecipeError("a conversation needs a fast tokenizer. Use one that has a tokenizer.json.")
        self._words, self._dataset, self._options, self._notes = words, dataset, options, notes
        self._takes_images = takes_images
        self._templates: dict[str, ChatTemplate] = {}
        self._unwritten: dict[tuple[ChatTemplate, int], list[str]] = {}
        self.reply_ends: set[int] = set()
        self.unreached = 0

    def encode(self, conversation: Conversation) -> list[TokenSequence]:
        return [example.sequence for example in self.examples(conversation)]

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the tokens that ask for the conversation's last reply."""
        locator = self._locator(conversation)
        text = locator.template.render(conversation.messages[:-1], locator.tools, prompting=True)
        if not self.reply_ends:
            passage = locator.last_reply(conversation.messages)
            self.reply_ends.add(self._words.ids([passage.text[: passage.replies[-1].end]])[0][-1])
        return self._words.ids([as_text(text, "the conversation")])[0]

    def examples(self, conversation: Conversation) -> list[ChatExample]:
        dataset, notes = self._dataset, self._notes
        locator = self._locator(conversation)
        if not notes.is_legacy:
            conversation = self._without_own_ends(conversation, locator.template)
        replies = conversation.replies
        if not (learned := self._learned(conversation)):
            return []
        messages = conversation.messages[: max(learned) + 1]
        shape = (locator.template, coverage.shape_of(messages, learned, locator.tools))
        if shape not in self._unwritten:
            _make_room(self._unwritten)
            self._unwritten[shape] = coverage.unwritten(locator, messages, learned)
        for note in self._unwritten[shape]:
            notes.add(note)

        with_prompts = dataset.target_prompts == "all"
        turns = [n for n in replies if n < len(messages)] if with_prompts else sorted(learned)
        examples, done = [], 0
        for passage in locator.passages(messages, turns, learned):
            if learned.isdisjoint(reply.turn for reply in passage.replies):
                continue
            self._check(passage, conversation, learned, locator)
            if with_prompts:
                earlier = [n for n in replies if done <= n < passage.replies[0].turn]
                history = [locator.in_history(messages[: n + 1], passage.text) for n in earlier]
                if done:  # What comes before that reply's end has been learned.
                    history[0] = (0, history[0][1])
                parts: Iterable[tuple[TokenSequence, Reply]] = [self._all_but(passage, learned, history)]
            else:
                parts = self._replies(passage)
            for example, last in parts:
                held = [reply for reply in passage.replies if reply.turn <= last.turn]
                examples.append(ChatExample(example, passage.text, held, locator.template.image_marks))
                if conversation.is_scored and not notes.is_legacy:
                    if last.turn < max(learned):
                        notes.add(_SCORED_IN_PART)
                    return examples
                if dataset.overflow != "split" and _starts_beyond(example[1], dataset.max_seq_len or 0):
                    later = [messages[n]["content"] for n in sorted(learned) if n > last.turn]
                    self.unreached += sum(len(ids) + 1 for ids in self._words.ids(later))
                    return examples
            done = passage.replies[-1].turn
        if len(examples) > 1:
            notes.corrected = True
            notes.add(
                "a conversation is split into several examples, since the chat template's earlier turns "
                "differ from what the model is given or writes at the time"
            )
        return examples

    def _without_own_ends(self, conversation: Conversation, template: ChatTemplate) -> Conversation:
        """Returns it with no end token at the end of a reply's text, since the template writes one."""
        messages = list(conversation.messages)
        for number in conversation.replies:
            content = messages[number]["content"]
            if (bare := without_end(content, template.end_tokens)) != content:
                messages[number] = messages[number] | {"content": bare}
                self._notes.add("an end token at the end of a reply is left to the chat template to write")
        return dataclasses.replace(conversation, messages=messages)

    def _learned(self, conversation: Conversation) -> set[int]:
        """Returns the turns that are targets. A turn's own mark comes before `target_responses`."""
        notes, choice, marks = self._notes, self._dataset.target_responses, conversation.learned
        replies, messages = conversation.replies, conversation.messages
        start = {"all": 0, "last": replies[-1], None: conversation.answer_start}[choice]
        learned = {n for n in replies if marks[n] or (marks[n] is None and n >= start)}
        if conversation.is_scored and choice == "last" and len(learned) > 1:
            notes.add("`target_responses: last` is not used: an objective scores all of an answer's replies")
        if any(marks[n] is None and n < start for n in replies):
            which = "earlier replies" if choice else "replies that are part of the prompt"
            notes.add(f"{which} are not learned; `target_responses: all` would learn them")
        is_wanted = marks[0] or (marks[0] is None and not start)
        if is_wanted and messages[0]["role"] == "assistant" and self._dataset.target_prompts != "all":
            notes.add("a reply that opens a conversation answers no prompt, so it is not learned")
        if notes.is_legacy or not (empty := {n for n in learned if is_empty(messages[n])}):
            return learned
        notes.add("an empty reply is not learned")
        return set() if conversation.is_scored and min(learned) in empty else learned - empty

    def _locator(self, conversation: Conversation) -> ReplyLocator:
        options = self._options | conversation.options
        shared = options.pop("tools", None)
        tools = conversation.tools or (tools_of(shared, padded=False) if shared else [])
        key = json.dumps([bool(tools), options], sort_keys=True, default=str)
        if key not in self._templates:
            tokenizer = self._words.tokenizer
            try:
                source = tokenizer.get_chat_template(None, tools or None)
            except ValueError:
                raise RecipeError(
                    "the tokenizer has several chat templates, and none is called `default`. "
                    "Give one in `tokenizer.kwargs.chat_template`."
                ) from None
            _make_room(self._templates)
            self._templates[key] = ChatTemplate(self._words, source, options, self._takes_images)
            self._notes.corrected |= bool(options)
            self._notes.dated |= self._templates[key].reads("strftime_now")
        template = self._templates[key]
        for name in options:
            if not template.reads(name):
                self._notes.add(f"the chat template does not read `chat_template_kwargs.{name}`")
        return ReplyLocator(template, tools)

    def _check(
        self, passage: Passage, conversation: Conversation, learned: set[int], locator: ReplyLocator
    ) -> None:
        as_text(passage.text, "the conversation")
        for reply in passage.replies:
            if reply.turn in learned:
                written = passage.text[reply.start : reply.end]
                coverage.check_reply(conversation.messages[reply.turn], reply.turn, written, self._notes)
            if reply.is_reworded:
                self._notes.add(
                    "the chat template prompts for a reply with other text than it opens one with. The reply "
                    "is learned after the prompt, as it will be asked for; see `chat_template_kwargs`"
                )
        if not self._notes.corrected:
            template, ending = locator.template, locator.template.ending
            self._notes.corrected = (
                template.has_marks
                or template.takes_parts
                or self._notes.dated
                or not ending.has_token
                or bool(ending.trailer.strip())
                or not passage.text[: passage.replies[-1].end].endswith(self._words.specials)
                or any(reply.is_rebuilt for reply in passage.replies)
            )

    def _replies(self, passage: Passage) -> Iterator[tuple[TokenSequence, Reply]]:
        """Yields examples whose targets are the replies, each with the last reply that it holds."""
        words, text = self._words, passage.text
        ids, ends = words.ids_and_ends(text)
        targets = np.zeros(len(ids), dtype=bool)
        for reply in passage.replies:
            start = reply.start
            first = int(np.searchsorted(ends, start, "right"))
            is_off_edge = first > 0 and ends[first - 1] != start and reply.spans == [(start, reply.end)]
            seam = text[max(start - _SEAM_CHARACTERS, 0) : start]
            if is_off_edge and words.ids([seam])[0][-1:] != [ids[first - 1]]:
                # One token spans the prompt's end and the reply's start, and the model is never given that.
                self._notes.corrected = True
                prompt = words.ids([text[:start]])[0]
                answer = words.continued(text[:start], prompt, text[start : reply.end])
                own = np.arange(len(prompt) + len(answer)) >= len(prompt)
                own[:first] |= targets[:first][: len(own)]
                self.reply_ends.add(answer[-1])
                yield (prompt + answer, own), reply
                targets[:] = False
            else:
                self._mark(targets, ids, ends, reply)
        if targets.any():
            yield (ids, targets), passage.replies[-1]

    def _mark(self, targets: np.ndarray, ids: list[int], ends: np.ndarray, reply: Reply) -> None:
        for span in reply.spans:
            targets[_tokens(ends, *span)] = True
        self.reply_ends.add(ids[_tokens(ends, reply.start, reply.end)][-1])

    def _all_but(
        self, passage: Passage, learned: set[int], history: list[Span]
    ) -> tuple[TokenSequence, Reply]:
        """Returns an example whose targets are all but `history` and the replies that are not learned."""
        ids, ends = self._words.ids_and_ends(passage.text)
        targets = np.ones(len(ids), dtype=bool)
        for span in history:
            targets[_tokens(ends, *span)] = False
        self._notes.corrected |= bool(history)
        for reply in passage.replies:
            targets[_tokens(ends, reply.start, reply.end)] = False
            if reply.turn in learned:
                self._mark(targets, ids, ends, reply)
        return (ids, targets), passage.replies[-1]


def _tokens(ends: np.ndarray, start: int, end: int) -> slice:
    """Returns the tokens that hold these characters. Several tokens can end on one character."""
    last = max(np.searchsorted(ends, end, "right"), np.searchsorted(ends, end, "left") + 1)
    return slice(np.searchsorted(ends, start, "right"), last)


def _starts_beyond(targets: np.ndarray, limit: int) -> bool:
    """Returns whether the last reply starts past the limit, as every later one then would."""
    return len(targets) > limit and bool((targets[limit:] & ~targets[limit - 1 : -1]).any())


def _make_room(remembered: dict) -> None:
    if len(remembered) >= _MAX_REMEMBERED:
        remembered.clear()
