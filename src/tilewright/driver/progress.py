"""Shows how far a long compile has got, on a terminal. Anywhere else it is silent."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.2


@dataclass
class _Status:
    now: tuple[str, int, int | None] = ("starting", 0, None)  # the arguments of `report`, replaced as a whole


_status: ContextVar[_Status | None] = ContextVar("status", default=None)
_screen = threading.Lock()  # for one bar at a time; nothing waits for it, so a fork cannot hang on it


def report(stage: str, done: int = 0, total: int | None = None) -> None:
    """Says what is under way. It costs next to nothing."""
    if status := _status.get():
        status.now = stage, done, total


@contextlib.contextmanager
def shown(*, at_once: bool = False) -> Iterator[None]:
    """Draws a bar of what is reported in the block, if that takes long, and erases it at the end."""
    if _status.get() or not is_on_terminal():
        yield
        return
    status, has_ended = _Status(), threading.Event()
    delay = REFRESH_SECONDS if at_once else DELAY_SECONDS
    drawing = threading.Thread(target=_draw, args=(status, has_ended, delay), name="tilewright progress", daemon=True)
    token = _status.set(status)
    drawing.start()
    try:
        yield
    finally:
        _status.reset(token)
        has_ended.set()
        drawing.join()


def is_on_terminal() -> bool:
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


def _draw(status: _Status, has_ended: threading.Event, delay: float) -> None:
    start = time.monotonic()
    if has_ended.wait(delay):
        return
    from rich.console import Console  # which most compiles never need
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[note]}")
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    while not _screen.acquire(blocking=False):
        if has_ended.wait(REFRESH_SECONDS):
            return
    with contextlib.ExitStack() as stack:
        stack.callback(_screen.release)
        stack.enter_context(bar)
        while True:
            stage, done, total = status.now
            count = "" if total is None else f"{done}/{total}  "
            task = bar.add_task(stage, total=total, completed=done, note=f"{count}{time.monotonic() - start:.0f} s")
            if has_ended.wait(REFRESH_SECONDS):
                return
            bar.remove_task(task)
