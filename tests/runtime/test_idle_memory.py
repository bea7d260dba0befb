"""The memory of concurrent and of unusually large calls is given back, and a steady load allocates none."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from reference import parse

import tilewright as tw
from tilewright.runtime import idle
from tilewright.runtime.runner import Runner

# The sum needs all of `grown`, which is stored in a block of the session.
GROWING = "(float[n] x) => (float[n] y) <int64 axis = {0}> { grown = CumSum(x, axis)  y = Neg(grown) }"


class Load:
    """Makes calls that overlap as a test says, and knows the sessions that they have made."""

    def __init__(self):
        self.sessions, self.alive, self.made = idle.IdleSessions(), weakref.WeakSet(), 0

    def call(self, at_once=1):
        for entry in [self._entry() for _ in range(at_once)]:
            self.sessions.put(entry, is_oversized=False)

    def _entry(self):
        try:
            return self.sessions.entries.pop()
        except IndexError:
            self.made += 1
            self.alive.add(session := Load())  # any object will do
            return idle.IdleSession(session)


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(idle, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(idle.IdleSessions, "_start_timer", lambda _: None)


def test_single_calls_free_what_a_burst_left(stopped_clock):
    load = Load()
    load.call(at_once=8)
    assert len(load.alive) == 8
    for _ in range(idle.FIRST_SPARE_CALLS):
        load.call()
    assert (len(load.alive), load.made) == (1, 8)


def test_time_frees_what_a_burst_left(monkeypatch):
    monkeypatch.setattr(idle, "SPARE_SECONDS", 0.05)
    load = Load()
    load.call(at_once=8)
    load.sessions._timer.join(60)
    assert len(load.alive) == 1


@pytest.mark.parametrize("single_calls", [0, 100])
def test_bursts_that_keep_coming_stop_allocating(stopped_clock, single_calls):
    load, made = Load(), []
    for _ in range(20):
        load.call(at_once=40)
        for _ in range(single_calls):
            load.call()
        made.append(load.made)
    assert made[4] == made[-1]


def test_memory_that_grew_for_one_call_is_freed(stopped_clock, monkeypatch):
    made, new_session = [], Runner._new_session
    monkeypatch.setattr(Runner, "_new_session", lambda runner: made.append(1) or new_session(runner))
    model = tw.compile(parse(GROWING), threads=1)

    def sessions_after(*sizes):
        for size in sizes:
            assert model(np.ones(size, np.float32))[-1] == -size
        return len(made)

    assert sessions_after(1_000_000, *[400_000] * 20) == 1
    assert sessions_after(*[10] * 20) == 2
    assert sessions_after(*[1_000_000, *[10] * 20] * 5) == 2
