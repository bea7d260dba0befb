import numpy as np
import pytest
from numpy import float32, int8, int32, uint8
from onnx.reference import ReferenceEvaluator
from operator_checks import check, check_refused
from reference import parse

from tilewright.errors import Error, UnsupportedError


def test_quantizing_saturates_and_rounds_to_even():
    text = "(float[4] x, float s, int8 z) => (int8[4] y) { y = QuantizeLinear(x, s, z) }"
    check(text, {"x": float32([-np.inf, 1, 3, 1e30]), "s": float32(2), "z": int8(1)}, [int8([-128, 1, 3, 127])])


def test_the_last_block_may_be_short():
    text = "(int8[1,3] x, float[1,n] s) => (float[1,3] y) { y = DequantizeLinear<block_size=2>(x, s) }"
    x = int8([[1, 2, 3]])
    check(text, {"x": x, "s": float32([[2, 10]])}, [float32([[2, 4, 30]])], opset=21)
    check_refused(text, {"x": x, "s": float32([[2]])}, Error, "blocks must agree", opset=21)


def test_zero_points_for_each_row_and_column():
    text = "(uint8[2,2] a, uint8[2] z) => (int32[2,2] y) { y = MatMulInteger(a, a, z, z) }"
    a, z = uint8([[1, 255], [0, 7]]), uint8([200, 3])
    check(text, {"a": a, "z": z}, [(int32(a) - z[:, None]) @ (int32(a) - z)])


def test_quantized_conv_scales_each_filter_and_pads_with_the_zero_point():
    text = """(uint8[1,1,3] x, float s, uint8 z, uint8[2,1,2] w, float[2] ws, uint8[2] wz, int32[2] b)
        => (uint8[1,2,4] y) { y = QLinearConv<pads=[1,1]>(x, s, z, w, ws, wz, s, z, b) }"""
    feeds = {
        "x": uint8([[[90, 110, 255]]]),
        "s": np.array(0.5, float32),
        "z": np.array(100, uint8),
        "b": int32([4, -8]),
    }
    check(text, feeds | {"w": uint8([[[1, 9]], [[7, 0]]]), "ws": float32([0.25, 0.125]), "wz": uint8([3, 3])})


@pytest.mark.parametrize(("name", "size"), [("q5_k", 176), ("iq1_m", 56), ("iq3_xxs", 98), ("tq1_0", 54)])
def test_any_bytes_decode(name, size):
    text = f'(uint8[n] x) => (float[2,256] y) {{ y = DequantizePacked<format="gguf:{name}", shape=[2,256]>(x) }}'
    feeds = {"x": np.random.default_rng(0).integers(0, 256, 2 * size, uint8)}
    check(text, feeds, ReferenceEvaluator(parse(text, 29)).run(None, feeds), opset=29)


@pytest.mark.parametrize(("name", "error", "message"), [("q4_0", Error, "17 and 18"), ("q9", UnsupportedError, "q9")])
def test_bad_payloads(name, error, message):
    text = f'(uint8[n] x) => (float[32] y) {{ y = DequantizePacked<format="gguf:{name}", shape=[32]>(x) }}'
    check_refused(text, {"x": np.zeros(17, uint8)}, error, message, opset=29)
