"""Finds where replies lie in a template's text.

A model is given the turns before a reply, rendered with the generation prompt. It is asked for what the
template adds to those for the reply, up to the token that stops generation. Replies share a passage where
that text is the same as in the longer conversation.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import RecipeError
from .conversation import REASONING_FIELDS, Message
from .template import QUESTION, ChatTemplate, Span, shared_length, tag
from .tools import ToolObject

# Replies are found this many at a time, behind the opening turns alone, which keeps the cost linear.
_WINDOW = 6
_OTHER_REPLY = {"role": "assistant", "content": tag(0).upper()}


class Reply(NamedTuple):
    turn: int
    start: int
    end: int
    spans: list[Span]  # All of it, or what the template marks.
    is_rebuilt: bool  # Its passage is not the text that the template writes of the same turns.
    is_reworded: bool  # The template opens it in another way than it prompts for it.

    def moved(self, turn: int, by: int) -> "Reply":
        spans = [(start + by, end + by) for start, end in self.spans]
        return self._replace(turn=turn, start=self.start + by, end=self.end + by, spans=spans)


class Passage(NamedTuple):
    """This is the text of one example, which ends with its last reply."""

    text: str
    replies: list[Reply]

    def leads_to(self, later: "Passage") -> bool:
        end = self.replies[-1].end
        return later.replies[0].start >= end and later.text.startswith(self.text[:end])


@dataclass
class ReplyLocator:
    template: ChatTemplate
    tools: list[ToolObject]

    def passages(self, messages: list[Message], turns: list[int], learned: set[int]) -> Iterator[Passage]:
        """Yields the fewest passages that hold the replies at `turns`, each as the model writes it."""
        if len(turns) > _WINDOW and (whole := self._by_windows(messages, turns, learned)):
            return iter([whole])
        return self._one_by_one(messages, turns, learned)

    def _one_by_one(self, messages: list[Message], turns: list[int], learned: set[int]) -> Iterator[Passage]:
        passage = None
        for turn in turns:
            later = self.last_reply(messages[: turn + 1], turn in learned)
            if passage and passage.leads_to(later):
                later = Passage(later.text, passage.replies + later.replies)
            elif passage:
                yield passage
            passage = later
        assert passage
        yield passage

    def _by_windows(self, messages: list[Message], turns: list[int], learned: set[int]) -> Passage | None:
        """Returns one passage, if every window reads as its stretch of the whole conversation does."""
        whole, found = self.last_reply(messages[: turns[-1] + 1]), list[Reply]()
        every = [
            n for n, message in enumerate(messages[: turns[-1] + 1]) if n and message["role"] == "assistant"
        ]
        # Each window starts with the last reply of the one before, which gives it its place.
        for first in range(0, len(every) - 1, _WINDOW - 1):
            window = every[first : first + _WINDOW]
            cut = window[0] - every[0]
            shorter = messages[: every[0]] + messages[window[0] : window[-1] + 1]
            try:
                local = [turn - cut for turn in window]
                part = next(
                    self._one_by_one(shorter, local, {turn - cut for turn in window if turn in learned})
                )
            except RecipeError:  # The whole conversation may do, and its errors name the right turn.
                return None
            here, there = (part.replies[0].end, found[-1].end) if found else (0, 0)
            stretch = part.text[here : part.replies[-1].end]
            if len(part.replies) < len(window) or not whole.text.startswith(stretch, there):
                return None
            fresh = part.replies[1:] if found else part.replies
            found += [reply.moved(reply.turn + cut, there - here) for reply in fresh]
        asked = set(turns)
        found = [reply for reply in found if reply.turn in asked]
        return Passage(whole.text, found) if found[-1].spans == whole.replies[0].spans else None

    def last_reply(self, messages: list[Message], is_learned: bool = True) -> Passage:
        given = self.template.render(messages[:-1], self.tools, prompting=True)
        text = written = self.template.render(messages, self.tools)
        is_reworded = False
        if not text.startswith(given):
            reply, is_reworded = self._reply_alone(messages)
            text = given + reply
        marks = self.template.marked(messages, self.tools, written) if self.template.has_marks else []
        if text is not written:
            shift = len(text) - len(written)
            marks = [(max(start + shift, len(given)), end + shift) for start, end in marks]
        text, stop, end = self._with_stop(text, len(given), "tool_calls" in messages[-1], is_learned)
        spans = [(a, min(b, end)) for a, b in marks if a < min(b, end) and b > len(given)]
        if not spans:
            spans = [(len(given), end)]
        elif spans[-1][1] >= stop:
            spans[-1] = (spans[-1][0], end)
        else:  # The marks leave out the token that ends the reply.
            spans.append((stop, end))
        return Passage(text, [Reply(len(messages) - 1, len(given), end, spans, text != written, is_reworded)])

    def in_history(self, messages: list[Message], text: str) -> Span:
        """Returns where the last of `messages` lies in a longer text, which may have rewritten it."""
        for later in ([], [QUESTION]):
            written, other = (
                self.template.render([*messages[:-1], reply, *later], self.tools, prompting=bool(later))
                for reply in (messages[-1], _OTHER_REPLY)
            )
            start = len(_whole_tags(written[: shared_length(written, other)]))
            if later:
                end = len(written.removesuffix(self.template.after_history))
            else:
                end = self._with_stop(written, start, "tool_calls" in messages[-1], is_learned=False)[2]
            if text.startswith(written[:end]):
                return start, end
        raise RecipeError(
            "the chat template moves earlier turns, so their prompts cannot be told from their replies. "
            "Set `target_prompts: none`."
        )

    def _reply_alone(self, messages: list[Message]) -> tuple[str, bool]:
        """Returns the reply's text, for a template that rewrites the turns before it once it is there."""
        *earlier, asked, reply = messages
        earlier.append(asked | {"content": asked["content"] + tag(0)})
        texts = [
            self.template.render(earlier, self.tools, prompting=True),
            self.template.render([*earlier, reply], self.tools),
            self.template.render([*earlier, _OTHER_REPLY], self.tools),
        ]
        if not all(tag(0) in text for text in texts):
            raise left_out(f"turn {len(earlier)} ({asked['role']})")
        prompted, answered, plain = seams = [text.rpartition(tag(0))[2] for text in texts]
        if answered.startswith(prompted):
            return answered[len(prompted) :], False
        if plain.startswith(prompted) and (REASONING_FIELDS[0] in reply or "tool_calls" not in reply):
            raise RecipeError(
                f"turn {len(messages)} cannot follow the chat template's prompt, which ends with "
                f"{prompted[-40:]!r}. If it has reasoning, turn that on in `chat_template_kwargs` "
                "(often `enable_thinking: true`), or take it out of the rows."
            )
        return answered[len(_whole_tags(prompted[: shared_length(*seams)])) :], True

    def _with_stop(self, text: str, start: int, has_calls: bool, is_learned: bool) -> tuple[str, int, int]:
        """Returns the text, with a token that stops generation if it had none, and where that token lies."""
        template, ending = self.template, self.template.ending
        reply = text[start:].removesuffix(ending.trailer).rstrip()
        stops = template.controls if ending.has_token else (template.eos,)
        if reply.endswith(stops):
            end = start + len(reply)
            return text, end - max(len(stop) for stop in stops if reply.endswith(stop)), end
        if ending.has_token and ending.trailer.strip():
            # What follows the token varies, as a turn's number does.
            tokens = list(template.control.finditer(text, start))
            if len(tokens) > (later := len(template.control.findall(ending.trailer))):
                return text, *tokens[-1 - later].span()
        if following := ending.before_result if has_calls else ending.before_question:
            return text + following, len(text), len(text) + len(following)
        if not is_learned:
            return text, start + len(reply), start + len(reply)
        return text + template.eos, len(text), len(text) + len(template.eos)


def _whole_tags(shared: str) -> str:
    """Returns the text without a tag that is cut short: <think> and </think> only start alike."""
    return re.sub(r"<[^<>]{0,40}$", "", shared)


def left_out(part: str) -> RecipeError:
    return RecipeError(
        f"the chat template leaves out {part}. Give a template that writes it, in "
        "`tokenizer.kwargs.chat_template`, or take it out of the rows."
    )
