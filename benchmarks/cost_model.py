"""Fits the prices of the loop-nest cost model, or measures how far its first choice is from the search's best.

    python cost_model.py fit [--kernels N] [--trials N] [--times FILE]
    python cost_model.py judge [--kernels N] [--trials N]

`fit` times schedules of seeded random kernels, and prints prices for `schedule/cost/loop_nests.py`. It adds the times
to FILE, and fits all that are there. `judge` tunes other kernels, which `fit` never sees.
"""

import argparse
import functools
import json
import math
import multiprocessing
import random
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from random_reductions import random_kernel
from scipy.optimize import minimize
from scipy.special import softmax

from tilewright.driver.records import Records, kernel_key
from tilewright.runtime.targets import parse_target
from tilewright.schedule.cost import loop_nests
from tilewright.schedule.cost.core_counts import CoreCounts
from tilewright.schedule.cost.loop_nests import CORE_PRICES, MEMORY_PRICES
from tilewright.schedule.cost.memory_counts import MemoryCounts
from tilewright.schedule.cpu import tiling
from tilewright.schedule.cpu.rules import RULES
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Schedule
from tilewright.tuning.building import build
from tilewright.tuning.local import LocalTrialRunner
from tilewright.tuning.measure import Limits
from tilewright.tuning.tasks import Task
from tilewright.tuning.timing import Repeats, time_against
from tilewright.tuning.tuner import Budget, Tuner
from tilewright.tuning.workload import Workload

TARGET = parse_target("cpu", 2)
FITTED_KERNELS, FITTED_TRIALS = 160, 16
JUDGED_KERNELS, JUDGED_TRIALS = 30, 100
UNSEEN_SEEDS = 1_000_000  # `judge` starts here
FIXED_KNOBS = {"parallel": True, "t0.parts": 1, "t0.cached write": False}  # which the model does not describe
ROUNDS = 4
CYCLES_PER_SECOND = 3.1e9  # of the machine, as `limits.c` shows
LAUNCH_CYCLES = 6000  # which every schedule pays
HOPELESS = 3  # times the estimate for the default; such a schedule teaches little about the good ones
SHARPNESS = 0.04  # estimates that differ by about this share count as a toss-up
NOISE = 0.1  # an error below this share matters little
ERROR_WEIGHT = 1.0  # of the estimates' error, beside the time that is lost by a wrong ranking
PRIOR_WEIGHT = 0.05  # holds a price near its present value, where the times say little about it


def counts_for(kernel, values):
    """Returns what the model counts for a setting of the knobs."""
    stage = Schedule(kernel).stages[0]
    group = StageGroup.whole(stage, stage, Knobs(values), TARGET.threads)
    if values.get("t0.rule", "tiling") != "tiling":
        return RULES[values["t0.rule"]].estimate(group, TARGET)
    space = tiling.space_of(group, TARGET)
    return loop_nests.counts_of(space, tiling.choose_tiling(group, space))


def settings_to_time(kernel, count, rng):
    """Returns the default of each rule and vector axis, and then variations on those, each with its steps."""

    def made(values):
        knobs = Knobs(values | FIXED_KNOBS)
        return tuple(default_schedule(kernel, TARGET, knobs).steps), knobs.asked

    def values_of(asked):
        return {name: knob.value for name, knob in asked.items()}

    steps, asked = made({})
    found = {steps: values_of(asked)}
    limit = HOPELESS * counts_for(kernel, found[steps]).cycles()
    _, tiled = made({"t0.rule": "tiling"})
    starts = [{"t0.rule": rule} for rule in asked["t0.rule"].options]
    starts += [{"t0.rule": "tiling", "t0.vector axis": axis} for axis in tiled["t0.vector axis"].options]
    for attempt in range(10 * count):
        if attempt < len(starts):
            values = starts[attempt]
        else:
            values = dict(rng.choice([start for start in starts if start["t0.rule"] == "tiling"]))
            _, asked = made(values)
            names = [name for name in asked if name not in (*values, "t0.parallel loops")]
            values |= {name: rng.choice(asked[name].options) for name in rng.sample(names, min(3, len(names)))}
        steps, asked = made(values)
        if counts_for(kernel, values_of(asked)).cycles() < limit:
            found.setdefault(steps, values_of(asked))
        if len(found) == count:
            break
    return found


def measure(seeds, trials, path):
    """Times each kernel's schedules in turns, and keeps the least time of each, as noise only ever adds."""
    rng = random.Random()
    repeats = Repeats(count=1, min_seconds=0.0015, patience=1)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool, path.open("a") as file:
        for seed in seeds:
            description, kernel = random_kernel(seed)
            workload, settings = Workload(kernel, ((),)), settings_to_time(kernel, trials, rng)
            built = list(pool.map(functools.partial(build, workload, target=TARGET), settings))
            rounds = [[time_against(workload, built[0], one, repeats)[0] for one in built] for _ in range(ROUNDS)]
            seconds = np.min(rounds, axis=0).tolist()
            print(json.dumps({"seed": seed, "settings": list(settings.values()), "seconds": seconds}), file=file)
            print(f"{seconds[0] / min(seconds):5.2f} {seconds[0] * 1e6:7.0f} µs  {seed} {description}", flush=True)


def read_times(path):
    """Returns, for each kernel, the counts of its schedules and their seconds."""
    kernels = []
    for line in path.read_text().splitlines():
        row = json.loads(line)
        _, kernel = random_kernel(row["seed"])
        settings = [{name: tuple(v) if isinstance(v, list) else v for name, v in s.items()} for s in row["settings"]]
        kernels.append(([counts_for(kernel, values) for values in settings], np.array(row["seconds"])))
    return kernels


def fit(kernels):
    """Finds prices that rank the schedules well and give about their times. A cycle of the busiest unit costs one."""
    clock = math.log(CYCLES_PER_SECOND)
    present = np.log([*CORE_PRICES[1:], *MEMORY_PRICES])
    kernels = [([np.array(column) for column in zip(*counts, strict=True)], seconds) for counts, seconds in kernels]

    def prices(logarithms):
        values = np.exp(logarithms).tolist()
        return CoreCounts(1.0, *values[: len(CORE_PRICES) - 1]), MemoryCounts(*values[len(CORE_PRICES) - 1 :])

    def estimates(counts, logarithms):
        (core, memory, share), (core_prices, memory_prices) = counts, prices(logarithms)
        return loop_nests.overlapped(core @ core_prices, memory @ memory_prices) * share + LAUNCH_CYCLES

    def loss(logarithms):
        total = PRIOR_WEIGHT * np.square(logarithms - present).sum()
        for counts, seconds in kernels:
            estimated, measured = np.log(estimates(counts, logarithms)), np.log(seconds)
            chances = softmax(-estimated / SHARPNESS)  # of each schedule to be the first choice
            total += chances @ (measured - measured.min())
            total += ERROR_WEIGHT * np.hypot(estimated - measured - clock, NOISE).mean()
        return total

    def regret(logarithms):
        losses = [seconds[estimates(counts, logarithms).argmin()] / seconds.min() for counts, seconds in kernels]
        return statistics.geometric_mean(losses)

    fitted = minimize(loss, present, method="L-BFGS-B", tol=1e-5).x
    print(f"first choice over the best timed: {regret(present):.3f} now, and {regret(fitted):.3f} with these:")
    for group in prices(fitted):
        print(", ".join(f"{name}={price:.2g}" for name, price in group._asdict().items()))


def judge(seeds, trials, folder):
    """The best of many noisy times is partly luck, so the search's winner is timed afresh."""
    losses = []
    quick, careful = Limits(repeat=2, min_repeat_ms=1.5), Limits(repeat=20)
    with LocalTrialRunner(TARGET, quick) as searching, LocalTrialRunner(TARGET, careful) as checking:
        for seed in seeds:
            description, kernel = random_kernel(seed)
            space = functools.partial(default_schedule, kernel, TARGET)
            workload = Workload(kernel, ((),))
            task = Task(description, 1, 0, 1, (), (), TARGET, workload, space, kernel_key(kernel), None)
            tuner = Tuner([task], Records(folder / f"{seed}.jsonl", TARGET), "evolution", seed, ())
            tuner.run(searching, Budget(trials, math.inf, math.inf))
            loss = 1.0
            if leader := tuner.progress[0].leader:
                (outcome,) = checking.measure(workload, space(Knobs()).steps, [leader.trial.steps])
                loss = max(outcome.baseline / outcome.seconds, 1.0)
            losses.append(loss)
            print(f"{loss:5.2f}  {tuner.invalid} invalid  {description}", flush=True)
    within = sum(loss <= 1.1 for loss in losses)
    print(
        f"the default over the search's best: {statistics.geometric_mean(losses):.2f} as the geometric mean, "
        f"{statistics.median(losses):.2f} as the median, {max(losses):.2f} at worst; "
        f"{within} of {len(losses)} within 10%"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["fit", "judge"])
    parser.add_argument(
        "--kernels", type=int, help=f"by default {FITTED_KERNELS} to fit, and {JUDGED_KERNELS} to judge"
    )
    parser.add_argument("--trials", type=int, help=f"by default {FITTED_TRIALS} to fit, and {JUDGED_TRIALS} to judge")
    parser.add_argument("--times", type=Path, default=Path("cost_model.jsonl"))
    options = parser.parse_args()
    if options.action == "fit":
        count = FITTED_KERNELS if options.kernels is None else options.kernels
        measure(range(count), options.trials or FITTED_TRIALS, options.times)
        fit(read_times(options.times))
        return
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(UNSEEN_SEEDS, UNSEEN_SEEDS + (options.kernels or JUDGED_KERNELS))
        judge(seeds, options.trials or JUDGED_TRIALS, Path(folder))


if __name__ == "__main__":
    main()
