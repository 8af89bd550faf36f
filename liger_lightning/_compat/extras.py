"""Builds the command that adds an extra. The project is on no index, so it names this copy's source."""

import json
import shlex
from contextlib import suppress
from importlib import metadata


def install_command(extra: str) -> str:
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("liger-lightning").read_text("direct_url.json") or "")
        url, vcs = origin["url"], origin.get("vcs_info")
        if origin.get("dir_info", {}).get("editable"):
            return f"pip install -e {shlex.quote(f'{url}[{extra}]'.removeprefix('file://'))}"
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        return f"pip install {shlex.quote(f'liger-lightning[{extra}] @ {url}')}"
    return f"pip install '.[{extra}]' (in the checkout)"
