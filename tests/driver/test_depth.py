"""Nothing recurses on the depth of a graph: deep ones compile, print, run and are freed on a small stack."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import parse

import tilewright as tw

pytestmark = pytest.mark.long

NODES = 10_000
STACK_BYTES = 256 * 1024
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(1, 2, 3, 4)
# One step of each graph, from {a} to {b}, and the same step in NumPy.
STEPS = {
    "chain": ("t{b} = Add({a}, small)  {b} = Sin(t{b})", lambda x: np.sin(x + np.float32(1e-6))),
    "ladder": ("s{b} = Sin({a})  t{b} = Add(s{b}, {a})  {b} = Mul(t{b}, half)", lambda x: (np.sin(x) + x) / 2),
    "transposed": (
        "s{b} = Conv({a}, swap)  t{b} = Transpose<perm=[0,2,3,1]>(s{b})  u{b} = Neg(t{b})"
        "  {b} = Transpose<perm=[0,3,1,2]>(u{b})",
        lambda x: -x[:, ::-1],
    ),
}


def deep(kind, nodes):
    text, step = STEPS[kind]
    steps = nodes // text.count(" = ") | 1
    body = "\n".join(text.format(a=f"v{n}", b=f"v{n + 1}") for n in range(steps))
    want = X
    for _ in range(steps):
        want = step(want)
    weights = "float small = {1e-6}, float half = {0.5}, float[2,2,1,1] swap = {0,1,1,0}"
    return parse(f"(float[1,2,3,4] v0) => (float[1,2,3,4] v{steps}) <{weights}> {{ {body} }}"), want


def on_a_small_stack(work):
    limit, usual = sys.getrecursionlimit(), threading.stack_size(STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work).result()
            pool.submit(gc.collect).result()
    finally:
        stack_bytes = threading.stack_size(usual)
    assert (sys.getrecursionlimit(), stack_bytes) == (limit, STACK_BYTES)
    return result


@pytest.mark.parametrize("kind", STEPS)
def test_a_deep_graph_runs(kind):
    model, want = deep(kind, NODES)
    np.testing.assert_allclose(on_a_small_stack(lambda: tw.compile(model)(X)), want, rtol=1e-3)


@pytest.mark.parametrize("stage", ["graph", "loops"])
def test_a_deep_graph_prints(stage):
    model, _ = deep("ladder", 2 * sys.getrecursionlimit())
    assert "sin(" in on_a_small_stack(lambda: tw.compile(model).source(stage))
