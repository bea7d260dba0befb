"""Measures the tuner on ResNet-18: its trials a minute, and how soon evolution reaches random search's best.

    python search.py [--seconds S] [--trials N] [--seeds N] [--kernels N]

The second part runs random search for N trials on each of the heaviest kernels, once for each seed. The best of many
noisy times is partly luck, so both searches are judged by times taken afresh, and "reaching" is coming within 1%.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from zoo import ZOO

import tilewright as tw
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.records import Records
from tilewright.tuning.measure import Bench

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
    print(f"{rate:.0f} trials a minute; {result.invalid} of {result.trials} invalid")


def leaders(task, strategy, trials, seed, folder):
    """Each trial that was the best so far: its number, and its time over the default's when measured again."""
    path = folder / f"{task.name}-{strategy}-{seed}.jsonl"
    tw.tune(task, records=path, trials=trials, strategy=strategy, seed=seed)
    found, best = [], float("inf")
    for number, record in enumerate(Records(path, task._target).all, 1):
        if record.ratio < best:
            best = record.ratio
            found.append((number, record.steps))
    default = task._space(Knobs()).steps
    with Bench(task._target, repeat=20) as bench:
        outcomes = bench.measure(task._workload, default, [steps for _, steps in found])
        return [
            (number, outcome.seconds / outcome.baseline) for (number, _), outcome in zip(found, outcomes, strict=True)
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--kernels", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        throughput(options.seconds, folder := Path(name))
        for task in tw.tasks(MODEL, threads=2)[: options.kernels]:
            goals, needed = [], []
            for seed in range(options.seeds):
                goals.append(min(ratio for _, ratio in leaders(task, "random", options.trials, seed, folder)))
                # The search starts from the default, which is its trial number 0.
                found = [(0, 1.0), *leaders(task, "evolution", options.trials // 3, seed, folder)]
                needed.append(next((number for number, ratio in found if ratio <= NEAR * goals[-1]), float("inf")))
            print(
                f"{task.name}: random search reaches {statistics.median(goals):.3f} of the default's time; "
                f"evolution needs {statistics.median(needed)} trials for that (each seed: {needed})",
                flush=True,
            )


if __name__ == "__main__":
    main()
