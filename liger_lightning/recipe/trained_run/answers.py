"""Asks a model the prompts of evaluation rows, and compares its answers with the rows' own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import tqdm
from transformers import PreTrainedTokenizerBase

from ..data.feed import Batch, Feed, processor_inputs
from ..data.images.workers import NO_IMAGES
from ..generation import generate_replies
from ..model.models import LanguageModel
from ..plan import position_limit

_SPARE_TOKENS = 16  # An answer that is longer than the row's by more than this is wrong, so it is cut off.
_BATCH_ROWS, _BATCH_TOKENS = 16, 16384


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    answer: list[int]  # It lacks the token that ends it.
    row: int
    has_images: bool
    most_tokens: int  # A reply is cut off there.

    def room(self, positions: int) -> int:
        """Returns how many tokens a reply may take. A model with 0 positions has no limit."""
        return min(self.most_tokens, positions - len(self.prompt)) if positions else self.most_tokens


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut_off: bool
    matches: bool


def spell(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def choose_questions(
    feed: Feed, rows: np.ndarray, ends: Collection[int], count: int, max_new_tokens: int | None
) -> list[Question]:
    """Returns the last replies of up to `count` examples, spread evenly over those that have one."""
    if feed.dataset.target_prompts == "all":  # Nothing then tells a prompt's tokens from its reply's.
        return []
    found = []
    for row, (tokenised, index) in ((int(x), place) for x in rows for place in feed.places(x)):
        ids, targets = tokenised.sequence(index)
        learned = np.flatnonzero(targets)
        start, end = learned[np.diff(learned, prepend=-2) > 1][-1], learned[-1]
        is_desirable = not len(tokenised.desirable) or tokenised.desirable[index]
        # Plain text has no prompt, and a reply that was truncated has no end.
        if start > 1 and ids[end] in ends and is_desirable:
            found.append((ids[:start], ids[start:end], row))
    places = np.linspace(0, len(found), min(count, len(found)), endpoint=False).astype(int)
    return [
        Question(
            prompt.tolist(),
            answer.tolist(),
            row,
            bool(feed.images) and feed.image_numbers([row]) != (NO_IMAGES,),
            max_new_tokens or len(answer) + _SPARE_TOKENS,
        )
        for prompt, answer, row in (found[place] for place in places)
    ]


def ask(
    model: LanguageModel,
    feed: Feed,
    questions: list[Question],
    tokenizer: PreTrainedTokenizerBase,
    ends: Collection[int],
    shows_progress: bool,
) -> list[Answer]:
    """Returns the greedy answers. One matches if it has ended, with the row's text but for outer spaces."""
    positions, answers = position_limit(model.config)[1], {}
    batches = list(_batches(questions, positions))
    for batch in tqdm.tqdm(batches, "Answers", disable=not shows_progress, delay=1, leave=False):
        rooms = [questions[number].room(positions) for number in batch]
        prompts = [questions[number].prompt for number in batch]
        images = _image_inputs(feed, questions[batch[0]], model.device)
        replies = generate_replies(model, prompts, ends, max(rooms), image_inputs=images)
        for number, room, reply in zip(batch, rooms, replies, strict=True):
            text, is_cut_off = spell(tokenizer, reply[:room]).strip(), len(reply) >= room
            matches = not is_cut_off and text == spell(tokenizer, questions[number].answer).strip()
            answers[number] = Answer(text, is_cut_off, matches)
    return [answers[number] for number in range(len(questions))]


def _image_inputs(feed: Feed, question: Question, device: torch.device) -> Batch:
    if not question.has_images:
        return {}
    ids = torch.tensor([question.prompt], device=device)
    return processor_inputs(feed.image_inputs(feed.name_images([question.row]), ids))


def _batches(questions: list[Question], positions: int) -> Iterator[list[int]]:
    """Yields the numbers of questions with answers of like lengths, which fit the model together.

    One with images goes alone.
    """
    batch: list[int] = []
    for number in sorted(range(len(questions)), key=lambda number: questions[number].room(positions)):
        width = max(len(questions[x].prompt) for x in (*batch, number)) + questions[number].room(positions)
        is_full = len(batch) == _BATCH_ROWS or width * (len(batch) + 1) > _BATCH_TOKENS
        has_images = any(questions[x].has_images for x in (*batch, number))
        if batch and (is_full or has_images or 0 < positions < width):
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch
