"""Through this hook, `verify` compares each rewritten part with the original while a forward runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from torch import nn


class Audit(Protocol):
    """An audit compares a rewritten part with the original, on the input that it was just given."""

    def __call__(
        self,
        modules: Sequence[nn.Module],
        ours: Callable[..., object],
        theirs: Callable[..., object],
        /,
        *inputs: object,
    ) -> None:
        """Raises an error if the two functions differ on `inputs`. `modules` own their weights."""


current_audit: ContextVar[Audit | None] = ContextVar("audit", default=None)


@contextmanager
def auditing(audit: Audit | None) -> Iterator[None]:
    token = current_audit.set(audit)
    try:
        yield
    finally:
        current_audit.reset(token)
