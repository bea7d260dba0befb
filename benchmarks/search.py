"""Measures the tuner on ResNet-18: its trials a minute, and how soon evolution reaches random search's best.

    python search.py [--seconds S] [--trials N] [--seeds N] [--kernels N]

The second part runs random search for N trials on each of the heaviest kernels, once for each seed. The best of many
noisy times is partly luck, so both searches are judged by times taken afresh, and "reaching" is coming within 1%.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

from zoo import ZOO

import tilewright as tw
from tilewright.driver.records import Records
from tilewright.schedule.knobs import Knobs
from tilewright.tuning.local import LocalTrialRunner
from tilewright.tuning.measure import Limits
from tilewright.tuning.tuner import Budget, Tuner

MODEL = ZOO / "resnet18.onnx"
NEAR = 1.01


def throughput(seconds, folder):
    times = []
    result = tw.tune(
        MODEL,
        records=folder / "all.jsonl",
        seconds=seconds,
        threads=2,
        callbacks=[lambda _: times.append(time.monotonic())],
    )
    rate = 60 * (len(times) - 1) / (times[-1] - times[0])
    print(f"{rate:.0f} trials a minute; {result.invalid} of {result.trials} invalid", flush=True)


def leaders(task, strategy, trials, seed, folder, benches):
    """Each trial that was the best so far: its number, and its time over the default's when measured again."""
    records = Records(folder / f"{task.name}-{strategy}-{seed}.jsonl", task._target)
    Tuner([task], records, strategy, seed, ()).run(benches[0], Budget(trials, math.inf, math.inf))
    found, best = [], math.inf
    for number, record in enumerate(records.all, 1):
        if record.ratio < best:
            best = record.ratio
            found.append((number, record.steps))
    outcomes = benches[1].measure(task._workload, task._space(Knobs()).steps, [steps for _, steps in found])
    return [(number, outcome.seconds / outcome.baseline) for (number, _), outcome in zip(found, outcomes, strict=True)]


def compare(task, options, folder):
    goals, needed = [], []
    with (
        LocalTrialRunner(task._target, Limits()) as quick,
        LocalTrialRunner(task._target, Limits(repeat=30)) as careful,
    ):
        for seed in range(options.seeds):
            by_chance = leaders(task, "random", options.trials, seed, folder, (quick, careful))
            goals.append(min(ratio for _, ratio in by_chance))
            # The search starts from the default, which is its trial number 0.
            found = [(0, 1.0)]
            if NEAR * goals[-1] < 1:
                found += leaders(task, "evolution", options.trials // 3, seed, folder, (quick, careful))
            needed.append(next((number for number, ratio in found if ratio <= NEAR * goals[-1]), math.inf))
    print(
        f"{task.name}: random search reaches {statistics.median(goals):.3f} of the default's time; "
        f"evolution needs {statistics.median(needed)} trials for that (each seed: {needed})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--kernels", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        throughput(options.seconds, folder := Path(name))
        for task in tw.tasks(MODEL, threads=2)[: options.kernels]:
            compare(task, options, folder)


if __name__ == "__main__":
    main()
