"""Fetches a repository's files, and tells one that it lacks from one that the Hub failed to serve."""

import os
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from transformers.utils import CHAT_TEMPLATE_DIR, list_repo_templates

from ..errors import RecipeError, first_line

_OPTIONS = ("token", "revision", "cache_dir", "local_files_only")
_TOKENIZER_FILES = (
    *("config.json", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_WRONG_NAME = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)


class HubOutage(RecipeError):
    """The Hub did not say whether it has a file, even after its client had tried again."""


def fetch(source: str, name: str, options: Mapping[str, Any]) -> Path | None:
    """Returns a file of a folder or a Hub repository, or None if there is no such file.

    `options` are the keywords of `from_pretrained`.
    """
    if subfolder := options.get("subfolder"):
        name = f"{subfolder}/{name}"
    if os.path.exists(source):
        return path if (path := Path(source, name)).is_file() else None
    try:
        return Path(hf_hub_download(source, name, **{x: options[x] for x in _OPTIONS if x in options}))
    except errors.LocalEntryNotFoundError as error:
        # The cache remembers which files a repository lacked.
        known = try_to_load_from_cache(source, name, options.get("cache_dir"), options.get("revision"))
        # A mirror answers 404 without the header by which the Hub's client knows a missing file.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        is_offline = constants.HF_HUB_OFFLINE or options.get("local_files_only")
        if known is not None or status == HTTPStatus.NOT_FOUND or is_offline:
            return None
        problem = first_line(error.__cause__ or error)
    except errors.EntryNotFoundError:
        return None
    except _WRONG_NAME:
        raise
    except Exception as error:  # The client's errors have no common class.
        problem = first_line(error)
    raise HubOutage(
        f"{name} of {source} could not be fetched from the Hub ({problem}). Check the name, the network and "
        "`hf auth login`, then try again. If the model is all in the cache, set HF_HUB_OFFLINE=1."
    )


def fetch_tokenizer(source: str, options: Mapping[str, Any]) -> None:
    """Puts a tokenizer's optional files in the cache. transformers goes on without any that it cannot get."""
    if os.path.exists(source):
        return
    for name in _TOKENIZER_FILES:
        fetch(source, name, options)
    keywords = {"local_files_only": constants.HF_HUB_OFFLINE} | {
        x: options[x] for x in _OPTIONS if x in options
    }
    for template in list_repo_templates(source, **keywords):
        fetch(source, f"{CHAT_TEMPLATE_DIR}/{template.removesuffix('.jinja')}.jinja", options)
