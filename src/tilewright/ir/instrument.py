"""Runs lists of passes, and lets a caller see how long each took and what it gave.

with recording(keep="inline") as record:
    build.executable()
print(record.table())
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class PassRecord:
    keep: str | None = None  # the pass whose outputs to keep
    outputs: list[tuple[str, Any]] = field(default_factory=list)  # each with the name of its kernel, if it has one
    seconds: dict[str, float] = field(default_factory=dict)  # by pass, without the passes that ran inside it
    runs: Counter[str] = field(default_factory=Counter)
    kernel: str = ""  # the one that is being compiled

    def table(self) -> str:
        total = sum(self.seconds.values())
        lines = [f"{'pass':28} {'runs':>5} {'seconds':>8} {'share':>6}"]
        for name, seconds in self.seconds.items():
            lines.append(f"{name:28} {self.runs[name]:5} {seconds:8.3f} {seconds / total:6.1%}")
        return "\n".join([*lines, f"{'total':28} {self.runs.total():5} {total:8.3f}"])


_record: ContextVar[PassRecord | None] = ContextVar("record", default=None)


@contextlib.contextmanager
def recording(keep: str | None = None) -> Iterator[PassRecord]:
    record = PassRecord(keep)
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


@contextlib.contextmanager
def for_kernel(name: str) -> Iterator[None]:
    """Labels the outputs of the passes that run inside."""
    record = _record.get() or PassRecord()
    record.kernel = name
    try:
        yield
    finally:
        record.kernel = ""


def run_pass(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a pass, which is known by the name of its function."""
    record = _record.get()
    if record is None:
        return function(*arguments)
    name = (function.func if isinstance(function, functools.partial) else function).__name__.lstrip("_")
    record.seconds.setdefault(name, 0.0)
    start, counted = time.perf_counter(), sum(record.seconds.values())
    result = function(*arguments)
    inner_seconds = sum(record.seconds.values()) - counted
    record.seconds[name] += time.perf_counter() - start - inner_seconds
    record.runs[name] += 1
    if name == record.keep:
        record.outputs.append((record.kernel, result))
    return result


def run_in_order(passes: Iterable[Callable[[T], T]], value: T) -> T:
    for function in passes:
        value = run_pass(function, value)
    return value
