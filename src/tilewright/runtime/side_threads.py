"""Shares work that releases the GIL, such as copying arrays, among a few short-lived threads."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from tilewright.runtime import _native

Item = TypeVar("Item")


def on_threads(function: Callable[[Item], object], items: Iterable[Item], most_threads: int) -> None:
    """The caller takes part. So unlike an executor, it works where no thread can start, as when Python is exiting."""
    waiting = deque(items)
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                function(item)
            except BaseException as failure:
                failures.append(failure)

    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(min(most_threads, _native.usable_cores()) - 1):
            (helper := threading.Thread(target=work, name="tilewright")).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
