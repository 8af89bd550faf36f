"""Implements `liger-lightning chat`, which answers each line of its input in the format that was trained."""

import io
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from ..data import preview
from ..data.chat.conversation import Message
from ..data.chat.template import ChatTemplate
from ..data.chat.tools import tools_of
from ..data.formats import PromptResponse, answered
from ..data.notes import RowNotes, printable
from ..data.text_tokenizer import TextTokenizer
from ..errors import RecipeError
from ..generation import generate_replies
from ..objectives.objective_model import ObjectiveModel
from ..plan import position_limit
from .answers import spell
from .stored_run import RunRequest, StoredRun

Encoder = Callable[[list[Message]], list[int]]  # It gives the prompt for the reply that follows the turns.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.
_TEMPLATE_KEY = "train_loader.dataset.chat_template"


@dataclass(frozen=True)
class ChatOptions:
    system: str | None
    max_new_tokens: int
    temperature: float


def chat(request: RunRequest, options: ChatOptions) -> None:
    run = StoredRun(request, compares=False)
    with run.explaining():
        plan = None
        if not run.saved.is_export:
            run.require_data()
            plan = run.plan()
        tokenizer = plan.tokenizer if plan else run.tokenizer()
        encode, ends = _encoder(run, tokenizer, options.system), run.end_tokens(tokenizer, plan)
        module = (run.load_checkpoint(plan) if plan else run.load_export()).module.eval()
        model = module.model if isinstance(module, ObjectiveModel) else module
        positions, turns = position_limit(model.config)[1], list[Message]()
        # Building a model sets the seed, so every chat would draw the same replies.
        torch.manual_seed(run.recipe.seed if "seed" in run.typed else secrets.randbits(63))
        _tell(f"Model: {run.saved.path}")
        for line in _lines():
            if not line.strip():
                turns = []
                continue
            turns.append({"role": "user", "content": line})
            prompt = _fitting_prompt(encode, turns, positions, options.max_new_tokens)
            room = min(options.max_new_tokens, positions - len(prompt) if positions else sys.maxsize)
            printer = _Printer(tokenizer)
            with run.placement.autocast():
                (reply,) = generate_replies(model, [prompt], ends, room, options.temperature, printer.add)
            printer.finish()
            if len(reply) == room:
                limit = "--max-new-tokens" if room == options.max_new_tokens else "the model's positions"
                _tell(f"Notice: the reply was cut off after {room:,} tokens, by {limit}")
            turns.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})


def _tell(text: str) -> None:
    """Prints what is no reply, so that a pipe gets the replies alone."""
    print(printable(text), file=sys.stderr, flush=True)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if is_typed := sys.stdin.isatty():
        _tell("An empty line starts a new conversation, and Ctrl-D ends the chat.")
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.removeprefix("\ufeff").rstrip("\r\n")


def _encoder(run: StoredRun, tokenizer: PreTrainedTokenizerBase, system: str | None) -> Encoder:
    """Returns what formats prompts as the run's first set was formatted."""
    words, source = TextTokenizer(tokenizer), run.recipe.train_loader.dataset.sources[0]
    row = {} if source.chat_template else _first_row(run)
    if source.chat_template and not tokenizer.chat_template:
        raise RecipeError(f"the tokenizer has no chat template. Add {_TEMPLATE_KEY}=false")
    is_plain = not source.chat_template and preview.has_prompt(row) and not preview.is_conversation(row)
    if tokenizer.chat_template and not is_plain:
        options = dict(source.chat_template_kwargs or {})
        tools = tools_of(shared, padded=False) if (shared := options.pop("tools", None)) else []
        template = ChatTemplate(words, tokenizer.get_chat_template(None, tools or None), options)
        opening: list[Message] = [{"role": "system", "content": system}] if system is not None else []
        return lambda turns: words.ids([template.render([*opening, *turns], tools, prompting=True)])[0]
    _tell("Notice: prompts go through no chat template, so each line is answered alone")
    layout = ("instruction", "output") if "instruction" in row else ("prompt", "response")

    def encode(turns: list[Message]) -> list[int]:
        pair = answered(turns[-1]["content"], "?", layout, {"system": system}, False, RowNotes())
        assert isinstance(pair, PromptResponse)
        ids = words.ids([pair.prompt])[0]
        return ids if ids[: len(words.prefix)] == words.prefix else words.prefix + ids

    return encode


def _first_row(run: StoredRun) -> dict[str, object]:
    """Returns the run's first row. If it is gone, a row that stands for what the command line says."""
    recipe = run.recipe
    try:
        if run.folder:
            return preview.first_row(
                recipe.train_loader.dataset.sources[0], run.consent.code_folder, recipe.seed
            )
    except RecipeError:
        pass
    if _TEMPLATE_KEY in run.typed:
        return {"prompt": ""}
    _tell(
        "Notice: the training rows are not at hand, so the tokenizer's chat template is used if it has one. "
        f"For bare prompts, add {_TEMPLATE_KEY}=false"
    )
    return {}


def _fitting_prompt(encode: Encoder, turns: list[Message], positions: int, reply_tokens: int) -> list[int]:
    """Returns the prompt, and removes the earliest of `turns` while they leave the reply too little room."""
    prompt, room = encode(turns), min(reply_tokens, positions // 2)
    while 0 < positions < len(prompt) + room and len(turns) > 1:
        del turns[:2]
        earlier, prompt = prompt, encode(turns)
        if prompt != earlier:
            _tell("Notice: the model is out of positions, so the earliest exchange is forgotten")
    if 0 < positions <= len(prompt):
        raise RecipeError(
            f"the message has {len(prompt):,} tokens, and the model {positions:,} positions. Shorten it."
        )
    return prompt


class _Printer:
    """Prints a reply as its tokens come. A character may take several of them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._ids, self._printed = tokenizer, list[int](), 0

    def add(self, token: int) -> None:
        self._ids.append(token)
        self._print(spell(self._tokenizer, self._ids).rstrip("\ufffd"))

    def finish(self) -> None:
        self._print(spell(self._tokenizer, self._ids))
        print(flush=True)

    def _print(self, text: str) -> None:
        text = text.lstrip()
        print(_CONTROL.sub(lambda found: printable(found[0]), text[self._printed :]), end="", flush=True)
        self._printed = max(self._printed, len(text))
