"""A sum of float32 keeps its precision at any length, and under any schedule."""

import numpy as np
import onnx
import pytest
from reference import parse

import tilewright as tw
from tilewright import te

LENGTH = 1 << 20
TERM = np.float32(0.1)  # a plain loop over so many of these is 1% off
TARGETS = ["cpu", "opencl"]


def assert_sums_to(got, count):
    np.testing.assert_allclose(got, np.float64(TERM) * count, rtol=3e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("declared", "shape", "axes"),
    [
        (f"{LENGTH}, 2", (LENGTH, 2), [0]),
        ("n, 2", (LENGTH + 5, 2), [0]),
        ("n", (16 * LENGTH + 3,), [0]),
        ("a, b, 3, 2", (LENGTH // 16, 5, 3, 2), [0, 1, 2]),
    ],
)
def test_a_long_reduction(declared, shape, axes, target):
    model = parse(f"(float[{declared}] x) => (float[] y) {{ y = ReduceSum<axes={axes}>(x) }}", 11)
    assert_sums_to(tw.compile(model, target=target)(np.full(shape, TERM)), np.prod([shape[axis] for axis in axes]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_matrix_product_with_a_long_inner_axis(transposed, target):
    left = "k, 8" if transposed else "8, k"
    model = parse(f"(float[{left}] a, float[k, 8] b) => (float[8, 8] y) {{ y = Gemm<transA={transposed}>(a, b) }}")
    a, b = np.full((LENGTH, 8) if transposed else (8, LENGTH), TERM), np.ones((LENGTH, 8), np.float32)
    assert_sums_to(tw.compile(model, target=target)(a, b), LENGTH)


@pytest.mark.parametrize("debug", [False, True])
def test_a_schedule_that_keeps_its_sums_in_memory(debug):
    x, k = te.placeholder((LENGTH, 3), name="x"), te.reduce_axis(LENGTH)
    y = te.compute((3,), lambda i: te.sum(x[k, i], axis=k), name="y")
    graph = te.graph([x], [y])
    s = te.Schedule(graph)
    s[y].reorder(*s[y].reduce_axes, *s[y].axes)
    assert_sums_to(tw.compile(graph, schedule=s, debug=debug)(np.full((LENGTH, 3), TERM)), LENGTH)


def test_a_long_sum_keeps_infinities_and_nan():
    x = np.ones((5000, 4), np.float32)
    x[7, :3], x[4000, 2] = [np.inf, -np.inf, np.inf], -np.inf
    model = tw.compile(parse("(float[n, 4] x) => (float[4] y) { y = ReduceSum<axes=[0], keepdims=0>(x) }", 11))
    np.testing.assert_array_equal(model(x), [np.inf, -np.inf, np.nan, 5000])


def test_a_long_sum_of_constants():
    model = parse("() => (float[1, 2] y) { y = ReduceSum<axes=[0]>(x) }", 11)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((LENGTH, 2), TERM), "x"))
    assert_sums_to(tw.compile(model)(), LENGTH)
