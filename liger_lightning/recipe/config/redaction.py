"""Keeps tokens, keys and passwords out of stored files and messages. A secret is known by its key."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
KeyPath = tuple[str, ...]

# These match a key in snake case, so `X-Api-Key` and `apiKey` are read as `x_api_key` and `api_key`.
_SECRET_KEY = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|authorization|cookie)s?(_|$)|connection_string|(^|_)auth$"
    r"|(^|_)(api|access|account|app|auth|client|license|private|shared|subscription|wandb|hf)_?key(_id)?$"
    r"|(^|_)(o?auth|access|api|bearer|hf|hub|hugging_?face|login|private|refresh|sas|security|session"
    r"|read|write|git(hub|lab)|wandb|mlflow|tracking|databricks)_?token$|^token$"
)
# Any other `..._key` or `..._token` is a secret too, but not in these sections, whose keys are the model's or
# the user's own. A tokenizer's may be pieces of its vocabulary.
_OWN_SECTIONS = ("config_overrides", "peft_config", "chat_template_kwargs", "variables")
_VOCABULARY_KEY = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|image|video|audio)_token")
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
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
_WORD = re.compile(r"[A-Za-z][a-z_]{,15}")
_SHORTEST_SECRET = 6
_MASK = "***"
_seen: set[str] = set()


def is_secret(path: KeyPath, value: object) -> bool:
    """Returns whether `value` is a secret, by the keys that lead to it."""
    if not path or value is None or isinstance(value, bool):
        return False
    key = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", path[-1]).lower()
    is_own = len(path) == 1 or any(section in path for section in _OWN_SECTIONS)
    if not key.endswith("token"):
        return bool(_SECRET_KEY.search(key)) or (f"_{key}".endswith("_key") and not is_own)
    if isinstance(value, str) and _LIKE_A_SPECIAL_TOKEN.fullmatch(value):
        return False
    if _SECRET_KEY.search(key) or (isinstance(value, str) and _HUB_TOKEN.fullmatch(value)):
        return True
    return isinstance(value, str) and not (is_own or "tokenizer" in path or _VOCABULARY_KEY.fullmatch(key))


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


def _masked(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return text


def scrub(text: str) -> str:
    """Returns a message with its secrets masked."""
    text = _ADDRESS_LOGIN.sub(f"{_MASK}@", _masked(text, _seen))
    return _HUB_TOKEN.sub(_MASK, _ADDRESS_SECRET.sub(_MASK, text))


def redact(tree: T, path: KeyPath = ()) -> T:
    """Returns a copy without secrets.

    They are left out, not masked, so that a rerun uses the stored login.
    """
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
        return _masked(text if bare == text else bare.rstrip("?&;"), _seen)
    if any(map(_PLACE_KEY.fullmatch, (*path, ".".join(path)))):
        return text
    if "loggers" in path:  # Nothing depends on a logger's notes and tags, so whatever may be a secret goes.
        return scrub(text)
    # A secret that is an ordinary word may stand in a template or a setting by chance.
    return _masked(text, (secret for secret in _seen if not _WORD.fullmatch(secret)))
