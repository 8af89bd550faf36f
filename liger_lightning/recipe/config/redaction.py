"""Keeps tokens, keys and passwords out of stored files and messages. A secret is known by its key."""

import re
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")
KeyPath = tuple[str, ...]

# These match a key in snake case, so `X-Api-Key` and `apiKey` are read as `x_api_key` and `api_key`.
_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|connection_string"
    r"|(^|_)(auth|pwd|pass)$"
    r"|(^|_)(api|access|account|app|auth|client|license|private|shared|subscription|wandb|hf)_?key(_id)?$"
    r"|(^|_)(o?auth|access|api|bearer|hf|hub|hugging_?face|login|private|refresh|sas|security|session"
    r"|read|write|git(hub|lab)|wandb|mlflow|tracking|databricks)_?token$|^token$"
)
# Any other `..._token` is a secret too, but in these sections, where it may be a piece of the vocabulary.
_VOCABULARY_SECTIONS = ("tokenizer", "config_overrides", "chat_template_kwargs", "variables")
_VOCABULARY_KEY = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|image|video|audio)_token")
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
# In these sections a bare `key` is a login.
_LOGIN_SECTIONS = ("storage_options", "loggers")
# These keys name files and repositories. Their text stays, whatever secret it looks like.
_PLACE_KEY = re.compile(
    r"run_name|hf_name|pretrained_model_name_or_path|teacher|data_files|.*_(dir|folder|path)|tokenizer\.name"
)

_HUB_TOKEN = re.compile(r"(?<![\w/])hf_[A-Za-z0-9]{34}(?![\w/.]\w)")
_ADDRESS = re.compile(r"\S+://\S+")
_ADDRESS_LOGIN = re.compile(r"(?<=://)([^/\s:]+:(?!\d+/)[^\s?#]+|[^/\s?#]+)@")
_ADDRESS_SECRET = re.compile(
    r"(?<=[?&;])[\w-]*(?:token|key|sig|signature|secret|password|pwd|credential)=([^&;\s]+)[&;]?",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 6
_MASK = "***"
_seen: set[str] = set()


def is_secret(path: KeyPath, value: object) -> bool:
    """Whether `value` is a secret, by the keys that lead to it."""
    if not path or value is None or isinstance(value, bool):
        return False
    key = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", path[-1]).lower()
    if not key.endswith("token"):
        return bool(_SECRET_KEY.search(key)) or (key == "key" and any(x in path for x in _LOGIN_SECTIONS))
    if isinstance(value, str) and _LIKE_A_SPECIAL_TOKEN.fullmatch(value):
        return False
    if _SECRET_KEY.search(key) or (isinstance(value, str) and _HUB_TOKEN.fullmatch(value)):
        return True
    may_be_vocabulary = len(path) == 1 or any(x in path for x in _VOCABULARY_SECTIONS)
    return isinstance(value, str) and not (may_be_vocabulary or _VOCABULARY_KEY.fullmatch(key))


def remember_secrets(tree: object, path: KeyPath = ()) -> None:
    """Notes the secrets in `tree`, so that they are found wherever else a reference has put them."""
    _seen.update(text for text in _secrets(tree, path, False) if len(text) >= _SHORTEST_SECRET)


def _secrets(tree: object, path: KeyPath, is_inside_one: bool) -> Iterator[str]:
    is_inside_one = is_inside_one or is_secret(path, tree)
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from _secrets(value, (*path, str(name)), is_inside_one)
    elif isinstance(tree, list):
        for value in tree:
            yield from _secrets(value, path, is_inside_one)
    elif isinstance(tree, str) and is_inside_one:
        yield from (tree, *tree.split()[-1:])  # The second is the token in `Bearer TOKEN`.
    elif isinstance(tree, str) and _ADDRESS.fullmatch(tree):
        yield from (login.partition(":")[2] for login in _ADDRESS_LOGIN.findall(tree))


def _masked(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return text


def scrub(text: str) -> str:
    """A message with its secrets masked."""
    text = _ADDRESS_LOGIN.sub(f"{_MASK}@", _masked(text))
    return _HUB_TOKEN.sub(_MASK, _ADDRESS_SECRET.sub(_MASK, text))


def redact(tree: T, path: KeyPath = ()) -> T:
    """A copy without secrets. They are left out, not masked, so that a rerun uses the stored login."""
    copy: object = tree
    if isinstance(tree, dict):
        paths = {key: (*path, str(key)) for key in tree}
        copy = {key: redact(x, paths[key]) for key, x in tree.items() if not is_secret(paths[key], x)}
    elif isinstance(tree, list):
        copy = [redact(value, path) for value in tree]
    elif isinstance(tree, str):
        copy = _redacted_text(tree, path)
    return copy  # type: ignore[return-value]


def _redacted_text(text: str, path: KeyPath) -> str:
    if _ADDRESS.fullmatch(text):
        bare = _ADDRESS_SECRET.sub("", _ADDRESS_LOGIN.sub("", text))
        return _masked(text if bare == text else bare.rstrip("?&;"))
    if any(map(_PLACE_KEY.fullmatch, (*path, ".".join(path)))):
        return text
    # A logger's notes and tags are free text that nothing depends on, so whatever may be a secret goes.
    return scrub(text) if "loggers" in path else _masked(text)
