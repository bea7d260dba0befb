"""Measures the whole model: to choose its algorithms, and to keep only those winners that make it faster."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.driver.records import Choices, Steps, algorithm_steps
from tilewright.errors import InputError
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
from tilewright.tuning.tasks import MAX_CASES, Typical, settings_of
from tilewright.tuning.tuner import Progress

MIN_SECONDS = 2.0  # for each comparison
MIN_ROUNDS, MAX_ROUNDS = 5, 200
GAIN = 0.99

Feeds = Mapping[str, Any]


class Confirmed(NamedTuple):
    choices: Choices
    before: float
    after: float


class WholeModel:
    """The model with the default schedules, which each challenger is timed in turns with."""

    def __init__(
        self, tuning_target: TuningTarget, device: Device, typical_sizes: Typical, seconds_each: float
    ) -> None:
        self.tuning_target, self._device, self._seconds = tuning_target, device, max(seconds_each, MIN_SECONDS)
        settings = settings_of(tuning_target.program.graph, typical_sizes)[:MAX_CASES]
        self._cases = [made_up_feeds(tuning_target.program, setting) for setting in settings]
        self._speed_up = 1.0  # that its algorithms have brought
        start = time.monotonic()
        self._default = tuning_target.executable({})
        try:
            device.call(partial(_try, self._default, self._cases))
        except InputError:  # it refuses the made-up feeds
            self._cases = []
        self.challenge_seconds = time.monotonic() - start + self._seconds

    def choose_algorithms(self, settled: Choices, deadline: float) -> dict[str, Steps | None]:
        """Tries the other options of each of the passes' knobs that is not settled, for as long as time allows."""
        chosen: dict[str, Steps | None] = {}
        for name, knob in self.tuning_target.algorithms.items() if self._cases else ():
            for option in knob.options[1:] if name not in settled else ():
                if time.monotonic() + self.challenge_seconds > deadline:
                    return chosen
                chosen.setdefault(name, None)
                tuning_target = self.tuning_target.changed(
                    choices={**self.tuning_target.compiler.choices, name: algorithm_steps(option)}
                )
                other = tuning_target.executable({})
                if self._ratio(other, MIN_SECONDS) < GAIN and (ratio := self._ratio(other, self._seconds)) < GAIN:
                    self.tuning_target, self._default, self._speed_up = tuning_target, other, self._speed_up / ratio
                    chosen[name] = algorithm_steps(option)
        return chosen

    def confirm(self, progress: Sequence[Progress]) -> Confirmed | None:
        """None if the model refuses the made-up feeds."""
        if not self._cases:
            return None
        leaders = {p.task._key: s.trial.steps for p in progress if (s := p.leader)}
        tuned = self.tuning_target.executable(leaders) if leaders else self._default
        before, after = self._interleaved(tuned, self._seconds)
        kernels, clear = np.array([site.kernel for site in self._default.sites]), clear_leaders(progress)
        kept = {}
        for task in (p.task for p in progress if p.task._key in leaders):
            old, new = (times[:, :-1][:, np.isin(kernels, task._names)].sum(axis=1) for times in (before, after))
            if np.median(new / old) < GAIN if old.all() else task._key in clear:  # these feeds may not reach it
                kept[task._key] = leaders[task._key]
        ratio = 1.0
        if kept:  # afresh, as the times that chose the kernels flatter them
            ratio = self._ratio(tuned if kept == leaders else self.tuning_target.executable(kept), self._seconds)
        latency = float(np.median(before[:, -1])) / len(self._cases)
        return Confirmed(kept if ratio < 1 else {}, latency * self._speed_up, latency * min(ratio, 1))

    def _ratio(self, challenger: Executable, seconds: float) -> float:
        before, after = self._interleaved(challenger, seconds)
        return float(np.median(after[:, -1] / before[:, -1]))

    def _interleaved(self, challenger: Executable, seconds: float) -> list[np.ndarray]:
        return self._device.call(partial(_in_turns, (self._default, challenger), self._cases, seconds))


def clear_leaders(progress: Sequence[Progress]) -> Choices:
    """The choice where no model can confirm one."""
    return {p.task._key: s.trial.steps for p in progress if (s := p.leader) and s.is_clear}


def made_up_feeds(program: Program, setting: Mapping[Expr, int]) -> Feeds:
    """Random floats, and ones for whatever may be an index, a length or a mask."""
    rng, tensors, feeds = np.random.default_rng(0), iter(program.graph.inputs), dict[str, Any]()
    for port in program.inputs:
        *_, tensor = (next(tensors) for _ in range(port.tensor_count))
        shape = [size if isinstance(size, int) else typical(substitute(size, setting)) for size in tensor.shape]
        if port.sequence or port.optional:
            feeds[port.name] = None if port.optional else []
        elif port.dtype is STRING:
            feeds[port.name] = np.full(shape, "", object)
        else:
            feeds[port.name] = np.asarray(
                rng.random(shape, np.float32) if port.dtype.is_float else np.ones(shape)
            ).astype(port.dtype.numpy)
    return feeds


def _try(executable: Executable, cases: Sequence[Feeds], threads: Threads) -> None:
    runner = runner_for(executable, threads)
    for feeds in cases:
        runner.run(feeds)


def _in_turns(
    executables: Sequence[Executable], cases: Sequence[Feeds], seconds: float, threads: Threads
) -> list[np.ndarray]:
    """For each executable, a row for each round: the seconds of each site, and last of the run."""
    runners = [runner_for(executable, threads) for executable in executables]
    rows: list[list[np.ndarray]] = [[] for _ in runners]
    end = time.monotonic() + seconds
    while len(rows[0]) < MIN_ROUNDS or (time.monotonic() < end and len(rows[0]) < MAX_ROUNDS):
        for runner, found in zip(runners, rows, strict=True):
            found.append(np.sum([_times(runner, feeds) for feeds in cases], axis=0))
    return [np.array(found) for found in rows]


def _times(runner: Runner, feeds: Feeds) -> np.ndarray:
    runner.run(feeds)  # so that the caches hold what they would in steady use
    start = time.perf_counter()
    tallies = tally(runner, feeds)
    return np.append(tallies[:, 0] * 1e-9, time.perf_counter() - start)
