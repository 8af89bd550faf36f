"""Tokenises text that starts a sequence, and text that goes on from other text."""

import numpy as np
from transformers import PreTrainedTokenizerBase

TokenSequence = tuple[list[int], np.ndarray]  # Token ids, and which are targets.

# Text is tokenised behind one of these, so that it is not taken for a start. Few tokens hold them.
_ANCHORS = ("\n", "\u2603", "0")


class TextTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.end = tokenizer, tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder
        self.control_ids = {index for index, token in added.items() if token.content.strip()} | {self.end}
        self.controls = (tokenizer.eos_token, *(x.content for x in added.values() if x.content.strip()))
        self.special_ids = {*tokenizer.all_special_ids, *(index for index, x in added.items() if x.special)}
        self.specials = tuple(tokenizer.convert_ids_to_tokens(sorted(self.special_ids)))
        # This call also clears any padding or truncation that was stored with the tokenizer.
        framed, bare = tokenizer("a")["input_ids"], self.ids(["a"])[0]
        # What the tokenizer puts before any text: its start token, as a rule.
        self.prefix: list[int] = framed[: framed.index(bare[0])]
        # SentencePiece puts a space before every text that it is given, and may drop one at its end.
        line, lines, space, spaced = self.ids(["a\n", "a\na", " a", "a a"])
        self.joins_plainly = lines == line + bare and spaced == bare + space and space != bare

    def ids(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:
            # Half the time of `tokenizer(texts)`, which also works out offsets and masks.
            encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def ids_and_ends(self, text: str) -> tuple[list[int], np.ndarray]:
        """Returns the ids, and the place in `text` where each token ends."""
        encoding = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, np.maximum.accumulate([end for _, end in encoding.offsets])

    def continued(self, before: str, before_ids: list[int], text: str) -> list[int]:
        """Returns the tokens that spell `text` when they follow those of `before`."""
        if before and not self.joins_plainly:
            # After a token that is matched whole, some tokenizers start afresh, with another space.
            restarts = bool(before_ids) and before_ids[-1] in self.control_ids
            for anchor in _ANCHORS if restarts else (before, *_ANCHORS):
                head = before_ids if anchor is before else self.ids([anchor])[0]
                if (whole := self.ids([anchor + text])[0])[: len(head)] == head:
                    return whole[len(head) :]
        return self.ids([text])[0]
