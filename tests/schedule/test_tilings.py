"""Every structure that the rules derive computes the same values, and the default picks a fitting one.

Set RANDOM_TILINGS to try more seeds.
"""

import itertools
import os
import random
import re

import numpy as np
import pytest
from compiled_graphs import RUNNABLE, compiled
from random_kernels import RandomKernel
from reference import Interpreted, parse
from small_network import built, with_weights

from tilewright.api.model import prepare
from tilewright.driver.build import Build
from tilewright.ir.interpret import Interpreter
from tilewright.runtime.runner import Runner
from tilewright.schedule.cost.accesses import Access
from tilewright.schedule.default import default_schedule
from tilewright.schedule.knobs import Knobs

SEEDS = range(int(os.environ.get("RANDOM_TILINGS", "24")))

# The declared shape of x, the shape that it is fed with, the nodes, and the shapes of the weights.
OPERATORS = [
    ("2,5,h,w", (2, 5, 11, 21), "c = Conv<pads=[1,2,1,2]>(x, A)  y = Relu(c)", {"A": (3, 5, 3, 5)}),
    ("1,9,13,19", (1, 9, 13, 19), "y = Conv<pads=[2,2,2,2], group=9, strides=[1,2]>(x, A)", {"A": (9, 1, 5, 5)}),
    (
        "n,4,h,17",
        (2, 4, 9, 17),
        "a = Conv(x, A)  b = Conv<pads=[1,1,1,1], group=20>(a, B)  c = Relu(b)  y = Conv(c, C)",
        {"A": (20, 4, 1, 1), "B": (20, 1, 3, 3), "C": (2, 20, 1, 1)},
    ),
    ("m,k", (13, 77), "t = Transpose(x)  p = MatMul(x, t)  y = Abs(p)", {}),
    ("37,150", (37, 150), "p = MatMul(x, A)  y = Add(p, B)", {"A": (150,), "B": (37,)}),
    ("5,k,43", (5, 29, 43), "m = ReduceMax(x, one)  d = Sub(x, m)  y = ReduceSum(d, one)", {}),
    ("1,3,30,w", (1, 3, 30, 26), "y = MaxPool<kernel_shape=[7,5], pads=[3,2,3,2]>(x)", {}),
    ("1,6,40", (1, 6, 40), "y = ConvTranspose<strides=[3]>(x, A)", {"A": (6, 5, 6)}),
]


def whole_numbers(rng, shape):
    """Small enough for float32 to sum exactly, in any order."""
    return np.random.default_rng(rng.getrandbits(32)).integers(-2, 3, shape).astype(np.float32)


def at_random(rng):
    return lambda kernel, target: default_schedule(kernel, target, Knobs(otherwise=rng.choice))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_setting_for_an_operator(seed):
    rng = random.Random(seed)
    declared, shape, nodes, weights = OPERATORS[seed % len(OPERATORS)]
    model = parse(f"(float[{declared}] x) => (float[] y) <int64[1] one = {{1}}> {{ {nodes} }}")
    model = with_weights(model, **{name: whole_numbers(rng, size) for name, size in weights.items()})
    compiler, request = prepare(model, None, rng.choice(RUNNABLE).baseline, 2, None, False)
    build = Build(
        compiler.program(request),
        compiler.target,
        debug=seed % 3 == 0,
        scheduler=at_random(rng),
        algorithms=Knobs(otherwise=rng.choice),
    )
    feeds = {"x": whole_numbers(rng, shape)}
    np.testing.assert_array_equal(*Runner(build.executable()).run(feeds), *Interpreted(model).run(feeds))


@pytest.mark.parametrize("seed", [*SEEDS[::2], 116])  # the last has a reduction of one step
def test_any_setting_for_a_random_kernel(seed):
    case = RandomKernel(rng := random.Random(seed))
    run = compiled(case.ungrouped, rng.choice(RUNNABLE), debug=seed % 4 == 0, scheduler=at_random(rng))
    for arrays in (case.feeds(), case.feeds()):
        for got, want in zip(run(*arrays), Interpreter().run(case.graph, arrays), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def default_steps(text, processor="haswell", **weights):
    arrays = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in weights.items()}
    return built(with_weights(parse(text), **arrays), processor).text("schedule")


@pytest.mark.parametrize("processor", ["haswell", "skylake-avx512", "neoverse-n1"])
@pytest.mark.parametrize(
    "text",
    [
        "(float[900,700] a, float[700] b) => (float[] y) { y = MatMul(a, b) }",
        "(float[3,400] a, float[5000,400] b) => (float[] y) { y = Gemm<transB=1>(a, b) }",
    ],
)
def test_rows_that_run_along_k_are_dot_products(text, processor):
    assert re.search(r"vectorize\(t0_r0i\)", default_steps(text, processor))


def test_a_large_matrix_under_a_few_rows_is_read_by_k_blocks():
    steps = default_steps("(float[2,3000] a, float[3000,4096] b) => (float[] y) { y = MatMul(a, b) }")
    assert re.search(r"reorder\(.*t0_r0o+, .*t0_i1oi, ", steps)


def test_few_filters_over_a_fed_image_have_vectors_along_its_rows():
    steps = default_steps("(float[1,16,70,90] x) => (float[] y) { y = Conv(x, w) }", w=(2, 16, 5, 5))
    assert "vectorize(t0_i2i)" in steps


@pytest.mark.parametrize("seed", range(20))
def test_a_footprint_counts_each_element_of_a_window_once(seed):
    rng = random.Random(seed)
    step, row = rng.choice([1, 2]), rng.randint(40, 50)
    strides = (step * row, step, row, 1)  # x[step * h + r, step * w + s]
    extents = [rng.randint(1, 6), rng.randint(1, 6), rng.randint(step, 5), rng.randint(step, 5)]
    offsets = {np.dot(strides, at) for at in itertools.product(*map(range, extents))}
    assert Access(strides, 4, size=10**6).footprint(extents).elements == len(offsets)
