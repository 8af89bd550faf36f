"""Loads the processor of a model that takes images."""

import os
import re
from dataclasses import replace

import transformers
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from ..config.images import Images
from ..config.schema import Recipe
from ..data.images.processor import RowProcessor, call_settings
from ..errors import RecipeError, first_line, unknown_key
from . import hub, models

_CONFIGS = ("processor_config.json", "preprocessor_config.json")
_OPTIONAL_FILES = (*_CONFIGS, "video_preprocessor_config.json", "chat_template.json")
_PACKAGE = re.compile(r"pip install '?([\w.-]+)|requires the (\w+) library", re.IGNORECASE)


def takes_images(config: PretrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or hasattr(
        config, "vision_config"
    )


def load_processor(
    recipe: Recipe, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> RowProcessor:
    """Returns the processor, whose chat template the tokenizer gets unless the recipe names another."""
    settings = recipe.images or Images()
    source, options = _find(recipe)
    with models.errors_as("the model's processor", "Restore its files, or upgrade transformers."):
        try:
            processor = transformers.AutoProcessor.from_pretrained(source, **options)
        except ImportError as error:
            raise _lacks_a_package(error) from None
        if not hasattr(processor, "image_processor"):
            raise _no_processor(source)
    if settings.processor_kwargs:
        settings = replace(settings, processor_kwargs=_configure(processor, settings.processor_kwargs))
    if processor.chat_template and "chat_template" not in recipe.tokenizer.kwargs:
        tokenizer.chat_template = processor.chat_template
    processor.chat_template = tokenizer.chat_template
    return RowProcessor(processor, tokenizer, settings, getattr(config, "image_token_id", None))


def _find(recipe: Recipe) -> tuple[str, dict[str, object]]:
    """Returns where the processor is, beside the tokenizer or else the model, and the keywords to load it."""
    model, name = recipe.model, str(recipe.tokenizer.name)
    for source in filter(None, (name, model.pretrained_model_name_or_path)):
        options: dict[str, object] = {"token": model.use_auth_token}
        if source == model.pretrained_model_name_or_path and not os.path.isdir(source):
            options.update(models.hub_options(model))
        # transformers would go on without a file that the Hub failed to serve.
        found = {file for file in _OPTIONAL_FILES if hub.fetch(source, file, options)}
        if found.intersection(_CONFIGS):
            return source, options | {"trust_remote_code": model.trust_remote_code}
    raise _no_processor(model.pretrained_model_name_or_path or name)


def _configure(processor: transformers.ProcessorMixin, changes: dict[str, object]) -> dict[str, object]:
    """Builds the image processor again with other settings, so that an export has them too.

    Returns them in full: one edge of `size` leaves the other as it was.
    """
    images = processor.image_processor
    stored = images.to_dict()
    known = {*stored, *call_settings(images)}
    for key in changes.keys() - known:
        raise unknown_key(f"images.processor_kwargs.{key}", known)
    changes = {key: _completed(value, stored.get(key)) for key, value in changes.items()}
    with models.errors_as("images.processor_kwargs", "Mend the values."):
        processor.image_processor = type(images).from_dict(stored | changes)
    return changes


def _completed(given: object, stored: object) -> object:
    if isinstance(given, dict) and isinstance(stored, dict) and given.keys() <= stored.keys():
        return stored | given
    return given


def _no_processor(source: str) -> RecipeError:
    return RecipeError(
        f"the rows have images, and {source} has no processor for them. Save the model's there, with "
        "`AutoProcessor.from_pretrained(NAME).save_pretrained(FOLDER)`, or name it in `tokenizer.name`."
    )


def _lacks_a_package(error: ImportError) -> RecipeError:
    if not (found := _PACKAGE.search(str(error))):
        return RecipeError(f"the model's processor needs a package ({first_line(error)}). Install it.")
    package = (found[1] or found[2]).lower().rstrip(".")
    return RecipeError(
        f"the model's processor needs `{package}`, which is not installed. Run: pip install {package}"
    )
