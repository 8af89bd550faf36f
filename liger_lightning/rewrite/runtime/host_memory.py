"""Finds the host memory that this process can still take. A container or a Slurm job may limit it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: the folder, the files of the limit and the usage, and the prefix of totals.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available(root: Path = Path("/")) -> int:
    """Returns bytes. Cached files count as free, since the kernel gives them up."""
    return min([psutil.virtual_memory().available, *_room_in_groups(root)])


def _room_in_groups(root: Path) -> Iterator[int]:
    """A group is bound by those above it too. A container sees its own group as the topmost."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        mount, limit, usage, prefix = _VERSIONS[controller]
        for group in (path := Path(own.lstrip("/")), *path.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError, KeyError):  # It is hidden, or its limit is "max".
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(room + sum(int(counts[f"{prefix}{x}_file"]) for x in ("active", "inactive")), 0)
