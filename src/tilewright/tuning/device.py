"""All that the tuner asks of the place where it measures. `local` and `cluster` each provide it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from tilewright.runtime.threads import Threads
from tilewright.schedule.calls import Step
from tilewright.target import Target
from tilewright.tuning.measure import Limits, Outcome
from tilewright.tuning.workload import Workload

T = TypeVar("T")


def name_of(target: Target) -> str:
    """Returns the `target=` of `compile` that comes nearest to a target."""
    if target.gpu is None:
        return f"llvm -mtriple={target.triple} -mcpu={target.processor}"
    return ":".join(filter(None, (target.gpu.api, target.gpu.architecture)))


class Closing:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        pass


class TrialRunner(Closing, ABC):
    """Builds and times the schedules of kernels."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The tuner submits another batch while fewer trials than this are in flight."""

    @abstractmethod
    def submit(
        self, workload: Workload, baseline: Sequence[Step], candidates: Sequence[Sequence[Step]]
    ) -> list[Future[Outcome]]:
        """Returns a future for each candidate. It raises only if the runner is lost: a failed trial is an outcome."""

    @abstractmethod
    def wait(self, trials: Collection[Future[Outcome]]) -> None:
        """Lets the trials advance. It returns when one more is done, if not before."""


class Device(Closing, ABC):
    """One kind of processor or GPU, of which a cluster may have many."""

    name: str  # of its target, as `compile` takes it
    target: Target
    threads: Threads

    @abstractmethod
    def trial_runner(self, limits: Limits) -> TrialRunner: ...

    @abstractmethod
    def call(self, function: Callable[[Threads], T]) -> T:
        """Calls a function that can be pickled, with the device to itself and the threads to run models on."""
