"""Reducers of several values, ragged bounds, scans and scatters give NumPy's values under every schedule.

Set RANDOM_IRREGULAR to try more seeds.
"""

import contextlib
import os
import random

import numpy as np
import pytest
from compiled_graphs import RUNNABLE
from gpu import fuzz
from gpu.emulator import emulating
from irregular import CASES, assert_gives
from replays import assert_replays

import tilewright as tw
from tilewright import te
from tilewright.codegen.kernels import check_schedule
from tilewright.driver.build import Build
from tilewright.ir.interpret import Interpreter
from tilewright.runtime.gpu.runner import GpuRunner
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.trace import replay, take_steps

SEEDS = range(int(os.environ.get("RANDOM_IRREGULAR", "2")))
each_case = pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)


def run(case, target, scheduler, debug=False):
    program = case.graph._program
    runner = (GpuRunner if target.gpu else Runner)(Build(program, target, debug, scheduler=scheduler).executable())
    return runner.run({port.name: x for port, x in zip(program.inputs, case.feeds, strict=True)})


@each_case
def test_the_interpreter(make):
    case = make(np.random.default_rng(0))
    assert_gives(Interpreter().run(case.graph._program.graph, case.feeds), case)


@each_case
@pytest.mark.parametrize("seed", SEEDS)
def test_the_default_and_any_setting_of_its_knobs(make, seed):
    def scheduler(kernel, target):
        schedule = default_schedule(kernel, target, Knobs(otherwise=rng.choice) if seed else Knobs())
        assert_replays(schedule, target)
        return schedule

    rng, case = random.Random(seed), make(np.random.default_rng(seed))
    target = parse_target(RUNNABLE[seed % len(RUNNABLE)].baseline, 2)
    assert_gives(run(case, target, scheduler, debug=seed % 4 == 3), case)


def blind_step(schedule, rng):
    stage, other = rng.choices(schedule.stages, k=2)
    mine, theirs = ([loop.name for loop in one.loops] or [""] for one in (stage, other))
    step = rng.choice(
        [
            (rng.choice(["parallel", "unroll", "rfactor"]), rng.choice(mine)),
            ("parallel", mine[0]),
            ("vectorize", mine[-1]),
            (rng.choice(["cache_write", "compute_inline"]),),
            *[("compute_at", other.name, rng.choice(theirs))] * 2,
            ("store_at", other.name, rng.choice(theirs)),
            *[("split", rng.choice(mine), rng.choice([2, 3, 8]))] * 2,
            ("fuse", *mine[rng.randrange(len(mine)) :][:2]),
            *[("reorder", *rng.sample(mine, min(len(mine), 2)))] * 2,
            ("cache_read", rng.choice([0, 1, *(operand.name for operand in stage.compute.operands)])),
        ]
    )
    return stage.name, *step


@each_case
@pytest.mark.parametrize("seed", SEEDS)
def test_steps_by_hand_are_refused_or_right(make, seed):
    rng, case = random.Random(f"{make.__name__} {seed}"), make(np.random.default_rng(seed))
    schedule, target = te.Schedule(case.graph), parse_target("cpu", 2)
    for _ in range(25):
        with contextlib.suppress(tw.ScheduleError):
            name, step, *arguments = blind_step(schedule, rng)
            check_schedule(replay(schedule.kernel, [*schedule.steps, (name, step, *arguments)]), target)
            take_steps(schedule, [(name, step, *arguments)])
    feeds = {value.name: x for value, x in zip(case.graph.inputs, case.feeds, strict=True)}
    for debug in (True, False):  # the checked code goes first, as it reports what the other would crash on
        assert_gives(tw.compile(case.graph, schedule=schedule, threads=2, debug=debug).run(feeds), case)


@each_case
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_on_an_emulated_card(make, seed):
    rng, case = random.Random(f"{make.__name__} {seed}"), make(np.random.default_rng(seed))
    with emulating(rng.choice(fuzz.GPUS)):
        assert_gives(run(case, parse_target("cuda", 2), fuzz.turned(rng)), case)


@pytest.mark.parametrize("make", CASES[::4], ids=lambda make: make.__name__)
def test_on_each_api(make, target):
    case = make(np.random.default_rng(0))
    assert_gives(run(case, parse_target(target, 2), default_schedule), case)
