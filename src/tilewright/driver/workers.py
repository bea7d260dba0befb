"""Shares pure work among forked copies of this process, as Python and llvmlite each run one thread at a time.

A plain fork imports nothing and runs nothing of the user's program again. So unlike `multiprocessing`, it needs no main
guard, and works in a notebook and in a daemon process. Whatever a worker fails to do is done here instead, which also
raises any error as usual. Only Linux forks safely, so elsewhere all the work is done here.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn, TypeVar

from tilewright.errors import InputError
from tilewright.runtime import _native

Item = TypeVar("Item")

MAX_WORKERS = 16  # by default, as each takes memory and time to start
TRIAL_SECONDS = 0.03  # of work done here first, which shows how long the rest would take
MIN_SECONDS_TO_SHARE = 0.15
_FIRST_OTHER_DESCRIPTOR = 3  # after the standard streams


def on_every_core(function: Callable[[Item], bytes], items: Sequence[Item]) -> Iterator[tuple[Item, bytes]]:
    """Yields each item with its result, in any order. The items should come with the quickest first."""
    waiting = deque(range(len(items)))
    most_workers, start = _most_workers(), time.perf_counter()
    while waiting and not (most_workers > 1 and _repays_workers(start, len(items), len(waiting))):
        item = items[waiting.popleft()]
        yield item, function(item)
    undone = set(waiting)
    for position, result in _from_workers(lambda n: function(items[n]), waiting, min(most_workers, len(waiting))):
        undone.remove(position)
        yield items[position], result
    for position in sorted(undone):
        yield items[position], function(items[position])


def _most_workers() -> int:
    given = os.environ.get("TILEWRIGHT_BUILD_PROCESSES", "").strip() or str(min(_native.usable_cores(), MAX_WORKERS))
    if not given.isdecimal() or int(given) < 1:
        raise InputError(f"TILEWRIGHT_BUILD_PROCESSES must be a whole number from 1 up, but is {given!r}")
    return int(given) if sys.platform == "linux" else 1


def _repays_workers(start: float, total: int, left: int) -> bool:
    elapsed = time.perf_counter() - start
    if left < 2 or left == total or elapsed < TRIAL_SECONDS:
        return False
    return elapsed / (total - left) * left >= MIN_SECONDS_TO_SHARE


def _from_workers(function: Callable[[int], bytes], waiting: deque[int], count: int) -> Iterator[tuple[int, bytes]]:
    """Hands out the slowest items first, so that the workers end together."""
    busy: dict[Connection, int] = {}

    def assign(connection: Connection) -> None:
        if waiting:
            position = waiting.pop()
            connection.send(position)
            busy[connection] = position

    with contextlib.ExitStack() as workers:
        for _ in range(count):
            with contextlib.suppress(OSError):  # as when the system allows no more processes
                assign(workers.enter_context(_worker(function)))
        while busy:
            ready = wait(list(busy))
            for connection in [connection for connection in busy if connection in ready]:
                position = busy.pop(connection)
                try:
                    result = connection.recv_bytes()
                    assign(connection)
                except (EOFError, OSError):  # the worker has ended
                    continue
                yield position, result


@contextlib.contextmanager
def _worker(function: Callable[[int], bytes]) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with ours:
        # Python warns of a fork beside other threads, which `runtime/forking.py` makes safe for the compiler's code.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning, __name__)
        # A worker keeps all signals blocked, so that it never runs one of the program's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        process = None
        try:
            try:
                process = os.fork()
                if process == 0:
                    _serve(function, theirs)
            finally:
                theirs.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            yield ours
        finally:
            if process:
                with contextlib.suppress(ProcessLookupError, ChildProcessError):  # a server may reap every child
                    os.kill(process, signal.SIGKILL)
                    os.waitpid(process, 0)


def _serve(function: Callable[[int], bytes], connection: Connection) -> NoReturn:
    """Answers until the parent goes or something fails. It runs no finaliser, and holds no file of the program's."""
    try:
        gc.freeze()
        os.closerange(_FIRST_OTHER_DESCRIPTOR, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        while True:
            connection.send_bytes(function(connection.recv()))
    finally:
        os._exit(0)
