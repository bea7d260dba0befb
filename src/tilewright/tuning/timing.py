"""The second half of a trial: checks a built kernel's results, and times it in turns with the baseline.

The arguments are small, plain data. The arrays are made here, and kept for the next trials of the same workload.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
import time
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.ir.evaluate import Evaluator
from tilewright.ir.interpret import Interpreter
from tilewright.ir.ordered import ordered_shape
from tilewright.runtime.measure import tally
from tilewright.runtime.memory import aligned_array
from tilewright.runtime.runner import Runner
from tilewright.runtime.runners import runner_for
from tilewright.tuning.building import Built, WeightLayout, laid_out
from tilewright.tuning.samples import RANGES, Expected, Ranges, fields_of, sample
from tilewright.tuning.workload import Workload

MAX_INTERPRETED_WORK = 1 << 24  # loop steps; above this, the baseline is the reference in place of the interpreter
ORDERED_STEP_WORK = 1 << 12  # what a step of a scan or a scatter counts as, since each is a round of Python
HOPELESS_RATIO = 1.3  # a candidate this many times slower than the baseline is not repeated
CACHED_WORKLOADS = 8
CACHED_LAYOUTS = 4
CLOCK_TICK = 1e-9  # seconds


@dataclass(frozen=True)
class Repeats:
    count: int
    min_seconds: float  # of each
    patience: float  # no repeat starts after this long


def prepare(workload: Workload, baseline: Built) -> None:
    """Does the slow part of a workload's first trial, so that it can have a time limit of its own."""
    _baseline(workload, baseline)


def time_against(workload: Workload, baseline: Built, candidate: Built, repeats: Repeats) -> tuple[float, float]:
    """Returns the seconds of the candidate and of the baseline, each the mean over the cases."""
    end = time.perf_counter() + repeats.patience
    data, incumbent = _baseline(workload, baseline)
    challenger = data.load(candidate)
    data.check(challenger, "its result is wrong")
    ours, theirs = [], []
    for _ in range(repeats.count):
        ours.append(data.seconds(challenger, repeats.min_seconds))
        theirs.append(data.seconds(incumbent, repeats.min_seconds))
        if min(ours) > HOPELESS_RATIO * min(theirs) or time.perf_counter() > end:
            break
    return min(ours), min(theirs)  # other programs only ever slow a repeat down


class _Case:
    def __init__(self, workload: Workload, sizes: tuple[int, ...], ranges: Ranges) -> None:
        kernel, values = workload.kernel, dict(zip(workload.symbols, sizes, strict=True))
        activations = [sample(kernel, operand, values, ranges) for operand in workload.activations]
        self.feeds = {str(n): array for n, array in enumerate([np.empty((*sizes, 0), bool), *activations])}
        shape = Evaluator(values).shape
        self.outputs = [aligned_array(shape(result.shape), result.dtype.numpy) for result in kernel.results]
        self.work = sum(np.prod(shape(c.shape + c.reduce_shape), dtype=float) for _, c in kernel.stages)
        self.work += ORDERED_STEP_WORK * sum(math.prod(shape(ordered_shape(c))) for _, c in kernel.stages)
        self.expected: list[Expected] = []

    def seconds(self, runner: Runner, min_seconds: float) -> float:
        """A model reads each weight once in a run, so they start in memory. The activations stay in cache."""
        nanoseconds: list[int] = []
        end = time.perf_counter() + min_seconds
        while not nanoseconds or time.perf_counter() < end:
            runner.evict_weights()
            nanoseconds.append(int(tally(runner, self.feeds, self.outputs)[:, 0].sum()))
        return max(statistics.median(nanoseconds) * 1e-9, CLOCK_TICK)


class _Data:
    """The arrays for a workload, and the results that every schedule of it must give."""

    def __init__(self, workload: Workload, baseline: Built, ranges: Ranges) -> None:
        kernel, first = workload.kernel, dict(zip(workload.symbols, workload.sizes[0], strict=True))
        self.weights = {operand: sample(kernel, operand, first, ranges) for operand in workload.weights}
        self._cases = [_Case(workload, sizes, ranges) for sizes in workload.sizes]
        runner = self.load(baseline)
        for case in self._cases:
            if case.work <= MAX_INTERPRETED_WORK:
                results = Interpreter().run(workload.graph(self.weights), list(case.feeds.values()))
            else:
                results = runner.run(case.feeds)
            case.expected = [Expected(kernel, result) for result in fields_of(results)]

    @property
    def has_nans(self) -> bool:
        return any(expected.has_nans for case in self._cases for expected in case.expected)

    def load(self, built: Built) -> Runner:
        return runner_for(dataclasses.replace(built.executable, weights=_packed(self, built.layout)), built.threads)

    def check(self, runner: Runner, complaint: str) -> None:
        for case in self._cases:
            for expected, output in zip(case.expected, fields_of(case.outputs), strict=True):
                expected.poison(output)
            runner.run(case.feeds, case.outputs)
            for expected, output in zip(case.expected, fields_of(case.outputs), strict=True):
                if fault := expected.fault(output):
                    raise Error(f"{complaint}: {fault}")

    def seconds(self, runner: Runner, min_seconds: float) -> float:
        return statistics.fmean(case.seconds(runner, min_seconds / len(self._cases)) for case in self._cases)


_data: dict[Workload, _Data] = {}  # the least recently used first


@functools.lru_cache(maxsize=1)
def _baseline(workload: Workload, baseline: Built) -> tuple[_Data, Runner]:
    data = _data[workload] = _data.pop(workload) if workload in _data else _valid_data(workload, baseline)
    if len(_data) > CACHED_WORKLOADS:
        del _data[next(iter(_data))]
    runner = data.load(baseline)
    data.check(runner, "its result differs from the reference")
    return data, runner


def _valid_data(workload: Workload, baseline: Built) -> _Data:
    """Returns the first data that the kernel turns into results with no NaN, or else the first that it accepts."""
    accepted, refusal = None, None
    for ranges in RANGES:
        try:
            data = _Data(workload, baseline, ranges)
        except (InputError, IndexError) as error:
            refusal = error
            continue
        if not data.has_nans:
            return data
        accepted = accepted or data
    if accepted is None:
        raise Error(f"it accepts none of the data that was tried: {refusal}")
    return accepted


@functools.lru_cache(maxsize=CACHED_LAYOUTS)
def _packed(data: _Data, layout: WeightLayout) -> np.ndarray:
    return laid_out(layout, data.weights)
