import numpy as np
import pytest
from operator_checks import check, check_refused

from tilewright.errors import InputError

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)", "ScatterND(x, i, v)"]
)
def test_index_out_of_range(node):
    text = (
        f"(float[2,3] x, int64[1,1] i) => (float[] y) <float[1,1] u = {{1}}, float[1,3] v = {{1,2,3}}> {{ y = {node} }}"
    )
    for index in (2, -3, -(2**63)):
        check_refused(text, {"x": X, "i": np.int64([[index]])}, InputError, "out of range")


def test_stored_index_against_a_dynamic_size():
    text = "(float[n,3] x) => (float[] y) <int64[2] i = {0, -3}> { y = Gather(x, i) }"
    check_refused(text, {"x": X}, InputError, "-3 is out of range for an axis of size 2")


def test_last_update_wins():
    text = "(float[2,3] x, int32[1,3] i, float[1,3] u) => (float[] y) { y = Scatter<axis=1>(x, i, u) }"
    feeds = {"x": X, "i": np.int32([[2, 0, -1]]), "u": np.float32([[7, 8, 9]])}
    check(text, feeds, [np.float32([[8, 2, 9], [4, 5, 6]])], opset=9)


def test_integer_mean_rounds_down_without_overflow():
    text = '(int64[2] x, int64[3] i, int64[3] u) => (int64[] y) { y = ScatterElements<reduction="mean">(x, i, u) }'
    big = 2**63 - 1
    feeds = {"x": np.int64([big, -4]), "i": np.int64([0, 0, 1]), "u": np.int64([big, big - 1, 1])}
    check(text, feeds, [np.int64([big - 1, -2])], opset=29)


def test_cache_overflow():
    text = "(float[2,3] x, float[2,2] u, int64[2] at) => (float[] y) { y = TensorScatter<axis=1>(x, u, at) }"
    check_refused(text, {"x": X, "u": X[:, :2], "at": np.int64([0, 2])}, InputError, "out of range", opset=24)


def test_one_hot_ignores_what_is_out_of_range():
    text = "(int64[4] i, int64 d, float[2] v) => (float[] y) { y = OneHot<axis=0>(i, d, v) }"
    check(text, {"i": np.int64([-4, -1, 1, 3]), "d": np.array(3), "v": np.float32([5, 6])})
