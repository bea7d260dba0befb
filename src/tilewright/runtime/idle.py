"""Keeps the memory of finished calls for the next ones, and frees what has not been needed for a while.

A *session* is the memory of one call at a time. It is *spare* if it is idle and another would be taken first, or if it
is far larger than its last call needed. `interface.c` follows the same rule for exported models, but has no timer.
The memory of dropped results is kept for the same time, by `runtime.c`.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

# A spare session is freed after this many seconds. All are freed sooner if one stays spare for a number of calls. That
# number grows each time, so a load that keeps needing the memory again soon stops paying to allocate it.
SPARE_SECONDS = 1.0
FIRST_SPARE_CALLS = 16
SPARE_CALLS_GROWTH = 4


class _Moment(NamedTuple):
    seconds: float
    calls: int


@dataclass(eq=False, slots=True)
class IdleSession:
    session: Any
    is_oversized: bool = False
    spare_since: _Moment | None = None


class IdleSessions:
    """A stack that threads share without a lock, as each operation on a list is atomic.

    A call pops its entry from `entries`, and `put` takes it back. Where nothing is spare, appending it does the same.
    """

    def __init__(self) -> None:
        self.entries: list[IdleSession] = []
        self._calls = 0  # that ended while some session was spare
        self._spare_calls = FIRST_SPARE_CALLS
        self._timer: threading.Thread | None = None

    def put(self, entry: IdleSession, is_oversized: bool) -> None:
        """Takes back a session whose call has ended."""
        entry.is_oversized = is_oversized
        if not is_oversized:
            entry.spare_since = None
        self.entries.append(entry)
        if is_oversized or len(self.entries) > 1:
            self._calls += 1
            if self.free_expired():
                self._start_timer()

    def free_expired(self) -> bool:
        """Frees the sessions that have been spare for too long, and returns whether any spare one is left."""
        now, spare = _Moment(time.monotonic(), self._calls), self.entries.copy()
        if spare and not spare[-1].is_oversized:
            spare.pop()
        expired = []
        for entry in spare:
            since = entry.spare_since = entry.spare_since or now
            if now.calls - since.calls >= self._spare_calls:
                self._spare_calls *= SPARE_CALLS_GROWTH
                expired = spare
                break
            if now.seconds - since.seconds >= SPARE_SECONDS:
                expired.append(entry)
        for entry in expired:
            with contextlib.suppress(ValueError):  # a call has just taken it
                self.entries.remove(entry)
        return len(expired) < len(spare)

    def _start_timer(self) -> None:
        """A thread frees the spare sessions if no more calls come, and then ends."""
        if self._timer is not None and self._timer.is_alive():
            return
        self._timer = timer = threading.Thread(
            target=_free_later, args=(weakref.ref(self),), name="tilewright idle memory", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # the process can start no thread, so later calls must do it
            timer.start()


def _free_later(reference: weakref.ref[IdleSessions]) -> None:
    is_any_left = True
    while is_any_left:
        time.sleep(SPARE_SECONDS)
        sessions = reference()
        is_any_left = sessions is not None and sessions.free_expired()
        del sessions  # so that the model may go while this sleeps
