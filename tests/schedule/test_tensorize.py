"""`tensorize` uses a matrix instruction, or says why it cannot."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import te


def matmul(dtype, accumulator, m, k, n):
    a, b, step = te.placeholder((m, k), dtype, "a"), te.placeholder((k, n), dtype, "b"), te.reduce_axis(k)
    c = te.compute(
        (m, n), lambda i, j: te.sum(te.cast(a[i, step], accumulator) * te.cast(b[step, j], accumulator), axis=step)
    )
    s = te.Schedule(te.graph([a, b], [c]))
    return s, s[c]


def for_vectors(dtype="int16", k=24, count=2, is_packed=True, is_vectorized=True):
    s, c = matmul(dtype, "int32", 5, k, 12)
    (i, j), (outer, steps) = c.axes, c.split(*c.reduce_axes, count)
    if is_packed:
        packed = c.cache_read("b")
        rows, neighbours = packed.split(packed.axes[0], count)
        packed.store_as(rows, packed.axes[1], neighbours)
    c.reorder(i, outer, steps, j)
    c.tensorize(steps)
    if is_vectorized:
        c.vectorize(j)
    return s


def for_a_warp(count=16):
    s, c = matmul("float16", "float32", 16, 16, 8)
    outer, steps = c.split(*c.reduce_axes, count)
    (row, down), (across, column) = c.split(c.axes[0], 8), c.split(c.axes[1], 2)
    c.reorder(outer, down, across, steps, row, column)
    c.bind(down, "thread")
    c.bind(across, "thread")
    c.tensorize(steps)
    return s


def test_loops_that_fit_become_the_instruction():
    s = for_vectors()
    assert "pmaddwd" in tw.compile(s.graph, schedule=s, target="x86-64").source("asm")
    s = for_a_warp()
    assert (
        "multiply_float16("
        in tw.compile(s.graph, schedule=s, target="cuda:sm_80").source("cuda").partition("__launch_bounds__")[2]
    )


@pytest.mark.parametrize("debug", [False, True])
def test_the_values_are_those_of_the_loop(debug):
    s, rng = for_vectors(), np.random.default_rng(0)
    a, b = (rng.integers(-3000, 3000, shape, np.int16) for shape in [(5, 24), (24, 12)])
    got = tw.compile(s.graph, schedule=s, target="x86-64", debug=debug)(a, b)
    np.testing.assert_array_equal(got, np.int32(a) @ np.int32(b))


@pytest.mark.parametrize(
    ("schedule", "target", "reason"),
    [
        (lambda: for_vectors("uint16"), "haswell", "no instruction for uint16 x uint16 -> int32 .*int16 x int16"),
        (lambda: for_vectors(), "cortex-a53", "it has none"),
        (lambda: for_vectors(count=4), "haswell", "pmaddwd takes 2 steps, and the loop has 4"),
        (lambda: for_vectors(k=23), "haswell", "cut short"),
        (lambda: for_vectors(is_packed=False), "haswell", "neighbours in b"),
        (lambda: for_vectors(is_vectorized=False), "haswell", "only unrolled, vector and reduction loops"),
        (lambda: for_a_warp(count=8), "cuda:sm_80", "16 steps of the sum"),
        (lambda: for_a_warp(), "cuda:sm_75", "it has none"),
    ],
)
def test_a_refusal_gives_the_reason(schedule, target, reason):
    s = schedule()
    with pytest.raises(tw.ScheduleError, match=f"cannot be tensorized, as .*{reason}"):
        tw.compile(s.graph, schedule=s, target=target)
