"""Sorts give NumPy's stable order, however their rows are cut up and merged."""

import numpy as np
import pytest
from gpu import fuzz
from gpu.emulator import emulating
from reference import parse

import tilewright as tw
from tilewright import ops, te
from tilewright.api.model import prepare
from tilewright.driver.build import Build


def top_k(shape, count):
    x = te.placeholder(shape, name="x")
    counted = te.placeholder(("k",), "bool", name="counted")
    return te.graph([x, counted], ops.top_k(x, counted.shape[0] if count == "k" else count))


def assert_sorts(model, rows, length, count):
    data = np.random.default_rng(length).integers(0, length // 3 + 2, (rows, length)).astype(np.float32)  # with ties
    values, positions = model(data, np.zeros(count, bool))
    wanted = np.argsort(-data, kind="stable")[:, :count]
    np.testing.assert_array_equal(positions, wanted)
    np.testing.assert_array_equal(values, np.take_along_axis(data, wanted, 1))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_dynamic_sizes_on_any_number_of_threads(threads):
    model = tw.compile(top_k(("rows", "n"), "k"), threads=threads)
    for rows, length in [(0, 5), (1, 0), (1, 1), (3, 2049), (1, 4097), (2, 20_011), (1, 30_000)]:
        for count in {0, min(length, 1), length // 100, length // 2, length}:
            assert_sorts(model, rows, length, count)


@pytest.mark.parametrize("count", [3, 3000, 9001])
def test_one_fixed_row_has_a_task_for_each_thread(count):
    model = tw.compile(top_k((1, 9001), count), threads=4, debug=True)
    assert "parallel(4)" in model.source("loops")
    assert_sorts(model, 1, 9001, count)


def test_on_an_emulated_card():
    with emulating(fuzz.GPUS[0]):
        dynamic, fixed = (tw.compile(top_k(*case), target="cuda") for case in ((("rows", "n"), "k"), ((2, 300), 40)))
        for rows, length, count in [(1, 0, 0), (2, 31, 31), (1, 33, 5), (3, 1000, 70), (1, 257, 257)]:
            assert_sorts(dynamic, rows, length, count)
        assert_sorts(fixed, 2, 300, 40)


def test_on_each_api(target):
    assert_sorts(tw.compile(top_k((2, "n"), "k"), target=target), 2, 500, 100)


def test_sorts_scans_and_scatters_stay_on_the_device():
    model = parse("""(float[9,700] x, int64[5,1] at) => (float[] y) <int64[1] k = {5}, int64 axis = {1}> {
        sums = CumSum(x, axis)  best, i = TopK<axis=0>(sums, k)  y = ScatterND(x, at, best) }""")
    compiler, request = prepare(model, None, "cuda:sm_90", 2, None, False)
    assert not Build(compiler.program(request), compiler.target).modules[:-1]  # only the host program is for the CPU
