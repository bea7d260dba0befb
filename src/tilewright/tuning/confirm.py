"""Tries the winners in the whole model, and keeps only those that make it faster there."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.dtypes import STRING
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.program import Program
from tilewright.ir.rewrite import substitute
from tilewright.runtime.measure import tally
from tilewright.runtime.runner import Runner
from tilewright.schedule.records import Choices
from tilewright.tuning.tuner import Progress

SECONDS = 2.0  # for each comparison
MIN_ROUNDS, MAX_ROUNDS = 5, 200
GAIN = 0.99

Feeds = Mapping[str, Any]


class Confirmed(NamedTuple):
    choices: Choices
    before: float
    after: float


def clear_leaders(progress: Sequence[Progress]) -> Choices:
    """The choice where no model can confirm one."""
    return {p.task._key: s.trial.steps for p in progress if (s := p.leader) and s.is_clear}


def confirm(
    progress: Sequence[Progress], build: Callable[[Choices], Runner], cases: Sequence[Feeds]
) -> Confirmed | None:
    """None if the model refuses the made-up feeds."""
    leaders = {p.task._key: s.trial.steps for p in progress if (s := p.leader)}
    default = build({})
    try:
        before, after = _interleaved([default, build(leaders) if leaders else default], cases)
    except InputError:
        return None
    kernels, clear = np.array([site.kernel for site in default.executable.sites]), clear_leaders(progress)
    kept = {}
    for task in (p.task for p in progress if p.task._key in leaders):
        old, new = (times[:, :-1][:, np.isin(kernels, task._names)].sum(axis=1) for times in (before, after))
        if np.median(new / old) < GAIN if old.all() else task._key in clear:  # these feeds may not reach it
            kept[task._key] = leaders[task._key]
    if kept:  # afresh, as the times that chose the kernels flatter them
        before, after = _interleaved([default, build(kept)], cases)
    latency, ratio = float(np.median(before[:, -1])) / len(cases), float(np.median(after[:, -1] / before[:, -1]))
    return Confirmed(kept, latency, latency * ratio) if kept and ratio < 1 else Confirmed({}, latency, latency)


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


def _interleaved(runners: Sequence[Runner], cases: Sequence[Feeds]) -> list[np.ndarray]:
    """For each runner, a row for each round: the seconds of each site, and last of the whole run."""
    rows: list[list[np.ndarray]] = [[] for _ in runners]
    end = time.monotonic() + SECONDS
    while len(rows[0]) < MIN_ROUNDS or (time.monotonic() < end and len(rows[0]) < MAX_ROUNDS):
        for runner, found in zip(runners, rows, strict=True):
            nanoseconds, seconds = np.zeros(len(runner.executable.sites)), 0.0
            for feeds in cases:
                runner.run(feeds)  # so that the caches hold what they would in steady use
                start = time.perf_counter()
                tallies = tally(runner, feeds)
                seconds += time.perf_counter() - start
                nanoseconds += tallies[:, 0]
            found.append(np.append(nanoseconds * 1e-9, seconds))
    return [np.array(found) for found in rows]
