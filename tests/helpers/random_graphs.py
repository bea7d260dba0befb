"""Compiles seeded random graphs, and compares their answers with ONNX Runtime's.

python tests/helpers/random_graphs.py FIRST COUNT [--debug] [--target NAME] [--show]

Unless options say otherwise, a share of the seeds use debug mode, and a share use older processors.
"""

import argparse
import contextlib
import functools
import platform
import random
import sys
import time
import traceback
from dataclasses import dataclass

import numpy as np
import onnx
from graph_grower import RejectedError, Value, names_read
from graph_recipes import RandomGraph
from isolation import isolated
from reference import Interpreted

import tilewright as tw

OLDER_TARGETS = ["haswell", "x86-64-v2"] if platform.machine() in ("x86_64", "AMD64") else []
SECONDS_A_GRAPH = 60


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]  # for each run
    outputs: list[Value]


def random_case(seed):
    rng = random.Random(seed)
    while True:
        graph = RandomGraph(rng)
        with contextlib.suppress(RejectedError):
            graph.start()
            graph.grow(rng.randint(3, rng.choice([5, 5, 8, 8, 25])))  # compile time grows with the count
        if len(graph.nodes) >= 3:
            break
    read = {name for node in graph.nodes for name in names_read([node])}
    outputs = [y for y in graph.results[:-1] if graph.chance(0.05 if y.name in read else 0.9)] + graph.results[-1:]
    rng.shuffle(outputs)
    return Case(*graph.model(outputs), outputs)


def difference(case, engine):
    """How an engine's answers differ from ONNX Runtime's, or None."""
    try:
        model = engine(case.model)
        answers = [model.run(feeds) for feeds in case.feeds]
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {place.filename}:{place.lineno}: {str(error)[:300]}"
    for run, answer in enumerate(answers):
        for got, output in zip(answer, case.outputs, strict=True):
            want, where = output.runs[run], f"{output.name} in run {run}"
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"{where} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            error = np.abs(got.astype(np.float64) - want).max(initial=0)
            if not error <= output.tolerance(run):
                return f"{where} is off by {error:.3g}, where {output.tolerance(run):.3g} is allowed"
    return None


def fault(seed, debug=False, target=None):
    rng = random.Random(f"options {seed}")
    usual = {
        "debug": rng.random() < 0.2,
        "target": rng.choice(["cpu"] * 4 + OLDER_TARGETS),
        "threads": rng.randint(1, 3),
    }
    options = usual | {"debug": debug or usual["debug"], "target": target or usual["target"]}
    case = random_case(seed)
    if (found := difference(case, functools.partial(tw.compile, **options))) is None:
        return None
    return f"in the {'front end' if difference(case, Interpreted) else 'compiler'}, with {options}: {found}"


def faults(seeds, **options):
    trials = isolated(functools.partial(fault, **options), seeds, SECONDS_A_GRAPH)
    return (f"seed {seed}: {found}" for seed, found in trials if found)


def _with_progress(seeds):
    for done, seed in enumerate(seeds):
        if done and done % 200 == 0:
            print(f"{done} done", file=sys.stderr, flush=True)
        yield seed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--debug", action="store_true", help="use debug mode for every graph")
    parser.add_argument("--target", help="use this target for every graph")
    parser.add_argument("--show", action="store_true", help="print the graphs first")
    arguments = parser.parse_args()
    seeds, start, count = range(arguments.first, arguments.first + arguments.count), time.monotonic(), 0
    for seed in seeds if arguments.show else ():
        graph = random_case(seed).model.graph
        for weight in graph.initializer:
            array = onnx.numpy_helper.to_array(weight)
            print(weight.name, array.dtype, list(array.shape), array.tolist() if array.size <= 12 else "")
        graph.ClearField("initializer")
        print(onnx.printer.to_text(graph))
    for found in faults(_with_progress(seeds), debug=arguments.debug, target=arguments.target):
        count += 1
        print(found, flush=True)
    print(f"{count} faults in {len(seeds)} graphs, in {time.monotonic() - start:.0f} s")
    return bool(count)


if __name__ == "__main__":
    sys.exit(main())
