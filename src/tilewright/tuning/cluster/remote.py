"""Measures on the workers that share a key. Each trial is built as soon as it is proposed, and then goes to one."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial

from tilewright.errors import Error, InputError, ResourceError
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.schedule.calls import Step
from tilewright.tuning.building import Built, build
from tilewright.tuning.cluster.access import Access
from tilewright.tuning.cluster.connection import WAKE_SECONDS, Connection, DesertedError
from tilewright.tuning.cluster.worker_info import WorkerInfo, chosen, misfits
from tilewright.tuning.device import Device, T, TrialRunner
from tilewright.tuning.measure import Limits, Outcome, time_trial
from tilewright.tuning.workers import Worker, WorkerError
from tilewright.tuning.workload import Workload

ABSENT_SECONDS = 120.0  # for a worker to join, once the last has left
MODEL_SECONDS = 900.0  # for any job on a whole model
TRIALS_EACH = 2  # so that a device has its next one while its last result travels
MAX_IN_FLIGHT = 1024
_BUILDER = WorkerInfo.of_builder(1)


class RemoteDevice(Device):
    def __init__(self, cluster: object, key: str | None, access: Access, target: str, threads: int | None, kind: str):
        self.connection = Connection(cluster, access)
        try:
            self.info = info = chosen(self.connection.infos, key, self.connection.address)
            self.threads = Threads.of(info.threads if threads is None else threads, None, kind)
            self.name, self.target = info.name, dataclasses.replace(info.target, threads=self.threads.count)
            if self.threads.count > info.threads:
                raise InputError(f"threads is {threads}, but the workers of {info.key!r} have {info.threads}")
            if not self._answers_to(target):
                raise InputError(f"the workers of {info.key!r} decide the target, {info.name!r}, not {target!r}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.connection.close()

    def trial_runner(self, limits: Limits) -> RemoteTrialRunner:
        return RemoteTrialRunner(self, limits)

    def call(self, function: Callable[[Threads], T]) -> T:
        try:
            result = self.connection.run(partial(_on_model, function), self.info, self.threads, ABSENT_SECONDS)
        except WorkerError as error:
            raise ResourceError(f"the model failed on the device {self.info.key!r}: {error}") from None
        if isinstance(result, Error):
            raise result
        return result

    def _answers_to(self, text: str) -> bool:
        if text in ("cpu", self.name, self.target.gpu and self.target.gpu.api):
            return True
        named = parse_target(text)
        return (named.processor, named.gpu) == (self.target.processor, self.target.gpu)


class RemoteTrialRunner(TrialRunner):
    """A thread sees each trial through. It is built here or by one of the cluster's builders, whichever is free."""

    def __init__(self, device: RemoteDevice, limits: Limits) -> None:
        self._device, self._connection, self._limits = device, device.connection, limits
        self._builders = [Worker(build.__module__) for _ in range(limits.builders)]
        self._idle = list(self._builders)
        self._remote_builds = 0
        self._freed = threading.Condition()
        self._threads = futures.ThreadPoolExecutor(MAX_IN_FLIGHT, "trial")
        self._baselines: dict[Workload, tuple[list[Step], Future[Built]]] = {}  # the latest of each
        self._warned: set[str] = set()
        self._is_closed = False
        for builder in self._builders:
            builder.start()

    def close(self) -> None:
        self._is_closed = True
        for builder in self._builders:
            builder.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for builder in self._builders:
            builder.stop()

    @property
    def capacity(self) -> int:
        """Enough trials to queue at each device and to keep every builder busy."""
        devices, builders = self._connection.count(self._device.info), self._connection.count(_BUILDER)
        return min(TRIALS_EACH * devices + len(self._builders) + builders, MAX_IN_FLIGHT)

    def submit(
        self, workload: Workload, baseline: Sequence[Step], candidates: Sequence[Sequence[Step]]
    ) -> list[Future[Outcome]]:
        known = self._baselines.get(workload)
        if not known or known[0] != list(baseline):
            known = self._baselines[workload] = list(baseline), self._threads.submit(self._build, workload, baseline)
        return [self._threads.submit(self._trial, workload, known[1], steps) for steps in candidates]

    def wait(self, trials: Collection[Future[Outcome]]) -> None:
        for misfit in set(misfits(self._connection.infos, [self._device.info, _BUILDER])) - self._warned:
            self._warned.add(misfit)
            warnings.warn(f"a worker is left out: {misfit}", stacklevel=2)
        futures.wait(trials, WAKE_SECONDS, futures.FIRST_COMPLETED)

    def _trial(self, workload: Workload, baseline: Future[Built], steps: Sequence[Step]) -> Outcome:
        try:
            incumbent = baseline.result()
        except WorkerError as error:
            return Outcome.without_baseline(error)
        step = "building"
        try:
            job = partial(time_trial, workload, incumbent, self._build(workload, steps), self._limits)
            step = "running"
            return self._run(job, self._device.info, ABSENT_SECONDS)
        except WorkerError as error:
            return Outcome.failure(step, error)

    def _build(self, workload: Workload, steps: Sequence[Step]) -> Built:
        job = partial(_within, partial(build, workload, steps, self._device.target), self._limits.build_timeout)
        while True:
            with self._builder() as own, contextlib.suppress(DesertedError):
                return job(own, self._device.threads) if own else self._run(job, _BUILDER, patience=0)

    @contextlib.contextmanager
    def _builder(self) -> Iterator[Worker | None]:
        """Waits for a free builder. Yields one of this machine's, or None for one of the cluster's."""
        with self._freed:
            while not (self._is_closed or self._idle or self._remote_builds < self._connection.count(_BUILDER)):
                self._freed.wait(WAKE_SECONDS)
            if self._is_closed:
                raise futures.CancelledError
            own = self._idle.pop() if self._idle else None
            if own is None:
                self._remote_builds += 1
        try:
            yield own
        finally:
            with self._freed:
                if own is None:
                    self._remote_builds -= 1
                else:
                    self._idle.append(own)
                self._freed.notify()

    def _run(self, job: Callable[[Worker, Threads], T], info: WorkerInfo, patience: float) -> T:
        return self._connection.run(job, info, self._device.threads, patience, lambda: self._is_closed)


def _within(call: Callable[[], T], timeout: float, process: Worker, _: Threads) -> T:
    return process.submit(call, timeout).result()


def _on_model(function: Callable[[Threads], T], process: Worker, threads: Threads) -> T | Error:
    return process.submit(partial(_or_error, function, threads), MODEL_SECONDS).result()


def _or_error(function: Callable[[Threads], T], threads: Threads) -> T | Error:
    """An error keeps its type, as callers tell feeds that are refused from a device that fails."""
    try:
        return function(threads)
    except Error as error:
        return error
