"""Results go to standard output, and all else to standard error. Text from a model or a file is only ever text."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from tilewright.driver import progress as bar

Progress = Callable[[str], None]  # reports the current step


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def note_warnings() -> None:
    """Shows each warning as one line, without the source that raised it."""
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned left, and the others right. Nothing is cut to fit the terminal."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        say("  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]).rstrip())


@contextlib.contextmanager
def progress(log_seconds: float = math.inf) -> Iterator[Progress]:
    """Shows the current step on a terminal, and leaves nothing behind. Elsewhere, it prints one every `log_seconds`."""
    if not bar.is_on_terminal():
        yield _occasional_note(log_seconds)
        return
    with bar.shown(at_once=True):
        yield lambda step: bar.report(printable(step))


def _occasional_note(seconds: float) -> Progress:
    last = time.monotonic()

    def log(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            note(text)

    return log


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
