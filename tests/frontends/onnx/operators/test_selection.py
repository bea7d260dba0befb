import numpy as np
import pytest
from operator_checks import check, check_refused

from tilewright.errors import InputError

TOP_K = "({} x, int64[1] k) => ({} y, int64[] i) {{ y, i = TopK<axis=0, largest={}>(x, k) }}"


@pytest.mark.parametrize("k", [0, 2, 45])
def test_top_k_is_stable(k):
    x = np.float32(np.random.default_rng(0).integers(0, 6, (45, 2)) + np.arange(45)[:, None] // 9)
    order = np.argsort(-x, 0, kind="stable")[:k]
    text = TOP_K.format("float[45,2]", "float[]", 1)
    check(text, {"x": x, "k": np.int64([k])}, [np.take_along_axis(x, order, 0), order])


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("float16", np.float16([np.nan, 0, np.inf, -0.0, -np.nan, -np.inf, -1])),
        ("double", np.float64([np.nan, 0, np.inf, -0.0, -np.nan, -np.inf, -1])),
        ("uint64", np.uint64([2**64 - 1, 0, 2**63, 5, 2**63 - 1, 5, 1])),
    ],
)
def test_order_of_extreme_values(name, x):
    order = np.argsort(x, kind="stable")
    check(TOP_K.format(f"{name}[7]", f"{name}[]", 0), {"x": x, "k": np.int64([7])}, [x[order], order])


def test_k_too_large():
    feeds = {"x": np.float32([1, 2]), "k": np.int64([3])}
    check_refused(TOP_K.format("float[2]", "float[]", 1), feeds, InputError, "top 3 of 2")


@pytest.mark.parametrize("ascending", [0, 1])
def test_unique_columns(ascending):
    text = f"""(float[2,9] x) => (float[] y, int64[] i, int64[] j, int64[] n)
        {{ y, i, j, n = Unique<axis=1, sorted={ascending}>(x) }}"""
    check(text, {"x": np.float32(np.random.default_rng(1).integers(-1, 2, (2, 9)))})


def test_unique_strings():
    x = np.array(["pear", "apple", "pear", "", "fig"], object)
    check("(string[5] x) => (string[] y) { y = Unique(x) }", {"x": x}, [np.unique(x)])


def test_nothing_to_select():
    text = "(float[0,2] x) => (float[] y, int64[] z) { y = Unique(x)  z = NonZero(x) }"
    check(text, {"x": np.zeros((0, 2), np.float32)}, [np.float32([]), np.zeros((2, 0), np.int64)])


def test_nonzero_counts_nan():
    check("(float[2,2] x) => (int64[] y) { y = NonZero(x) }", {"x": np.float32([[-0.0, np.nan], [2, 0]])})


def test_compress_past_the_end():
    text = "(float[2] x, bool[3] c) => (float[] y) { y = Compress(x, c) }"
    check_refused(text, {"x": np.float32([1, 2]), "c": np.bool_([1, 0, 1])}, InputError, "out of range")


@pytest.mark.parametrize(("count", "limit", "centered"), [(12, 2**63 - 1, 0), (12, 3, 1), (0, 3, 0)])
def test_non_max_suppression(count, limit, centered):
    text = f"""(float[2,{count},4] b, float[2,2,{count}] s, int64[1] n) => (int64[] y)
        <float[1] overlap = {{0.2}}, float[1] least = {{0.1}}>
        {{ y = NonMaxSuppression<center_point_box={centered}>(b, s, n, overlap, least) }}"""
    rng = np.random.default_rng(2)
    boxes, scores = rng.random((2, count, 4), np.float32), rng.random((2, 2, count), np.float32)
    check(text, {"b": boxes, "s": scores, "n": np.int64([limit])})


def test_running_sum_of_halves_is_rounded_once():
    text = "(float16[4] x) => (float16[] y) <int64 axis = {0}> { y = CumSum<reverse=1, exclusive=1>(x, axis) }"
    check(text, {"x": np.float16([9, 1, 1, 2048])}, [np.float16([2050, 2048, 2048, 0])], rtol=0)


@pytest.mark.parametrize("trend", [0, 0.01, -0.01])
def test_top_k_of_a_long_row_passes_over_no_tie(trend):
    x = np.rint(np.random.default_rng(0).standard_normal((1003, 2)) * 4 + trend * np.arange(1003)[:, None])
    order = np.argsort(-x, 0, kind="stable")[:7]
    feeds = {"x": np.float32(x), "k": np.int64([7])}
    check(TOP_K.format("float[1003,2]", "float[]", 1), feeds, [np.take_along_axis(feeds["x"], order, 0), order])
