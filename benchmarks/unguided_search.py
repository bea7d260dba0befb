"""Measures whether the search finds good schedules by itself, with the cost model's ranking switched off.

    python unguided_search.py [--seconds S] [--guided-seconds S] [NAME ...]

Each knob's options are sorted by their values, so the search starts from plain loops with the smallest tiles, and the
order tells it nothing. It tunes the heaviest kernel of each operator. The best known schedule is the fastest of the
default, the winner of an ordinary search, and its own winner, all timed afresh.
"""

import argparse
import dataclasses
import math
import statistics
import tempfile
import time
from pathlib import Path

import single_operators

import tilewright as tw
from tilewright.driver.records import Records
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.local import LocalTrialRunner
from tilewright.tuning.measure import Limits
from tilewright.tuning.tuner import Budget, Tuner

NAMES = [
    "conv-grouped",
    "conv-to-3-channels",
    "conv-from-3-channels",
    "depthwise-7x7",
    "conv-transposed",
    "matmul-narrow",
    "matrix-by-vector",
    "vector-by-matrix",
    "rows-by-transpose",
    "sum-middle-axis",
]
NEAR = 1.1
FINAL_TRIALS = 9  # of each winner, in turns with the default


class Unranked(Knobs):
    """Passes each choice on with its options sorted."""

    def __init__(self, knobs):
        super().__init__()
        self._knobs = knobs

    def choice(self, name, options):
        return self._knobs.choice(name, sorted(options, key=lambda option: (option is not None, option or 0)))

    def _estimated_choice(self, name, options, estimate):
        return self.choice(name, options)


def search(task, seconds, runner, path):
    """Returns the tuner, and the steps of the best schedule that it found."""
    tuner = Tuner([task], Records(path, task._target), "evolution", 0, ())
    tuner.run(runner, Budget(math.inf, time.monotonic() + seconds, math.inf))
    leader = tuner.progress[0].leader
    return tuner, leader.trial.steps if leader else task._space(Knobs()).steps


def compare(name, options, folder):
    """Returns the unguided winner's time over the best known, and its number of invalid trials."""
    path, _ = single_operators.load(name)
    task = tw.tasks(path, threads=2)[0]
    unguided = dataclasses.replace(task, _space=lambda knobs: task._space(Unranked(knobs)))
    with LocalTrialRunner(task._target, Limits()) as runner:
        tuner, found = search(unguided, options.seconds, runner, folder / f"{name}.jsonl")
        _, guided = search(task, options.guided_seconds, runner, folder / f"{name}-guided.jsonl")
        schedules = [unguided._space(Knobs()).steps, found, guided]
        outcomes = runner.measure(task._workload, task._space(Knobs()).steps, schedules * FINAL_TRIALS)
        ratios = [outcome.seconds / outcome.baseline for outcome in outcomes]
    first, last, with_ranking = (statistics.median(ratios[n :: len(schedules)]) for n in range(len(schedules)))
    loss = last / min(1, last, with_ranking)
    print(
        f"{name:22} {loss:5.2f} of the best known | of the default: {first:6.2f} at first, {last:4.2f} unguided, "
        f"{with_ranking:4.2f} guided | {tuner.trials} trials, {tuner.invalid} invalid",
        flush=True,
    )
    return loss, tuner.invalid


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--guided-seconds", type=float, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        losses, invalid = zip(*(compare(name, options, Path(folder)) for name in options.names), strict=True)
    print(f"{sum(loss <= NEAR for loss in losses)} of {len(losses)} within 10%; {sum(invalid)} invalid trials")


if __name__ == "__main__":
    main()
