"""Hashes rows, so that their copies are known in any file, layout and tokenizer."""

import hashlib

from ..chat.conversation import Conversation, Message
from ..formats import Example, Prompt, PromptResponse
from ..segments import Segments
from ..token_rows import TokenRow


def spelled(example: Example, is_legacy: bool) -> str:
    """Returns what an example says. A prompt and its response read as the same two turns would."""
    if isinstance(example, Prompt):
        return spelled(example.example, is_legacy)
    if isinstance(example, TokenRow):
        return " ".join(map(str, example.ids))
    if isinstance(example, Segments):
        return "".join(example.texts).strip()
    if is_legacy:
        if isinstance(example, Conversation):
            return repr(([sorted(message.items()) for message in example.messages], example.tools))
        return f"{example.prompt}\0{example.response}" if isinstance(example, PromptResponse) else example
    if isinstance(example, Conversation):
        parts = [*map(_spelled_turn, example.messages), *map(repr, example.tools)]
    else:
        parts = [example.question, example.response] if isinstance(example, PromptResponse) else [example]
    return "\n\n".join(part.strip() for part in parts)


def _spelled_turn(message: Message) -> str:
    calls = [repr(call["function"]) for call in message.get("tool_calls", ())]
    return "".join([message["content"], *calls])


def fingerprint(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
