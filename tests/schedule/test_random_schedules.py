"""Every schedule that is accepted computes the same values. Set RANDOM_SCHEDULES to try more seeds."""

import os
import random

import numpy as np
import pytest
from compiled_graphs import RUNNABLE, compiled
from random_kernels import RandomKernel, disturbed, random_schedule
from replays import assert_replays
from small_network import built, convolution_and_attention

import tilewright as tw
from tilewright.codegen.kernels import lower_schedule
from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.dtypes import FLOAT32, INDEX, INT16, INT64
from tilewright.ir.expr import index, symbol
from tilewright.ir.graph import Graph
from tilewright.ir.interpret import Interpreter
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer, For, statements
from tilewright.ir.reducer import SUM
from tilewright.ir.rewrite import substitute
from tilewright.ir.routine import RoutineBuilder
from tilewright.runtime.memory import ALIGNMENT
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.schedule import Schedule

SEEDS = range(int(os.environ.get("RANDOM_SCHEDULES", "48")))
TARGET = parse_target("haswell", 2)


def assert_parallel_loops_are_tasks(schedule, target):
    left = [s for function in lower_schedule(schedule, target).functions for s in statements(function.body)]
    assert not [s.variable for s in left if isinstance(s, For) and s.kind == "parallel"]


def check(case, graph, isa, scheduler):
    def replaying(kernel, target):
        assert_replays(schedule := scheduler(kernel, target), target)
        assert_parallel_loops_are_tasks(schedule, target)
        return schedule

    feeds = [case.feeds() for _ in range(3)]
    wanted = [Interpreter().run(case.graph, arrays) for arrays in feeds]
    for debug in (True, False):  # the checked code goes first, as it reports what the other would crash on
        run = compiled(graph, isa, debug, replaying if debug else scheduler)
        for arrays, want in zip(feeds, wanted, strict=True):
            for got, expected in zip(run(*arrays), want, strict=True):
                np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_schedule(seed):
    case = RandomKernel(random.Random(seed))
    check(case, case.graph, RUNNABLE[seed % len(RUNNABLE)], lambda k, _: random_schedule(k, random.Random(seed)))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_steps_in_any_order_are_refused_or_right(seed):
    def scheduler(kernel, target):
        return disturbed(random_schedule(kernel, rng := random.Random(seed)), rng, target)

    case = RandomKernel(random.Random(seed))
    check(case, case.graph, RUNNABLE[seed % len(RUNNABLE)], scheduler)


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_the_default_schedule(seed):
    case = RandomKernel(random.Random(seed))
    check(case, case.ungrouped, RUNNABLE[seed % len(RUNNABLE)], default_schedule)


@pytest.mark.parametrize("processor", ["skylake-avx512", "haswell", "neoverse-n1"])
def test_the_default_schedules_of_a_network_replay(processor):
    build = built(convolution_and_attention(), processor)
    build.text("schedule")
    schedules = list(build.schedules.values())
    assert any("compute_at" in str(schedule) for schedule in schedules)
    for schedule in schedules:
        assert_replays(schedule, parse_target(processor, 2))


@pytest.mark.parametrize(
    ("write", "read", "message"),
    [
        (4, 0, "a write is out of range"),
        (-1, 0, "a write is out of range"),
        (0, 4, "a read is out of range"),
        (0, -1, "a read is out of range"),
        (1, 2, "read before it is written"),
    ],
)
def test_the_checked_mode_traps(write, read, message):
    with builder.scope():
        at, routine = builder.placeholder("at", (2,), INT64), RoutineBuilder()
        result, cells = routine.result((), FLOAT32), routine.scratch((4,), FLOAT32)
        cells[at[0]] = 7.0
        result.set(cells[at[1]])
        run = compiled(Graph((at,), routine.finish()), debug=True)
    with pytest.raises(tw.Error, match=message):
        run(np.int64([write, read]))
    assert run(np.int64([3, 3])) == [7]


def test_an_empty_reduction_can_be_vectorised():
    x, y = Buffer("x", (0,), FLOAT32), Buffer("y", (), FLOAT32)
    kernel = Kernel((x,), ((y, Compute((x,), (), x.at(*axes_of((0,), "r")), (0,), SUM)),), (y,))
    (schedule := Schedule(kernel))["y"].vectorize(*schedule["y"].reduce_axes)
    with builder.scope():
        fed = builder.placeholder("x", x.shape, x.dtype)
        run = compiled(Graph((fed,), builder.emit(kernel, [fed]).outputs), debug=True, scheduler=lambda *_: schedule)
    assert run(np.float32([])) == [0]


def test_a_gathered_region_is_no_larger_than_its_dynamic_size():
    n = symbol("n")
    at, table, y = Buffer("at", (4,), INT16), Buffer("table", (n,), INT64), Buffer("y", (4,), INT64)
    position = scalar.cast(at.at(*axes_of(y.shape)), INDEX)
    stages = (
        (table, Compute((), (n,), scalar.cast(*axes_of((n,)), INT64))),
        (y, Compute((at, table), y.shape, scalar.where(scalar.within(position, n), table.at(position), 0))),
    )
    schedule = Schedule(Kernel((at,), stages, (y,)))
    schedule["table"].compute_at(schedule["y"], *schedule["y"].axes)
    (function,) = lower_schedule(schedule, TARGET).functions
    assert substitute(function.scratch.size, {n: 8}) is index(8 * INT64.bytes + ALIGNMENT)  # with its slack
