"""The warnings of a compile. They are kept with its result, so that a cache hit can give them again."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_collected: ContextVar[list[str]] = ContextVar("collected")  # `catch_warnings` would mix up those of two threads


def warn(message: str) -> None:
    """Warns now, and on each cache hit of the compile that is under way."""
    _collected.get([]).append(message)
    warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Yields a list, which gets the message of each `warn` in the block."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)
