import ml_dtypes
import numpy as np
import pytest
from numpy import float32, inf, int32, int64, nan
from operator_checks import check, check_refused

from tilewright.errors import Error, InputError, ModelError


def test_two_unknown_sizes_broadcast():
    feeds = {"a": float32([[1], [2]]), "b": float32([[1, 2, 3]])}
    check("(float[n,m] a, float[p,q] b) => (float[r,s] y) { y = Sub(a, b) }", feeds)


def test_a_long_sum_stays_shallow():
    text = f"(float[2] x) => (float[2] y) {{ y = Sum({', '.join(['x'] * 300)}) }}"
    check(text, {"x": float32([1, 2])}, [float32([300, 600])])


def test_activations_keep_nan_and_survive_extremes():
    names = ["Relu", "Sigmoid", "Softplus", "Elu", "LeakyRelu", "HardSigmoid", "Sign"]
    nodes = " ".join(f"y{name} = {name}(x)" for name in names)
    text = f"(float[3] x) => ({', '.join(f'float[3] y{name}' for name in names)}) {{ {nodes} }}"
    ends = [(0, 200), (0, 1), (0, 200), (-1, 200), (-2, 200), (0, 1), (-1, 1)]
    check(text, {"x": float32([nan, -200, 200])}, [float32([nan, *pair]) for pair in ends])


def test_integer_powers_are_exact():
    feeds = {"a": int64([3, -2, -1, -1, 1, 2, 0]), "b": int32([39, 63, 1001, -3, -5, -1, 0])}
    want = int64([3**39, -(2**63), -1, -1, 1, 0, 1])
    check("(int64[7] a, int32[7] b) => (int64[7] y) { y = Pow(a, b) }", feeds, [want])


def test_mod_takes_the_sign_of_the_divisor():
    feeds = {"a": int64([-5, 5, -6, -(2**63)]), "b": int64([3, -3, 3, -1])}
    check("(int64[4] a, int64[4] b) => (int64[4] y) { y = Mod(a, b) }", feeds, [int64([1, -1, 0, 0])])


@pytest.mark.parametrize("node", ["Div(a, b)", "Mod(a, b)", "Mod<fmod=1>(a, b)", "Pow(b, a)"])
def test_a_zero_divisor_is_an_error(node):
    text = f"(int32[2] a, int32[2] b) => (int32[2] y) {{ y = {node} }}"
    check_refused(text, {"a": int32([1, -1]), "b": int32([1, 0])}, InputError, "division by zero")


def test_clip_takes_attributes_before_opset_11():
    check("(float[3] x) => (float[3] y) { y = Clip<min=-1.0>(x) }", {"x": float32([-3, 0, 9])}, opset=9)


def test_clip_refuses_many_bounds():
    text = "(float[2] x, float[n] low) => (float[2] y) { y = Clip(x, low) }"
    check_refused(text, {"x": float32([1, 2]), "low": float32([])}, Error, "single value")


def test_a_slope_cannot_enlarge_the_data():
    text = "(float[1] x, float[2] s) => (float[1] y) { y = PRelu(x, s) }"
    check_refused(text, {"x": float32([1]), "s": float32([1, 2])}, ModelError, "the slope has a size of 2")


def test_numbers_are_written_as_text():
    want = np.array(["0.1", "-INF", "NaN", "3.0"], object)
    check("(float[4] x) => (string[4] y) { y = Cast<to=8>(x) }", {"x": float32([0.1, -inf, nan, 3])}, [want])


def test_text_is_read_as_numbers():
    text = "(string[3] x) => (int64[3] y, float[3] z) { y = Cast<to=7>(x)  z = Cast<to=1>(x) }"
    feeds = {"x": np.array(["9007199254740993", "-100.5", "1E3"], object)}
    check(text, feeds, [int64([2**53 + 1, -100, 1000]), float32([2**53, -100.5, 1000])])
    check_refused(text, {"x": np.array(["1", "2", "three"], object)}, InputError, "'three' is not")


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ('round_mode="up"', [2.0**-127, 2, 2, 2.0**127, nan]),
        ('round_mode="down"', [2.0**-127, 1, 1, 2.0**127, nan]),
        ('round_mode="nearest", saturate=0', [nan, 1, 2, nan, nan]),
    ],
)
def test_casts_to_powers_of_two(attributes, want):
    text = f"(float[5] x) => (float8e8m0[5] y) {{ y = Cast<to=24, {attributes}>(x) }}"
    check(text, {"x": float32([0, 1.25, 1.5, inf, nan])}, [np.array(want, ml_dtypes.float8_e8m0fnu)], opset=25, atol=0)


def test_bits_cannot_become_strings():
    text = "(int64[1] x) => (string[1] y) { y = BitCast<to=8>(x) }"
    check_refused(text, {"x": int64([5])}, ModelError, "numbers of one width", opset=26)


CUBE, ROW = np.arange(-13, 14, dtype=float32).reshape(1, 3, 3, 3), float32([2, 3, 5])


@pytest.mark.parametrize(
    ("node", "want"),
    [
        ("Add<broadcast=1, axis=1>(a, b)", CUBE + ROW[:, None, None]),
        ("Div<broadcast=1, axis=2>(a, b)", CUBE / ROW[:, None]),
        ("Mul<broadcast=1>(a, b)", CUBE * ROW),
        ("PRelu(a, b)", np.where(CUBE > 0, CUBE, CUBE * ROW[:, None, None])),
    ],
)
def test_before_opset_7_an_operand_need_not_line_up_with_the_last_axis(node, want):
    check(f"(float[1,3,3,3] a, float[3] b) => (float[1,3,3,3] y) {{ y = {node} }}", {"a": CUBE, "b": ROW}, [want], 6)
