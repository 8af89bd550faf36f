"""Renders with a chat template, and finds its habits by rendering small conversations."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jinja2

from ...errors import RecipeError, first_line
from ..text_tokenizer import TextTokenizer
from .conversation import REASONING_FIELDS, Message
from .image_parts import IMAGE
from .tools import ToolObject

_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(generation|endgeneration)\s*([-+]?)%\}")
# Unicode keeps these two for a program's own use.
_OPENS, _CLOSES = "\ufdd0", "\ufdd1"

Span = tuple[int, int]


def tag(number: int) -> str:
    """Returns a word that no template writes, and that none changes."""
    return f"zq{number}qz"


def shared_length(*sequences: Sequence[str | int]) -> int:
    differing = (n for n, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences)))


QUESTION, _REPLY = {"role": "user", "content": tag(1)}, {"role": "assistant", "content": tag(2)}
_FUNCTION = {"name": "f", "arguments": {"k": tag(3)}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "123456789", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": tag(4), "name": "f", "tool_call_id": "123456789"}


class TemplateRefuses(RecipeError):
    """The template raised an error on a conversation."""


class ReplyEnding(NamedTuple):
    """A reply ends with a token of its own and `trailer` after it, or with the next turn's first token."""

    has_token: bool
    trailer: str = ""
    before_question: str = ""
    before_result: str = ""


class ChatTemplate:
    def __init__(
        self, words: TextTokenizer, source: str, options: dict[str, object], takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        # `controls` are the tokens that are matched whole: any of them may open or end a turn.
        tokenizer, controls, self._specials = words.tokenizer, words.controls, words.specials
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        for name in options.keys() & taken - {"documents"}:
            raise RecipeError(f"`chat_template_kwargs` cannot set `{name}`. Remove it.")
        self._tokenizer, self._source, self.options = tokenizer, source, options
        self.controls, self.eos = controls, tokenizer.eos_token
        self.control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self.has_marks = bool(_GENERATION_TAG.search(source))
        self._knows_developer = self.reads("developer")
        self.takes_parts = self._arguments_as_text = False
        # Take the first form of content, and of arguments, that the template writes as it should.
        if not self._writes([QUESTION, _REPLY], tag(1)):
            self.takes_parts = True
            self.takes_parts = self._writes([QUESTION, _REPLY], tag(1))
        if not self._writes([QUESTION, _CALL], tag(3)) or self._writes(
            [QUESTION, _CALL], repr(_FUNCTION["arguments"])
        ):
            self._arguments_as_text = True
            self._arguments_as_text = self._writes([QUESTION, _CALL], tag(3))

    def reads(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self._source))

    def render(
        self, messages: list[Message], tools: list[ToolObject], prompting: bool = False, source: str = ""
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [self._adapted(message) for message in messages],
                tools=tools or None,
                chat_template=source or self._source,
                add_generation_prompt=prompting,
                tokenize=False,
                **self.options,
            )
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {first_line(error)}"
            raise RecipeError(f"the chat template is not valid Jinja ({problem}). Mend it.") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            problem = f"the chat template refuses this conversation ({first_line(error)})"
            raise TemplateRefuses(f"{problem}. Mend or remove the row.") from None

    def marked(self, messages: list[Message], tools: list[ToolObject], text: str) -> list[Span]:
        """Returns the spans that `{% generation %}` blocks wrote of `text`, the rendering of `messages`."""
        pieces = re.split(f"[{_OPENS}{_CLOSES}]", self.render(messages, tools, source=self._with_brackets))
        if "".join(pieces) != text:
            return []
        spans, position = [], 0
        for number, piece in enumerate(pieces):
            if number % 2:
                spans.append((position, position + len(piece)))
            position += len(piece)
        return spans

    @cached_property
    def _with_brackets(self) -> str:
        """Returns the source, changed to write a character at each end of a block.

        White space stays as it was.
        """

        def bracket(found: re.Match[str]) -> str:
            before, name, after = found.groups()
            if name == "generation":
                return f"{{%{before} generation %}}{_OPENS}{{% if false %}}{{% endif {after}%}}"
            return f"{{%{before} if false %}}{{% endif %}}{_CLOSES}{{% endgeneration {after}%}}"

        return _GENERATION_TAG.sub(bracket, self._source)

    @cached_property
    def ending(self) -> ReplyEnding:
        text = self._tried([QUESTION, _REPLY])
        if tag(2) not in text:
            return ReplyEnding(has_token=True)
        opening, _, tail = text.rpartition(tag(2))
        tokens = list(self.control.finditer(tail))
        between = self.control.findall(opening.rpartition(tag(1))[2])
        asked = self.control.findall(self._tried([QUESTION]).rpartition(tag(1))[2])
        # Some templates close the whole text, or prompt for more, whoever spoke last. That is no reply's.
        for closing in (asked[shared_length(asked, between) :], asked[1:]):
            if 0 < len(closing) < len(tokens) and [x[0] for x in tokens[-len(closing) :]] == closing:
                tokens = tokens[: -len(closing)]
                break
        if tokens:
            stop = next((token for token in tokens if token[0] == self.eos), tokens[-1])
            return ReplyEnding(has_token=True, trailer=tail[stop.end() :])
        after_reply = self._tried([QUESTION, _REPLY, QUESTION]).rpartition(tag(2))[2].removeprefix(tail)
        called, answered = self._tried([QUESTION, _CALL]), self._tried([QUESTION, _CALL, _RESULT])
        after_call = answered[len(called) :] if called and answered.startswith(called) else ""
        return ReplyEnding(False, "", self._first_token(after_reply), self._first_token(after_call))

    @cached_property
    def end_tokens(self) -> tuple[str, ...]:
        """Returns the tokens that close a document, a last reply, an earlier one or a tool call."""
        found = []
        for messages, word in (([QUESTION, _REPLY], tag(2)), ([QUESTION, _CALL], tag(3))):
            _, is_written, tail = self._tried(messages).removesuffix(self.ending.trailer).rpartition(word)
            if is_written and self.ending.has_token:
                found += self.control.findall(tail)[-1:]
        _, is_written, seam = self._tried([QUESTION, _REPLY, QUESTION]).rpartition(tag(2))
        if is_written:
            found.append(self._first_token(seam).lstrip())
        return (self.eos, *_text_ends(self._specials), *(token for token in found if token in self._specials))

    @cached_property
    def image_marks(self) -> Counter[int]:
        """Returns the ids of the tokens that it writes for each image."""
        if not self._takes_images:
            return Counter()
        shown, plain = (
            Counter(self.control.findall(self._tried([question, _REPLY])))
            for question in (QUESTION | {"content": IMAGE + tag(1)}, QUESTION)
        )
        return Counter(self._tokenizer.convert_tokens_to_ids(list((shown - plain).elements())))

    @cached_property
    def after_history(self) -> str:
        """Returns what follows an earlier reply's end token when `QUESTION` is the last turn."""
        seam = self.render([QUESTION, _REPLY, QUESTION], [], prompting=True).rpartition(tag(2))[2]
        own = self._tried([QUESTION, _REPLY]).rpartition(tag(2))[2].removesuffix(self.ending.trailer)
        tokens = list(self.control.finditer(seam))[: max(len(self.control.findall(own)), 1)]
        return seam[tokens[-1].end() :] if tokens else seam

    def _first_token(self, text: str) -> str:
        found = self.control.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def _tried(self, messages: list[Message]) -> str:
        try:
            return self.render(messages, [])
        except TemplateRefuses:
            return ""

    def _writes(self, messages: list[Message], text: str) -> bool:
        return text in self._tried(messages)

    def _adapted(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if REASONING_FIELDS[0] in message:
            message |= dict.fromkeys(REASONING_FIELDS, message[REASONING_FIELDS[0]])
        if self._takes_images and IMAGE in message["content"]:
            pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
            message["content"] = [
                {"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces
            ]
        elif self.takes_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_quoted(call) for call in message["tool_calls"]]
        return message


def end_tokens(words: TextTokenizer) -> tuple[str, ...]:
    """Returns the tokens that close a text: the EOS token, and those of the chat template if there is one."""
    try:
        return ChatTemplate(words, words.tokenizer.get_chat_template(), {}).end_tokens
    except (ValueError, RecipeError):  # Plain text needs no template, so it may be absent or broken.
        return (words.tokenizer.eos_token, *_text_ends(words.specials))


def _text_ends(specials: Iterable[str]) -> Iterator[str]:
    """Yields the base model's end token, which a chat model keeps beside an EOS token of its own."""
    return filter(re.compile(r"<\|end_?of_?text\|>|</s>|<eos>").fullmatch, specials)


def without_end(text: str, tokens: tuple[str, ...]) -> str:
    """Returns the text without any of `tokens` that close it."""
    end = len(text.rstrip())
    if not text.endswith(tokens, 0, end):
        return text
    while token := next((token for token in tokens if text.endswith(token, 0, end)), None):
        kept = end = end - len(token)
        while end and text[end - 1].isspace():
            end -= 1
    return text[:kept]


def _quoted(call: ToolObject) -> ToolObject:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
