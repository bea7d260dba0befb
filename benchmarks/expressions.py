"""Times tensor expressions, untuned and tuned, beside NumPy's matrix product and beside PyTorch.

    python expressions.py [--seconds S] [--threads N] [NAME ...]

The engines take turns, and each result is checked against the peer's.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch

import tilewright as tw
from tilewright import ops, te


def product():
    a, b = te.placeholder((128, 768), name="a"), te.placeholder((768, 3072), name="b")
    k = te.reduce_axis(768)
    c = te.compute((128, 3072), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    return te.graph([a, b], [c]), "numpy", np.matmul


def capsules():
    """A convolution whose elements are 4x4 matrices."""
    x, w = te.placeholder((18, 18, 32, 4, 4), name="x"), te.placeholder((3, 3, 32, 4, 32, 4), name="w")
    i, j, c, k = (te.reduce_axis(size) for size in (3, 3, 32, 4))
    y = te.compute(
        (16, 16, 4, 32, 4),
        lambda h, v, p, f, q: te.sum(x[h + i, v + j, c, p, k] * w[i, j, c, k, f, q], axis=[i, j, c, k]),
    )

    def peer(x, w):
        return torch.einsum("hvcpkij,ijckfq->hvpfq", x.unfold(0, 3, 1).unfold(1, 3, 1), w)

    return te.graph([x, w], [y]), "torch.compile", _compiled(peer)


def distances():
    """The squared Euclidean distance transform of a sampled function, as a min-plus product along each axis."""
    f = te.placeholder((384, 384), name="f")
    k, r = te.reduce_axis(384), te.reduce_axis(384)
    cost = te.compute((384, 384), lambda i, j: te.cast((i - j) * (i - j), "float32") * 1e-3)
    down = te.compute((384, 384), lambda i, j: te.min(cost[i, k] + f[k, j], axis=k))
    both = te.compute((384, 384), lambda i, j: te.min(down[i, r] + cost[r, j], axis=r))
    steps = torch.arange(384.0)
    table = (steps[:, None] - steps) ** 2 * 1e-3

    def peer(f):
        return ((table[:, :, None] + f).amin(1)[:, :, None] + table).amin(1)

    return te.graph([f], [both]), "torch.compile", _compiled(peer)


def stencil():
    """A separable 5x5 blur."""
    x = te.placeholder((1028, 1028), name="x")

    def blur(at):
        return (at(0) + at(4) + 4 * (at(1) + at(3)) + 6 * at(2)) * (1 / 16)

    across = te.compute((1028, 1024), lambda i, j: blur(lambda n: x[i, j + n]))
    both = te.compute((1024, 1024), lambda i, j: blur(lambda n: across[i + n, j]))

    def peer(x):
        across = blur(lambda n: x[:, n : n + 1024])
        return blur(lambda n: across[n : n + 1024])

    return te.graph([x], [both]), "torch.compile", _compiled(peer)


def attention():
    """Causal, with 8 heads of 2,048 tokens."""
    operands = [te.placeholder((1, 8, 2048, 64), name=name) for name in "qkv"]

    def peer(*arrays):
        return torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, arrays), is_causal=True).numpy()

    return te.graph(operands, [ops.attention(*operands, is_causal=True)]), "PyTorch", peer


def _compiled(function):
    fast = torch.compile(function)
    return lambda *arrays: fast(*map(torch.from_numpy, arrays)).numpy()


def latency(run, arrays):
    time.sleep(0.15)  # lets the last engine's threads stop spinning
    times = []
    while len(times) < 5 or sum(times) < 0.15:
        start = time.perf_counter()
        run(*arrays)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main():
    cases = {case.__name__: case for case in (product, capsules, distances, stencil, attention)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(cases))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int, default=2, help="NumPy's are set by OPENBLAS_NUM_THREADS")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for name in options.names:
        graph, peer_name, peer = cases[name]()
        arrays = [np.random.default_rng(0).random(value.shape, np.float32) for value in graph.inputs]
        engines = {peer_name: peer, "untuned": tw.compile(graph, threads=options.threads)}
        if options.seconds:
            with tempfile.TemporaryDirectory() as folder:
                engines["tuned"] = tw.tune(
                    graph, records=f"{folder}/records.jsonl", seconds=options.seconds, threads=options.threads
                ).compile()
        for engine in engines.values():
            np.testing.assert_allclose(engine(*arrays), peer(*arrays), rtol=1e-4, atol=1e-5)
        rounds = np.array([[latency(engine, arrays) for engine in engines.values()] for _ in range(7)])
        cells = (
            f"{engine} {np.median(times) * 1e3:.3f} ms ({np.median(rounds[:, 0] / times):.2f}x)"
            for engine, times in zip(engines, rounds.T, strict=True)
        )
        print(f"{name:10}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
