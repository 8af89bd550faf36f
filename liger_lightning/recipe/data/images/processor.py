"""Calls the model's own processor, and sorts what it returns."""

import copy
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ...config.images import Images
from ...errors import RecipeError, first_line
from .files import ImageFile, decode


class ImagePrompt(NamedTuple):
    """This is what the processor is given for a sequence: the text before its last reply, and the images."""

    text: str
    files: tuple[ImageFile, ...]
    end: int = 0  # The number of tokens up to the end of the last image.

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def from_bytes(cls, stored: bytes) -> "ImagePrompt":
        text, files, end = json.loads(stored)
        return cls(text, tuple(ImageFile(*file) for file in files), end)


class Processed(NamedTuple):
    """Holds each prompt's ids and other values for its tokens, and the tensors of all their images."""

    ids: list[list[int]]
    for_tokens: dict[str, list[Tensor]]
    for_images: dict[str, Tensor]


class RowProcessor:
    """Several threads may call it at once. `image_token` is the one that the model puts features in."""

    def __init__(
        self,
        processor: ProcessorMixin,
        tokenizer: PreTrainedTokenizerBase,
        settings: Images,
        image_token: int | None,
    ) -> None:
        self.processor, self.settings, self.image_token = processor, settings, image_token
        # A processor's own defaults outrank its image processor's settings, so each call is given these.
        taken = call_settings(processor.image_processor)
        self._asked = {key: value for key, value in settings.processor_kwargs.items() if key in taken}
        # A call that pads leaves its tokenizer set to pad. This one is set so now, and no thread changes it.
        own = processor.tokenizer = copy.deepcopy(tokenizer)
        own.pad_token = own.pad_token or own.eos_token
        with suppress(RecipeError):  # Some processors take no text alone.
            self([ImagePrompt("a", ())])

    @property
    def behaviour(self) -> list[object] | None:
        """Returns all that decides its tokens beside the tokenizer, or None if other code has a say."""
        parts = (self.processor, self.processor.image_processor)
        if not all(type(part).__module__.startswith("transformers.") for part in parts):
            return None
        limits = [self.settings.pixel_limit, self.settings.fetch_urls, self.image_token, version("pillow")]
        return [*limits, self._asked, *((type(part).__name__, part.to_json_string()) for part in parts)]

    def __call__(self, prompts: Sequence[ImagePrompt]) -> Processed:
        images = [[decode(file, self.settings.pixel_limit) for file in x.files] for x in prompts]
        # This is the rule of the processor's own `apply_chat_template`.
        start = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if start and prompts[0].text.startswith(start) else {}
        asked = {"images_kwargs": copy.deepcopy(self._asked)} if self._asked else {}
        try:
            given = self.processor(
                text=[prompt.text for prompt in prompts],
                images=images if any(images) else None,
                padding=True,
                return_tensors="pt",
                **options,
                **asked,
            )
        except Exception as error:  # Processors raise many types.
            raise RecipeError(
                f"the model's processor refuses it ({first_line(error)[:300].rstrip('.')}). "
                "Mend or remove the row, or see `images.processor_kwargs`."
            ) from None
        ids, real = given.pop("input_ids"), given.pop("attention_mask").bool()
        found = Processed([row[own].tolist() for row, own in zip(ids, real, strict=True)], {}, {})
        for name, values in given.items():
            if not isinstance(values, Tensor):
                raise unsupported(name)
            if name in self.processor.image_processor.model_input_names or values.shape[:2] != ids.shape:
                found.for_images[name] = values
            elif values.ndim == 2:
                found.for_tokens[name] = [row[own] for row, own in zip(values, real, strict=True)]
            else:
                raise unsupported(name)
        return found


def call_settings(image_processor: object) -> set[str]:
    """Returns the names of the settings that it takes in a call."""
    return set(getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ()))


def unsupported(name: str) -> RecipeError:
    return RecipeError(
        f"the model's processor gives `{name}`, which recipes cannot batch. Use a model that takes images "
        "as tokens among the text, or train this one in a script of your own."
    )
