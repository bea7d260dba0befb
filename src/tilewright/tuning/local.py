"""Measures on this machine: a batch is built in parallel, and then timed while the builders are idle."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from tilewright.errors import ResourceError
from tilewright.runtime.gpu.find import present
from tilewright.runtime.host import why_not_runnable
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.schedule.calls import Step
from tilewright.target import Target
from tilewright.tuning.building import Built, build
from tilewright.tuning.device import Device, T, TrialRunner
from tilewright.tuning.measure import Limits, Outcome, time_trial
from tilewright.tuning.timing import time_against
from tilewright.tuning.workers import Worker, WorkerError, call_all
from tilewright.tuning.workload import Workload


def require_runnable(target: Target) -> None:
    if reason := why_not_runnable(target.triple, target.isa, target.extensions):
        raise ResourceError(f"cannot time a kernel here: {reason}")
    if (gpu := target.gpu) and (found := present(gpu.api).architecture) != gpu.architecture:
        raise ResourceError(f"cannot time a kernel here: it is for {gpu.architecture}, and this GPU is {found}")


class LocalDevice(Device):
    def __init__(self, name: str, threads: Threads, target: Target | None = None) -> None:
        self.name, self.threads, self.target = name, threads, target or parse_target(name, threads.count)
        require_runnable(self.target)

    def trial_runner(self, limits: Limits) -> LocalTrialRunner:
        return LocalTrialRunner(self.target, limits, self.threads)

    def call(self, function: Callable[[Threads], T]) -> T:
        return function(self.threads)


class LocalTrialRunner(TrialRunner):
    """It works only while the tuner waits, so that the search never disturbs a timing either."""

    def __init__(self, target: Target, limits: Limits, threads: Threads | None = None) -> None:
        self._target, self._limits, self._threads = target, limits, threads
        self._builders = [Worker(build.__module__) for _ in range(limits.builders)]
        self._timer = Worker(time_against.__module__)
        self._baselines: dict[Workload, tuple[list[Step], Built]] = {}  # the latest of each
        self._waiting: deque[tuple[Future[Outcome], Iterator[Outcome]]] = deque()
        for worker in (*self._builders, self._timer):
            worker.start()

    def close(self) -> None:
        for worker in (*self._builders, self._timer):
            worker.stop()

    @property
    def capacity(self) -> int:
        return 1

    def submit(
        self, workload: Workload, baseline: Sequence[Step], candidates: Sequence[Sequence[Step]]
    ) -> list[Future[Outcome]]:
        trials, outcomes = [Future[Outcome]() for _ in candidates], self.measure(workload, baseline, candidates)
        self._waiting.extend((trial, outcomes) for trial in trials)
        return trials

    def wait(self, trials: Collection[Future[Outcome]]) -> None:
        trial, outcomes = self._waiting.popleft()
        trial.set_result(next(outcomes))

    def measure(
        self, workload: Workload, baseline: Sequence[Step], candidates: Sequence[Sequence[Step]]
    ) -> Iterator[Outcome]:
        """Yields the outcome of each candidate, in order, as it is timed."""
        incumbent, *challengers = self._build(workload, list(baseline), candidates)
        outcome = Outcome()
        for challenger in challengers:
            if isinstance(incumbent, WorkerError):
                outcome = Outcome.without_baseline(incumbent)
            elif outcome.lacks_baseline:
                pass  # and so does the rest of the batch
            elif isinstance(challenger, WorkerError):
                outcome = Outcome.failure("building", challenger)
            else:
                outcome = time_trial(workload, incumbent, challenger, self._limits, self._timer, self._threads)
            yield outcome

    def _build(
        self, workload: Workload, baseline: list[Step], candidates: Sequence[Sequence[Step]]
    ) -> list[Built | WorkerError]:
        """Returns the built baseline, followed by each candidate."""
        known = self._baselines.get(workload)
        if known and known[0] == baseline:
            ready, to_build = [known[1]], list(candidates)
        else:
            ready, to_build = [], [baseline, *candidates]
        calls = [partial(build, workload, steps, self._target) for steps in to_build]
        built = [*ready, *call_all(self._builders, calls, self._limits.build_timeout)]
        if isinstance(built[0], Built):
            self._baselines[workload] = baseline, built[0]
        return built
