"""Measures fixed costs: compiling each model, and calling a model of one node.

    python benchmarks/startup.py [--threads N] [--beside SOURCE] [NAME ...]

A model is compiled with an empty cache, then again, and then with other weights. Each compile has a fresh process,
whose import of tilewright is timed apart. `--beside` names the `src` of another checkout, for cold compiles too.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shipped
import zoo
from memory import peak_megabytes

ONE_NODE = '<ir_version: 10, opset_import: ["": 20]> one (float[16] x) => (float[16] y) { y = Relu(x) }'
CALLS = 20_000


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Cost(NamedTuple):
    importing: float
    compiling: float
    peak_megabytes: int


def compile_cost(path, threads, cache, source=None):
    os.environ["TILEWRIGHT_CACHE"] = cache
    os.environ.pop("TILEWRIGHT_CACHE_MB", None)
    if source:
        sys.path.insert(0, source)
    start = time.perf_counter()
    import tilewright as tw

    imported = time.perf_counter()
    tw.compile(path, threads=threads)
    seconds = time.perf_counter() - imported
    return Cost(imported - start, seconds, peak_megabytes())


def write_with_other_weights(path, destination):
    import onnx

    model, rng = onnx.load(path), np.random.default_rng(0)
    constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
    for tensor in (*model.graph.initializer, *constants):
        if len(tensor.dims) > 1 and (array := onnx.numpy_helper.to_array(tensor)).dtype.kind == "f" and array.size > 64:
            factors = rng.uniform(0.9, 1.1, array.shape[-1]).astype(array.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array * factors, tensor.name))
    onnx.save(model, destination)


def measure(name, options):
    """Prints a row, and returns the costs of the cold compiles: this checkout's, and the other's."""
    path, _ = (shipped if name in shipped.MODELS else zoo).load(name)
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as scratch:
        other = options.beside and in_fresh_process(compile_cost, path, options.threads, scratch, options.beside)
        cold = in_fresh_process(compile_cost, path, options.threads, cache)
        packed = max(entry.stat().st_size for entry in Path(cache).rglob("model-*")) >> 20
        cached = in_fresh_process(compile_cost, path, options.threads, cache)
        in_fresh_process(write_with_other_weights, path, changed := Path(scratch) / "changed.onnx")
        again = in_fresh_process(compile_cost, changed, options.threads, cache)
    seconds = cold.importing, cold.compiling, again.compiling, cached.compiling
    beside = f"{other.compiling:8.1f}{other.peak_megabytes:8}" if other else ""
    print(f"{name:14}{''.join(f'{x:8.1f}' for x in seconds)}{packed:8}{cold.peak_megabytes:8}{beside}", flush=True)
    return cold, other


def call_costs(threads):
    """Seconds for a call in tilewright, and in ONNX Runtime."""
    import onnx

    import tilewright as tw
    from tilewright.api.cli.engines import onnxruntime_session

    data = onnx.parser.parse_model(ONE_NODE).SerializeToString()
    model, session = tw.compile(data, threads=threads), onnxruntime_session(data, threads)
    feeds = {"x": np.ones(16, np.float32)}
    calls = (lambda: model.run(feeds), lambda: session.run(None, feeds))
    return np.min([[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(7)], axis=0) / CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*zoo.MODELS, *shipped.MODELS])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--beside", metavar="SOURCE")
    options = parser.parse_args()
    titles = ["import", "cold", "others", "cached", "packed", "peak"] + ["beside", "peak"] * bool(options.beside)
    print(f"{'s and MB':14}{''.join(f'{title:>8}' for title in titles)}")
    costs = [measure(name, options) for name in options.names]
    if options.beside:
        ratio = statistics.geometric_mean(other.compiling / cold.compiling for cold, other in costs)
        print(f"cold compiles are {ratio:.2f} times as fast as the other checkout's")
    ours, theirs = in_fresh_process(call_costs, options.threads)
    print(f"a call of one node: tilewright {ours * 1e6:.2f} us, onnxruntime {theirs * 1e6:.2f} us")


if __name__ == "__main__":
    main()
