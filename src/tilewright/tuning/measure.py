"""Measures schedules on this machine: a batch is built in parallel, and then timed while the builders are idle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from tilewright.errors import ResourceError
from tilewright.runtime import _native
from tilewright.runtime.threads import Threads
from tilewright.schedule.calls import Step
from tilewright.target import Target, why_not_runnable
from tilewright.tuning.building import Built, build
from tilewright.tuning.timing import Repeats, prepare, time_against
from tilewright.tuning.workers import Worker, WorkerError, call_all
from tilewright.tuning.workload import Workload

MAX_DEFAULT_BUILDERS = 16


@dataclass(frozen=True)
class Outcome:
    """Either two times, taken in turns so that drift affects both alike, or why there are none."""

    seconds: float | None = None
    baseline: float | None = None
    error: str | None = None
    lacks_baseline: bool = False  # so the fault is not the candidate's


def require_runnable(target: Target) -> None:
    if reason := why_not_runnable(target.triple, target.isa, target.extensions):
        raise ResourceError(f"cannot time a kernel here: {reason}")


class Bench:
    def __init__(
        self,
        target: Target,
        *,
        threads: Threads | None = None,
        builders: int | None = None,
        build_timeout: float = 20.0,
        timeout: float = 5.0,
        repeat: int = 3,
        min_repeat_ms: float = 5.0,
    ) -> None:
        require_runnable(target)
        self._target, self._build_timeout, self._timeout = target, build_timeout, timeout
        self._threads = threads
        self._repeats = Repeats(repeat, min_repeat_ms / 1000, timeout / 3)
        count = builders or min(_native.usable_cores(), MAX_DEFAULT_BUILDERS)
        self._builders = [Worker(build.__module__) for _ in range(count)]
        self._timer = Worker(time_against.__module__)
        self._baselines: dict[Workload, tuple[list[Step], Built]] = {}  # the latest of each

    def __enter__(self) -> Self:
        for worker in (*self._builders, self._timer):
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (*self._builders, self._timer):
            worker.stop()

    def measure(
        self, workload: Workload, baseline: Sequence[Step], candidates: Sequence[Sequence[Step]]
    ) -> Iterator[Outcome]:
        """One outcome for each candidate, in order, as each is timed."""
        incumbent, *challengers = self._build(workload, list(baseline), candidates)
        for challenger in challengers:
            if isinstance(incumbent, Built):
                try:  # each time, as the last candidate may have cost the process that had the data
                    self._timer.submit(partial(prepare, workload, incumbent), self._build_timeout).result()
                except WorkerError as error:
                    incumbent = error
            if isinstance(incumbent, WorkerError):
                yield Outcome(error=f"the baseline failed: {incumbent}", lacks_baseline=True)
            elif isinstance(challenger, WorkerError):
                yield Outcome(error=f"building failed: {challenger}")
            else:
                yield self._time(workload, incumbent, challenger)

    def _build(
        self, workload: Workload, baseline: list[Step], candidates: Sequence[Sequence[Step]]
    ) -> list[Built | WorkerError]:
        known = self._baselines.get(workload)
        ready = [known[1]] if known and known[0] == baseline else []
        calls = [partial(build, workload, steps, self._target) for steps in [baseline, *candidates][len(ready) :]]
        built = [
            replace(one, threads=self._threads) if isinstance(one, Built) else one
            for one in (*ready, *call_all(self._builders, calls, self._build_timeout))
        ]
        if isinstance(built[0], Built):
            self._baselines[workload] = baseline, built[0]
        return built

    def _time(self, workload: Workload, baseline: Built, candidate: Built) -> Outcome:
        call = partial(time_against, workload, baseline, candidate, self._repeats)
        try:
            return Outcome(*self._timer.submit(call, self._timeout).result())
        except WorkerError as error:
            return Outcome(error=f"running failed: {error}")
