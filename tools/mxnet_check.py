"""Compares full-size checkpoints with MXNet's outputs, and tunes them, all from a thread with a 256 KB stack.

mxnet-env/bin/python tools/mxnet_fixtures.py --full models arcface
python tools/mxnet_check.py models/arcface --trials 8
"""

import argparse
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tilewright as tw

STACK_BYTES = 256 << 10
TOLERANCE = 1e-4  # as a share of an output's largest magnitude


def matches(label, model, feeds, expected):
    pairs = zip(model.run(feeds), expected, strict=True)
    error = np.max(
        [np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else 1 for got, want in pairs]
    )
    print(f"{label}: differs from MXNet by {error:.1e} of the largest value", flush=True)
    return error <= TOLERANCE


def check(prefix, trials):
    with np.load(f"{prefix}.npz") as sample:
        feeds = {name.removeprefix("in:"): sample[name] for name in sample if name.startswith("in:")}
        expected = [sample[name] for name in sample if name.startswith("out:")]
    graph = tw.from_mxnet(prefix, shapes={name: x.shape for name, x in feeds.items()})
    holds = matches(prefix.name, tw.compile(graph), feeds, expected)
    if trials:
        tasks = tw.tasks(graph)
        with tempfile.TemporaryDirectory() as folder:
            result = tw.tune(graph, records=Path(folder) / "records.jsonl", trials=trials)
            print(f"{prefix.name}: {len(tasks)} tasks, {result.trials} trials, {result.invalid} invalid")
            holds &= matches(f"{prefix.name}, tuned", result.compile(), feeds, expected)
        holds &= result.trials > result.invalid
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=0, help="of tuning, for each model")
    options = parser.parse_args()
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        held = list(pool.map(lambda prefix: check(prefix, options.trials), options.prefixes))
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
