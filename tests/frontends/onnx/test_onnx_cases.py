"""ONNX's own operator cases, compiled."""

import onnx_cases
import pytest

import tilewright as tw

pytestmark = pytest.mark.long

ROUNDING_NOISE = "the expected value is rounding noise"
FAILURES = {
    "test_dft_inverse": ROUNDING_NOISE,
    "test_dft_inverse_opset19": ROUNDING_NOISE,
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the expected value counts the overhang of ceil_mode as padding; ONNX Runtime fails it too"
    ),
}


def marked(name):
    if name not in FAILURES:
        return name
    return pytest.param(name, marks=pytest.mark.xfail(reason=FAILURES[name], raises=AssertionError, strict=True))


@pytest.mark.parametrize("name", [marked(name) for name in sorted(onnx_cases.cases())])
def test_case(name):
    onnx_cases.check(onnx_cases.cases()[name], tw.compile)
