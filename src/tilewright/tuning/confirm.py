"""Measures the whole model: to choose its algorithms, and to keep only those winners that make it faster."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.driver.records import Choices, Steps, algorithm_steps
from tilewright.errors import InputError
from tilewright.frontends.typical_sizes import Typical
from tilewright.ir.dtypes import STRING
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.program import Program
from tilewright.ir.rewrite import substitute
from tilewright.runtime.executable import Executable
from tilewright.runtime.measure import tally
from tilewright.runtime.runner import Runner
from tilewright.runtime.runners import runner_for
from tilewright.runtime.threads import Threads
from tilewright.tuning.device import Device
from tilewright.tuning.targets import TuningTarget
from tilewright.tuning.tasks import MAX_CASES, Task, settings_of
from tilewright.tuning.tuner import MIN_GAIN_RATIO, TaskProgress

MIN_SECONDS = 2.0  # for each comparison
MIN_ROUNDS, MAX_ROUNDS = 5, 200

Feeds = Mapping[str, Any]


class Confirmed(NamedTuple):
    """The schedules to keep, and the model's latency in seconds without and with them."""

    choices: Choices
    before: float
    after: float


class Timings(NamedTuple):
    """The seconds that one executable took in each round of a comparison."""

    sites: np.ndarray  # [rounds, kernel launches]
    runs: np.ndarray  # [rounds]


class WholeModel:
    """The model with the default schedules, which each challenger is timed in turns with."""

    def __init__(
        self, tuning_target: TuningTarget, device: Device, typical_sizes: Typical, seconds_each: float
    ) -> None:
        self.tuning_target = tuning_target
        self._device = device
        self._seconds = max(seconds_each, MIN_SECONDS)
        settings = settings_of(tuning_target.program.graph, typical_sizes)[:MAX_CASES]
        self._cases = [made_up_feeds(tuning_target.program, setting) for setting in settings]
        self._speed_up = 1.0  # from the algorithms chosen so far
        start = time.monotonic()
        self._default = tuning_target.executable({})
        try:
            device.call(partial(_run_once, self._default, self._cases))
        except InputError:  # the model refuses the made-up feeds
            self._cases = []
        self.challenge_seconds = time.monotonic() - start + self._seconds  # to compile a challenger and compare it

    def choose_algorithms(self, settled: Choices, deadline: float) -> dict[str, Steps | None]:
        """Tries the other options of each knob of the graph passes that is not settled, while time allows."""
        chosen: dict[str, Steps | None] = {}
        if not self._cases:
            return chosen
        for name, knob in self.tuning_target.algorithms.items():
            if name in settled:
                continue
            for option in knob.options[1:]:
                if time.monotonic() + self.challenge_seconds > deadline:
                    return chosen
                chosen.setdefault(name, None)
                if self._adopt_if_faster(name, algorithm_steps(option)):
                    chosen[name] = algorithm_steps(option)
        return chosen

    def confirm(self, progress: Sequence[TaskProgress]) -> Confirmed | None:
        """Returns the leaders that are faster in the whole model, or None if it refuses the made-up feeds."""
        if not self._cases:
            return None
        leaders = {one.task._key: one.leader.trial.steps for one in progress if one.leader}
        tuned = self.tuning_target.executable(leaders) if leaders else self._default
        before, after = self._compare(tuned, self._seconds)
        clear = clear_leaders(progress)
        kept = {}
        for task in (one.task for one in progress if one.task._key in leaders):
            old, new = self._seconds_in(task, before), self._seconds_in(task, after)
            did_run = old.all()  # the made-up feeds may take a branch that avoids it
            is_faster = np.median(new / old) < MIN_GAIN_RATIO if did_run else task._key in clear
            if is_faster:
                kept[task._key] = leaders[task._key]
        ratio = 1.0
        if kept:  # measured afresh, as the times that chose the kernels flatter them
            ratio = self._ratio(tuned if kept == leaders else self.tuning_target.executable(kept), self._seconds)
        latency = float(np.median(before.runs)) / len(self._cases)
        return Confirmed(kept if ratio < 1 else {}, latency * self._speed_up, latency * min(ratio, 1))

    def _adopt_if_faster(self, name: str, steps: Steps) -> bool:
        """Makes an algorithm part of the default if it wins a short comparison, and then a full one."""
        tuning_target = self.tuning_target.changed(choices={**self.tuning_target.compiler.choices, name: steps})
        challenger = tuning_target.executable({})
        ratio = self._ratio(challenger, MIN_SECONDS)
        if ratio < MIN_GAIN_RATIO:
            ratio = self._ratio(challenger, self._seconds)
        is_faster = ratio < MIN_GAIN_RATIO
        if is_faster:
            self.tuning_target = tuning_target
            self._default = challenger
            self._speed_up /= ratio
        return is_faster

    def _seconds_in(self, task: Task, timings: Timings) -> np.ndarray:
        """Returns, for each round, the time of all the launches of a task's kernel."""
        is_own_site = np.isin([site.kernel for site in self._default.sites], task._names)
        seconds: np.ndarray = timings.sites[:, is_own_site].sum(axis=1)
        return seconds

    def _ratio(self, challenger: Executable, seconds: float) -> float:
        """Returns the challenger's latency divided by the default's."""
        before, after = self._compare(challenger, seconds)
        return float(np.median(after.runs / before.runs))

    def _compare(self, challenger: Executable, seconds: float) -> list[Timings]:
        return self._device.call(partial(_time_in_turns, (self._default, challenger), self._cases, seconds))


def clear_leaders(progress: Sequence[TaskProgress]) -> Choices:
    """Returns the leaders that are far enough ahead to use even where no model can confirm them."""
    return {one.task._key: one.leader.trial.steps for one in progress if one.leader and one.leader.is_clear}


def made_up_feeds(program: Program, setting: Mapping[Expr, int]) -> Feeds:
    """Returns feeds of random floats, with ones for whatever may be an index, a length or a mask."""
    rng = np.random.default_rng(0)
    tensors = iter(program.graph.inputs)
    feeds: dict[str, Any] = {}
    for port in program.inputs:
        *_, tensor = (next(tensors) for _ in range(port.tensor_count))
        shape = [size if isinstance(size, int) else typical(substitute(size, setting)) for size in tensor.shape]
        if port.optional:
            feeds[port.name] = None
        elif port.key_dtype is not None:
            feeds[port.name] = {}
        elif port.sequence:
            feeds[port.name] = []
        elif port.dtype is STRING:
            feeds[port.name] = np.full(shape, "", object)
        else:
            values = rng.random(shape, np.float32) if port.dtype.is_float else np.ones(shape)
            feeds[port.name] = np.asarray(values).astype(port.dtype.numpy)
    return feeds


def _run_once(executable: Executable, cases: Sequence[Feeds], threads: Threads) -> None:
    runner = runner_for(executable, threads)
    for feeds in cases:
        runner.run(feeds)


def _time_in_turns(
    executables: Sequence[Executable], cases: Sequence[Feeds], seconds: float, threads: Threads
) -> list[Timings]:
    """Times the executables in turns, so that drift affects them alike. A round runs each on every case."""
    runners = [runner_for(executable, threads) for executable in executables]
    rows: list[list[np.ndarray]] = [[] for _ in runners]
    end = time.monotonic() + seconds
    while len(rows[0]) < MIN_ROUNDS or (time.monotonic() < end and len(rows[0]) < MAX_ROUNDS):
        for runner, found in zip(runners, rows, strict=True):
            found.append(np.sum([_times(runner, feeds) for feeds in cases], axis=0))
    tables = [np.array(found) for found in rows]
    return [Timings(sites=table[:, :-1], runs=table[:, -1]) for table in tables]


def _times(runner: Runner, feeds: Feeds) -> np.ndarray:
    """Returns the seconds of each kernel launch, followed by those of the whole run."""
    runner.run(feeds)  # so that the caches hold what they would in steady use
    start = time.perf_counter()
    tallies = tally(runner, feeds)
    return np.append(tallies[:, 0] * 1e-9, time.perf_counter() - start)
