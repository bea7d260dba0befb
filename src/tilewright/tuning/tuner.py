"""The tuning loop: gives each batch of trials to the task that can shorten the model most."""

from __future__ import annotations

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from tilewright.driver.records import Record, Records, Standing, Steps, standings
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.device import TrialRunner
from tilewright.tuning.measure import Outcome
from tilewright.tuning.search import Candidate, Search
from tilewright.tuning.tasks import Task

BATCH = 8
LEADER_REPEATS = 3  # a new leader is measured again, since the best of many noisy times is mostly luck
GAIN = 0.99  # a smaller one does not count as progress


@dataclass(frozen=True)
class Trial:
    """The measurement of one schedule, as `tune` gives it to its callbacks.

    Attributes:
        task: The `Task` that was scheduled.
        schedule: The schedule's steps, as Python.
        seconds: The time of one use of the kernel, or None if the trial failed.
        baseline: The time of the default schedule, measured in turns with it.
        error: Why the trial failed, or None.
        estimate: The seconds that all the tasks take together, with the best schedules so far.
    """

    task: Task
    schedule: str
    seconds: float | None
    baseline: float | None
    error: str | None
    estimate: float


@dataclass(frozen=True)
class Budget:
    trials: float
    deadline: float
    early_stopping: float


class Progress:
    """What is known of one task, from this run and from earlier ones."""

    def __init__(self, task: Task, records: Records, strategy: str, rng: random.Random) -> None:
        self.task = task
        self.trials = [r for r in records.all if r.kernel == task._key and r.kind == "trial"]
        self.in_flight: list[Steps] = []
        self.stale = 0  # trials since the last gain
        self.is_exhausted = False  # until those in flight have landed, as one of them may be a new leader
        self.lacks_baseline = False  # as when sizes that only a run decides are guessed inconsistently
        self._strategy, self._rng = strategy, rng
        self._review()

    @functools.cached_property
    def search(self) -> Search:
        return Search(self.task._space, self.task._target, self._strategy, self._rng)

    @property
    def leader(self) -> Standing | None:
        """The fastest schedule that has been measured more than once, if it beats the default."""
        return next((s for s in self._standings if s.repeats > 1 and s.ratio < 1), None)

    def batch(self, count: int, model: CostModel | None) -> list[Candidate]:
        """It counts as in flight until each of its candidates has landed."""
        unsure = [
            s.trial
            for s in self._standings[:2]
            if s.repeats + self.in_flight.count(s.trial.steps or ()) < LEADER_REPEATS
            and s.ratio < min(GAIN, self.ratio * 1.01)
        ]
        again = [c for trial in unsure if (c := self.search.candidate(trial.knobs)).steps == trial.steps][:count]
        batch = again + self.search.propose(count - len(again), self.trials, model, self.in_flight)
        self.in_flight += [candidate.steps for candidate in batch]
        self.is_exhausted = not batch
        return batch

    def land(self, candidate: Candidate) -> None:
        self.in_flight.remove(candidate.steps)
        self.is_exhausted &= bool(self.in_flight)

    def add(self, trial: Record) -> None:
        self.trials.append(trial)
        best = self.ratio
        self._review()
        self.stale = 0 if self.ratio < GAIN * best else self.stale + 1

    def _review(self) -> None:
        self._standings = standings(self.trials)
        self.ratio = leader.ratio if (leader := self.leader) else 1.0
        times = [trial.baseline for trial in self.trials if trial.baseline]
        self.baseline = statistics.median(times) if times else None


class Tuner:
    def __init__(
        self,
        tasks: Sequence[Task],
        records: Records,
        strategy: str,
        seed: int,
        callbacks: Sequence[Callable[[Trial], object]],
    ) -> None:
        self.progress = [Progress(task, records, strategy, random.Random(f"{seed} {task._key}")) for task in tasks]
        self.trials = self.invalid = 0
        self._records, self._callbacks = records, callbacks
        self._model = CostModel(seed) if strategy == "evolution" else None

    def run(self, trial_runner: TrialRunner, budget: Budget) -> None:
        """Keeps the bench as full as it likes to be. Those in flight when the time is up still land."""
        flights: dict[Future[Outcome], tuple[Progress, Candidate]] = {}
        while True:
            left = budget.trials - self.trials - len(flights) if time.monotonic() < budget.deadline else 0
            if left > 0 and len(flights) < trial_runner.capacity and (chosen := self._most_promising(budget)):
                if self._model is not None:
                    self._model.learn(self._records.all)
                if batch := chosen.batch(int(min(BATCH, left)), self._model):
                    sent = trial_runner.submit(
                        chosen.task._workload, chosen.search.default.steps, [c.steps for c in batch]
                    )
                    flights |= {flight: (chosen, candidate) for flight, candidate in zip(sent, batch, strict=True)}
            elif flights:
                trial_runner.wait(flights)
            else:
                return
            # If the bench is lost, what it had finished is recorded before that is raised.
            for flight in sorted(filter(Future.done, flights), key=lambda flight: flight.exception() is not None):
                self._note(*flights.pop(flight), flight.result())

    def estimate(self, tuned: bool = True) -> float:
        return sum(self._times(tuned).values())

    def _most_promising(self, budget: Budget) -> Progress | None:
        """A task's promise is its time, less for each trial that it has had, and less again for fruitless ones."""
        times = self._times()
        return max(
            (p for p in self.progress if not (p.is_exhausted or p.lacks_baseline) and p.stale < budget.early_stopping),
            key=lambda p: times[p] / (2 * BATCH + len(p.trials) + len(p.in_flight) + 2 * p.stale),
            default=None,
        )

    def _times(self, tuned: bool = True) -> dict[Progress, float]:
        """The time of all uses of each task. One that is not measured yet gets its expected share."""
        measured = {p: baseline * p.task.count for p in self.progress if (baseline := p.baseline)}
        scale = sum(measured.values()) / sum(p.task.weight for p in measured) if measured else math.ulp(1)
        return {p: measured.get(p, p.task.weight * scale) * (p.ratio if tuned else 1) for p in self.progress}

    def _note(self, progress: Progress, candidate: Candidate, outcome: Outcome) -> None:
        progress.land(candidate)
        if outcome.lacks_baseline:
            progress.lacks_baseline = True
            return
        progress.add(
            self._records.add(
                "trial",
                progress.task._key,
                candidate.steps,
                seconds=outcome.seconds,
                baseline=outcome.baseline,
                error=outcome.error,
                knobs=candidate.values,
                features=candidate.features,
            )
        )
        self.trials += 1
        self.invalid += outcome.error is not None
        for callback in self._callbacks:
            callback(
                Trial(
                    progress.task,
                    str(candidate.schedule),
                    outcome.seconds,
                    outcome.baseline,
                    outcome.error,
                    self.estimate(),
                )
            )
