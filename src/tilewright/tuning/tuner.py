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
from typing import NamedTuple

from tilewright.driver.records import Record, Records, Standing, Steps, standings
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.device import TrialRunner
from tilewright.tuning.measure import Outcome
from tilewright.tuning.search import Candidate, Search
from tilewright.tuning.tasks import Task

BATCH_SIZE = 8
MIN_GAIN_RATIO = 0.99  # of a new time to the old; a smaller gain may be noise
# The best of many noisy times is mostly luck, so the first few schedules are measured again.
CONTENDERS = 2
CONTENDER_REPEATS = 3
CONTENDER_MARGIN = 1.01  # how much slower than the leader a contender may be
FAR_AHEAD_RATIO = 0.7  # of a leader's time to the default's, below which candidates are timed against the leader
# A task's priority is its time divided by the trials spent on it, which are counted with these two.
INITIAL_TRIAL_COUNT = 2 * BATCH_SIZE  # so that one batch does not ruin a costly task's priority
FRUITLESS_TRIAL_PENALTY = 2  # the extra trials that each one since the last gain counts as


@dataclass(frozen=True)
class Trial:
    """The measurement of one schedule, as `tune` gives it to its callbacks.

    Attributes:
        task: The `Task` that was scheduled.
        schedule: The schedule's steps, as Python.
        seconds: The time of one use of the kernel, or None if the trial failed.
        baseline: The time of the default schedule, measured in turns with it, or else scaled from a leader that was.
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
    """The limits of a search. Each may be infinite."""

    trials: float
    deadline: float  # by `time.monotonic`
    early_stopping: float  # trials of a task since its last gain


class Rival(NamedTuple):
    """The schedule that candidates are timed in turns with."""

    steps: Steps
    ratio: float  # of its time to the default's


class TaskProgress:
    """What is known of one task, from this run and from earlier ones.

    Attributes:
        ratio: The time of the leader divided by that of the default schedule, or 1 if there is no leader.
        baseline: The seconds that the default schedule takes, once it has been measured.
    """

    def __init__(self, task: Task, records: Records, strategy: str, rng: random.Random) -> None:
        self.task = task
        self.trials = [record for record in records.all if record.kernel == task._key and record.kind == "trial"]
        self.in_flight: list[Steps] = []
        self.trials_since_gain = 0
        self.is_exhausted = False  # the search has nothing more to propose
        self.lacks_baseline = False  # the default schedule fails, as when dynamic sizes are guessed inconsistently
        self._strategy, self._rng = strategy, rng
        self._update_standings()

    @functools.cached_property
    def search(self) -> Search:
        return Search(self.task._space, self.task._target, self._strategy, self._rng)

    @property
    def leader(self) -> Standing | None:
        """The fastest schedule that has been measured more than once, if it beats the default."""
        return next((standing for standing in self._standings if standing.repeats > 1 and standing.ratio < 1), None)

    @property
    def rival(self) -> Rival:
        """The default, or a leader that is far ahead of it, since noise affects only similar schedules equally."""
        leader = self.leader
        if leader and leader.trial.steps and leader.ratio < FAR_AHEAD_RATIO:
            return Rival(leader.trial.steps, leader.ratio)
        return Rival(self.search.default.steps, 1.0)

    def start_batch(self, count: int, model: CostModel | None) -> list[Candidate]:
        """Returns up to `count` candidates to measure. Each is in flight until it is given to `finish`."""
        batch = self._contenders_to_repeat()[:count]
        batch += self.search.propose(count - len(batch), self.trials, model, self.in_flight)
        self.in_flight += [candidate.steps for candidate in batch]
        self.is_exhausted = not batch
        return batch

    def finish(self, candidate: Candidate) -> None:
        self.in_flight.remove(candidate.steps)
        if not self.in_flight:  # the results may hold a new contender to repeat
            self.is_exhausted = False

    def add(self, trial: Record) -> None:
        self.trials.append(trial)
        old_ratio = self.ratio
        self._update_standings()
        self.trials_since_gain = 0 if self.ratio < MIN_GAIN_RATIO * old_ratio else self.trials_since_gain + 1

    def _contenders_to_repeat(self) -> list[Candidate]:
        """Returns the schedules that may be the fastest, but have been measured too few times to tell."""
        slowest_ratio = min(MIN_GAIN_RATIO, self.ratio * CONTENDER_MARGIN)
        candidates = []
        for ratio, repeats, trial in self._standings[:CONTENDERS]:
            if ratio < slowest_ratio and repeats + self.in_flight.count(trial.steps or ()) < CONTENDER_REPEATS:
                candidate = self.search.candidate(trial.knobs)
                if candidate.steps == trial.steps:  # the knobs of an old record may mean something else now
                    candidates.append(candidate)
        return candidates

    def _update_standings(self) -> None:
        self._standings = standings(self.trials)
        leader = self.leader
        self.ratio = leader.ratio if leader else 1.0
        times = [trial.baseline for trial in self.trials if trial.baseline]
        self.baseline = statistics.median(times) if times else None


class Tuner:
    """Searches several tasks within one budget, and writes each trial to the records."""

    def __init__(
        self,
        tasks: Sequence[Task],
        records: Records,
        strategy: str,
        seed: int,
        callbacks: Sequence[Callable[[Trial], object]],
    ) -> None:
        self.progress = [TaskProgress(task, records, strategy, random.Random(f"{seed} {task._key}")) for task in tasks]
        self.trials = self.invalid = 0
        self._records, self._callbacks = records, callbacks
        self._model = CostModel(seed) if strategy == "evolution" else None

    def run(self, trial_runner: TrialRunner, budget: Budget) -> None:
        """Keeps the runner busy until the budget is spent, and then waits for the trials that are in flight."""
        in_flight: dict[Future[Outcome], tuple[TaskProgress, Candidate, Rival]] = {}
        while True:
            trials_left = budget.trials - self.trials - len(in_flight)
            can_submit = time.monotonic() < budget.deadline and trials_left > 0
            if can_submit and len(in_flight) < trial_runner.capacity and (progress := self._most_promising(budget)):
                in_flight |= self._submit_batch(trial_runner, progress, int(min(BATCH_SIZE, trials_left)))
            elif in_flight:
                trial_runner.wait(in_flight)
            else:
                return
            # Results come before exceptions, so that losing the runner loses none of the trials that it finished.
            done = [future for future in in_flight if future.done()]
            for future in sorted(done, key=lambda future: future.exception() is not None):
                self._record(*in_flight.pop(future), future.result())

    def estimate(self, tuned: bool = True) -> float:
        """Returns the seconds of all the tasks together, with the best schedules so far or with the defaults."""
        return sum(self._times(tuned).values())

    def _submit_batch(
        self, trial_runner: TrialRunner, progress: TaskProgress, count: int
    ) -> dict[Future[Outcome], tuple[TaskProgress, Candidate, Rival]]:
        if self._model is not None:
            self._model.learn(self._records.all)
        batch = progress.start_batch(count, self._model)
        if not batch:
            return {}
        steps = [candidate.steps for candidate in batch]
        rival = progress.rival
        futures = trial_runner.submit(progress.task._workload, rival.steps, steps)
        return {future: (progress, candidate, rival) for future, candidate in zip(futures, batch, strict=True)}

    def _most_promising(self, budget: Budget) -> TaskProgress | None:
        times = self._times()

        def is_worth_searching(progress: TaskProgress) -> bool:
            if progress.is_exhausted or progress.lacks_baseline:
                return False
            return progress.trials_since_gain < budget.early_stopping

        def priority(progress: TaskProgress) -> float:
            spent = len(progress.trials) + len(progress.in_flight)
            penalty = FRUITLESS_TRIAL_PENALTY * progress.trials_since_gain
            return times[progress] / (INITIAL_TRIAL_COUNT + spent + penalty)

        return max(filter(is_worth_searching, self.progress), key=priority, default=None)

    def _times(self, tuned: bool = True) -> dict[TaskProgress, float]:
        """Returns the seconds of all uses of each task. One that is not measured yet gets its expected share."""
        measured = {
            progress: progress.baseline * progress.task.count for progress in self.progress if progress.baseline
        }
        if measured:
            model_seconds = sum(measured.values()) / sum(progress.task.weight for progress in measured)
        else:
            model_seconds = math.ulp(1)  # as good as zero, but it keeps the tasks in order of weight
        times = {}
        for progress in self.progress:
            default_seconds = measured.get(progress, progress.task.weight * model_seconds)
            times[progress] = default_seconds * progress.ratio if tuned else default_seconds
        return times

    def _record(self, progress: TaskProgress, candidate: Candidate, rival: Rival, outcome: Outcome) -> None:
        progress.finish(candidate)
        if outcome.lacks_baseline:
            progress.lacks_baseline = True
            return
        baseline = outcome.baseline and outcome.baseline / rival.ratio
        record = self._records.add(
            "trial",
            progress.task._key,
            candidate.steps,
            seconds=outcome.seconds,
            baseline=baseline,
            error=outcome.error,
            knobs=candidate.values,
            features=candidate.features,
        )
        progress.add(record)
        self.trials += 1
        if outcome.error is not None:
            self.invalid += 1
        for callback in self._callbacks:
            schedule = str(candidate.schedule)
            callback(Trial(progress.task, schedule, outcome.seconds, baseline, outcome.error, self.estimate()))
