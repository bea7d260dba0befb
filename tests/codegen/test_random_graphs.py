"""A short run of the random graphs, and the faults that longer runs have found."""

import numpy as np
import pytest
from operator_checks import check
from reference import parse
from small_models import noise
from small_network import with_weights

import tilewright as tw

pytest.importorskip("onnxruntime")

import random_graphs

pytestmark = pytest.mark.long


def test_random_graphs_agree_with_onnxruntime():
    assert list(random_graphs.faults(range(50))) == []


def test_a_seed_always_gives_the_same_graph():
    assert random_graphs.random_case(7).model == random_graphs.random_case(7).model


def test_a_slightly_wrong_answer_is_noticed():
    class Off:
        def __init__(self, case):
            self.answers = iter([[y.runs[n] * y.dtype.type(1.01) for y in case.outputs] for n in range(2)])

        def run(self, _):
            return next(self.answers)

    cases = [random_graphs.random_case(seed) for seed in range(20)]
    noticed = [random_graphs.difference(case, lambda _, case=case: Off(case)) for case in cases]
    assert sum(map(bool, noticed)) >= 12


def test_an_empty_reduction_stays_within_its_partial_results():
    model = tw.compile(parse("(float[0] x) => (float[] y) { y = ReduceSum(x) }"), debug=True)
    assert model(np.zeros(0, np.float32)).tolist() == [0]


def test_a_fusion_tile_that_is_read_through_a_broadcast_has_a_bounded_size():
    text = """(float[n,16,m,5] x, float[k] d) => (float[] y)
        <int64[8] pads = {0,2,1,0,0,0,0,0}, int64[3] axes = {0,1,3}>
        { t = Tanh(x) p = Pad(t, pads) r = ReduceLogSumExp<keepdims=0>(p, axes) y = Mul(r, d) }"""
    check(text, {"x": noise(2, 16, 40, 5), "d": noise(41)}, dynamic_sizes=False)


def test_a_window_with_an_empty_axis_and_a_dynamic_one_is_not_unrolled():
    model = tw.compile(
        parse("(float[n,0,20] x) => (float[] y) <int64[2] a = {0,1}> { y = ReduceSum<keepdims=0>(x, a) }")
    )
    assert model(np.zeros((3, 0, 20), np.float32)).tolist() == [0] * 20


def test_a_product_of_which_nothing_is_read():
    text = """(float[7,5,6] x, float[7,64,6] z) => (float[] y)
        <int64[3] starts = {1,33,0}, int64[3] ends = {4,-3,-1}, int64[3] axes = {0,1,2}, int64[3] steps = {1,-2,1}>
        { p = MatMul(w, x) q = Mul(z, p) s = Slice(q, starts, ends, axes, steps) y = Neg(s) }"""
    feeds = {"x": noise(7, 5, 6), "z": noise(7, 64, 6)}
    assert tw.compile(with_weights(parse(text), w=noise(7, 64, 5)), threads=2).run(feeds)[0].shape == (3, 0, 5)
