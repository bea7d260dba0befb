"""Measures fixed costs: compiling each model cold and from the cache, and calling a model of one node.

    python benchmarks/startup.py [--threads N] [NAME ...]

Each compile has a fresh process. Its time includes importing tilewright, and its peak memory includes one run.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import zoo

ONE_NODE = '<ir_version: 10, opset_import: ["": 20]> one (float[16] x) => (float[16] y) { y = Relu(x) }'
CALLS = 20_000


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compile_cost(path, feeds, threads, cache):
    """Seconds, and peak megabytes."""
    os.environ["TILEWRIGHT_CACHE"] = cache
    os.environ.pop("TILEWRIGHT_CACHE_MB", None)
    start = time.perf_counter()
    import tilewright as tw

    model = tw.compile(path, {name: x.shape for name, x in feeds.items()}, threads=threads)
    seconds = time.perf_counter() - start
    model.run(feeds)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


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
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(f"{'model':16} {'file':>8} {'cold':>8} {'peak':>8} {'cached':>8} {'peak':>8}")
    for name in options.names:
        path, feeds = zoo.load(name)
        with tempfile.TemporaryDirectory() as cache:
            costs = [in_fresh_process(compile_cost, path, feeds, options.threads, cache) for _ in ("cold", "cached")]
        cells = (f"{seconds:6.2f} s {megabytes:5.0f} MB" for seconds, megabytes in costs)
        print(f"{name:16} {path.stat().st_size / 1e6:5.0f} MB", *cells, flush=True)
    ours, theirs = in_fresh_process(call_costs, options.threads)
    print(f"a call of one node: tilewright {ours * 1e6:.2f} us, onnxruntime {theirs * 1e6:.2f} us")


if __name__ == "__main__":
    main()
