"""A report says what a rewrite did, and what it left alone."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """It is the outcome of `apply`. It prints as a short table.

    Attributes:
        fused: How many modules each rewrite took. Leaves inside a fused block count too.
        skipped: The path of each module that was left alone, and why.
        backend: "triton" or "torch".
        notes: Anything else worth knowing, such as the choice that `recompute="auto"` made.
        ran: Like `fused`, but what really ran in the latest forward with gradients. Empty before the first.
    """

    fused: dict[str, int] = field(default_factory=dict)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    backend: str = "torch"
    notes: list[str] = field(default_factory=list)
    ran: dict[str, int] = field(default_factory=dict)
    _first_step = ""  # A trainer has printed this line.

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update({"ran": {}} | state)  # Earlier releases pickled none.

    def __str__(self) -> str:
        rows = [("fused", f"{name} x{count}") for name, count in self.fused.items()] or [("fused", "nothing")]
        rows = [("fused", ", ".join(text for _, text in rows))]
        alike = Counter(
            (re.sub(r"\.\d+\b", ".*", path) or "(model)", reason) for path, reason in self.skipped
        )
        for (path, reason), count in alike.items():
            rows.append(("skipped", f"{path}{f' x{count}' if count > 1 else ''}: {reason}"))
        rows += [("note", note) for note in self.notes]
        lines = [f"  {kind:<8} {text}" for kind, text in rows]
        return "\n".join([f"liger_lightning, on the {self.backend} back end", *lines])
