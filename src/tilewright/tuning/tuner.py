"""The tuning loop: gives each batch of trials to the task that can shorten the model most."""

from __future__ import annotations

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.schedule.records import Record, Records, Standing, standings
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.measure import Bench, Outcome
from tilewright.tuning.search import Candidate, Search
from tilewright.tuning.tasks import Task

BATCH = 8
LEADER_REPEATS = 3  # a new leader is measured again, since the best of many noisy times is mostly luck
GAIN = 0.99  # a smaller one does not count as progress


@dataclass(frozen=True)
class Trial:
    """One measurement: the `seconds` of one use of the task beside the default's, or why it failed.

    `estimate` is the time of all the tasks together, with the best schedules so far, once any has been measured.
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
        self.stale = 0  # trials since the last gain
        self.is_exhausted = False
        self._strategy, self._rng = strategy, rng
        self._best = self.ratio

    @functools.cached_property
    def search(self) -> Search:
        return Search(self.task._space, self.task._target, self._strategy, self._rng)

    @property
    def leader(self) -> Standing | None:
        """The fastest schedule that has been measured more than once, if it beats the default."""
        return next((s for s in standings(self.trials) if s.repeats > 1 and s.ratio < 1), None)

    @property
    def ratio(self) -> float:
        return leader.ratio if (leader := self.leader) else 1.0

    @property
    def baseline(self) -> float | None:
        times = [trial.baseline for trial in self.trials if trial.baseline]
        return statistics.median(times) if times else None

    def batch(self, count: int, model: CostModel | None) -> list[Candidate]:
        unsure = [
            s.trial
            for s in standings(self.trials)[:2]
            if s.repeats < LEADER_REPEATS and s.ratio < min(GAIN, self._best * 1.01)
        ]
        again = [c for trial in unsure if (c := self.search.candidate(trial.knobs)).steps == trial.steps][:count]
        return again + self.search.propose(count - len(again), self.trials, model)

    def add(self, trial: Record) -> None:
        self.trials.append(trial)
        ratio = self.ratio
        self.stale = 0 if ratio < GAIN * self._best else self.stale + 1
        self._best = ratio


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

    def run(self, bench: Bench, budget: Budget) -> None:
        while self.trials < budget.trials and time.monotonic() < budget.deadline:
            open_tasks = [p for p in self.progress if not p.is_exhausted and p.stale < budget.early_stopping]
            if not open_tasks:
                return
            # A task's promise is its time, less for each trial that it has had, and less again for fruitless ones.
            times = self._times()
            chosen = max(open_tasks, key=lambda p: times[p] / (2 * BATCH + len(p.trials) + 2 * p.stale))
            if self._model is not None:
                self._model.learn(self._records.all)
            batch = chosen.batch(int(min(BATCH, budget.trials - self.trials)), self._model)
            chosen.is_exhausted = not batch
            outcomes = (
                bench.measure(chosen.task._workload, chosen.search.default.steps, [c.steps for c in batch])
                if batch
                else ()
            )
            for candidate, outcome in zip(batch, outcomes, strict=True):
                if outcome.lacks_baseline:  # as when sizes that only a run decides are guessed inconsistently
                    chosen.is_exhausted = True
                    break
                self._note(chosen, candidate, outcome)

    def estimate(self, tuned: bool = True) -> float:
        return sum(self._times(tuned).values())

    def _times(self, tuned: bool = True) -> dict[Progress, float]:
        """The time of all uses of each task. One that is not measured yet gets its expected share."""
        measured = {p: baseline * p.task.count for p in self.progress if (baseline := p.baseline)}
        scale = sum(measured.values()) / sum(p.task.weight for p in measured) if measured else math.ulp(1)
        return {p: measured.get(p, p.task.weight * scale) * (p.ratio if tuned else 1) for p in self.progress}

    def _note(self, progress: Progress, candidate: Candidate, outcome: Outcome) -> None:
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
