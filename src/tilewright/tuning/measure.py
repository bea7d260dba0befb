"""One trial, wherever it runs: its limits, its outcome, and its timing in a process that may be lost."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.runtime import _native
from tilewright.runtime.threads import Threads
from tilewright.tuning.building import Built
from tilewright.tuning.timing import Repeats, prepare, time_against
from tilewright.tuning.workers import Worker, WorkerError
from tilewright.tuning.workload import Workload

MAX_DEFAULT_BUILDERS = 16
REPEATING_SHARE = 1 / 3  # of the timeout; no round of timing starts later, so that the last can finish


def default_builders() -> int:
    return min(_native.usable_cores(), MAX_DEFAULT_BUILDERS)


@dataclass(frozen=True)
class Limits:
    builders: int = field(default_factory=default_builders)  # on the tuner's own machine
    build_timeout: float = 20.0
    timeout: float = 5.0
    repeat: int = 3
    min_repeat_ms: float = 5.0


@dataclass(frozen=True)
class Outcome:
    """Either two times, taken in turns so that drift affects both alike, or why there are none."""

    seconds: float | None = None
    baseline: float | None = None
    error: str | None = None
    lacks_baseline: bool = False  # so the fault is not the candidate's

    @staticmethod
    def without_baseline(error: WorkerError) -> Outcome:
        return Outcome(error=f"the baseline failed: {error}", lacks_baseline=True)

    @staticmethod
    def failure(step: str, error: WorkerError) -> Outcome:
        return Outcome(error=f"{step} failed: {error}")


def time_trial(
    workload: Workload, baseline: Built, candidate: Built, limits: Limits, timer: Worker, threads: Threads | None
) -> Outcome:
    baseline, candidate = replace(baseline, threads=threads), replace(candidate, threads=threads)
    try:  # each time, as the last candidate may have cost the process that had the data
        timer.submit(partial(prepare, workload, baseline), limits.build_timeout).result()
    except WorkerError as error:
        return Outcome.without_baseline(error)
    repeats = Repeats(
        count=limits.repeat, min_seconds=limits.min_repeat_ms / 1000, patience=limits.timeout * REPEATING_SHARE
    )
    try:
        return Outcome(
            *timer.submit(partial(time_against, workload, baseline, candidate, repeats), limits.timeout).result()
        )
    except WorkerError as error:
        return Outcome.failure("running", error)
