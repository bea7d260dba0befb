import numpy as np
from numpy import float16, float32, inf, int32, int64, nan
from operator_checks import check, check_refused

from tilewright.errors import Error


def test_axes_are_an_attribute_in_old_opsets():
    text = "(float[2,3,2] x) => (float[3] y) { y = ReduceL2<axes=[0,-1], keepdims=0>(x) }"
    check(text, {"x": np.arange(12, dtype=float32).reshape(2, 3, 2)}, opset=11)


def test_sums_do_not_overflow_on_the_way():
    text = "(int32[2] a, float16[2] b) => (int32[1] y, float16[1] z) { y = ReduceMean(a)  z = ReduceL2(b) }"
    check(text, {"a": int32([2**31 - 1] * 2), "b": float16([3000, 4000])}, [int32([2**31 - 1]), float16([5000])])


def test_log_sum_exp_of_extremes():
    text = "(float[3,2] x) => (float[3] y) { y = ReduceLogSumExp<axes=[1], keepdims=0>(x) }"
    check(text, {"x": float32([[-inf, -inf], [inf, 0], [1000, 1000]])}, [float32([-inf, inf, 1000.6931])], opset=13)


def test_arg_max_finds_nan_and_breaks_ties():
    text = """(float[3,3] x) => (int64[3] first, int64[3] last)
        { first = ArgMax<axis=1, keepdims=0>(x)  last = ArgMax<axis=1, keepdims=0, select_last_index=1>(x) }"""
    check(text, {"x": float32([[1, nan, 5], [2, 2, 1], [-inf] * 3])}, [int64([1, 0, 0]), int64([1, 1, 2])])


def test_an_empty_axis_has_no_arg_min():
    check_refused("(float[n] x) => (int64[1] y) { y = ArgMin(x) }", {"x": float32([])}, Error, "no minimum")
