"""Measures a saved and an exported model: the time to load, the latency beside Python's, and the runtime's size.

    python benchmarks/shipping.py [--threads N] [--rounds R] [NAME ...]

Loading is timed in a fresh process, after its imports, with the file in the page cache. Needs make and g++.
"""

import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo

import tilewright as tw

LOAD = """
import sys, time, numpy, tilewright
feeds, start = dict(numpy.load(sys.argv[2])), time.perf_counter()
tilewright.load(sys.argv[1]).run(feeds)
print(time.perf_counter() - start)
"""


def output_of(*command, folder=None):
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def in_python(model, feeds):
    median = model.benchmark(feeds).median
    time.sleep(0.1)  # lets its threads stop spinning
    return median


def in_cpp(folder, files):
    return (
        float(re.search(r"median (\S+) ms", output_of("./example", "--seconds", "1", *files, folder=folder))[1]) / 1e3
    )


def measure(name, options, folder):
    path, feeds = zoo.load(name)
    model = tw.compile(path, {name: x.shape for name, x in feeds.items()}, threads=options.threads)
    model.save(saved := folder / "model.twm")
    model.export(folder)
    output_of("make", folder=folder)
    files = [folder / f"input_{n}.npy" for n in range(len(feeds))]
    for file, value in zip(files, model.inputs, strict=True):
        np.save(file, feeds[value.name])
    loads = [float(output_of(sys.executable, "-c", LOAD, saved, path.with_suffix(".npz"))) for _ in range(3)]
    print(f"{name}: load and first run {statistics.median(loads):.3f} s, of {saved.stat().st_size / 1e6:.0f} MB")
    print(f"  runtime and tables: {(folder / 'model_interface.o').stat().st_size / 1e3:.0f} KB")
    engines = {
        "Python": functools.partial(in_python, model, feeds),
        "loaded": functools.partial(in_python, tw.load(saved), feeds),
        "C++": functools.partial(in_cpp, folder, files),
    }
    rounds = np.array([[engine() for engine in engines.values()] for _ in range(options.rounds)])
    for engine, times in zip(engines, rounds.T, strict=True):
        print(f"  {engine:7} {np.median(times) * 1e3:7.2f} ms, {np.median(times / rounds[:, 0]):.3f} of Python's")
    np.testing.assert_array_equal(np.load(folder / "output_0.npy"), model.run(feeds)[0])


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.set_defaults(names=["resnet50"])
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, options, Path(folder))


if __name__ == "__main__":
    main()
