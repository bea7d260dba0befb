import ml_dtypes
import numpy as np
import pytest
from microsoft_checks import check_node, codes, floats, node_model
from numpy import float32, int8, int32, int64, uint8
from operator_checks import onnxruntime_answer

import tilewright as tw
from tilewright.errors import ModelError, UnsupportedError


def operand(dtype, *shape, seed=0, scale=0.031):
    """Codes, with their scale and zero point."""
    return [codes(dtype, *shape, seed=seed), *parameters(dtype, scale, seed - 9)]


def parameters(dtype, scale, offset):
    return [float32(scale), dtype(offset + (128 if dtype is uint8 else 0))]


def scales(*shape):
    return abs(floats(*shape)) / 50 + float32(0.01)


@pytest.mark.parametrize(("operator", "dtype"), [("QLinearAdd", uint8), ("QLinearAdd", int8), ("QLinearMul", uint8)])
def test_arithmetic_broadcasts_and_saturates(operator, dtype):
    inputs = [*operand(dtype, 4, 5, 9), *operand(dtype, 5, 1, seed=1, scale=0.0173), *parameters(dtype, 0.029, 5)]
    check_node(operator, inputs, fed=(0, 3))


@pytest.mark.parametrize(
    ("operator", "dtype", "result", "attributes"),
    [
        ("QLinearSigmoid", uint8, (1 / 256, -128), {}),
        ("QLinearLeakyRelu", int8, (0.0213, -70), {"alpha": 0.2}),
        ("QLinearSoftmax", uint8, (1 / 256, -128), {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", int8, (1 / 256, -128), {"opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", uint8, (0.0113, 3), {}),
        ("QLinearGlobalAveragePool", int8, (0.0113, 3), {"channels_last": 1}),
        ("QLinearAveragePool", uint8, (0.0213, 3), {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
        ("QLinearAveragePool", int8, (0.0213, 3), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("QLinearAveragePool", uint8, (0.0213, 3), {"kernel_shape": [2, 3], "pads": [1] * 4, "channels_last": 1}),
    ],
)
def test_operators_of_one_operand(operator, dtype, result, attributes):
    check_node(operator, [*operand(dtype, 2, 4, 5, 6), *parameters(dtype, *result)], **attributes)


def test_concat_and_where_bring_their_operands_to_one_scale():
    a, b, result = operand(uint8, 3, 20), operand(uint8, 3, 20, seed=1, scale=0.0173), parameters(uint8, 0.029, 5)
    check_node("QLinearConcat", [*result, *a, *b], fed=(2, 5), axis=-1)
    check_node("QLinearWhere", [floats(20) > 0, *a, *b, *result], fed=(0, 1, 4))


def test_conversions_take_wide_integers():
    scale, zero = float32([0.001, 0.02]), np.uint16([30000, 5])
    check_node("QuantizeLinear", [floats(2, 9), scale, zero], axis=0)
    check_node("DequantizeLinear", [codes(np.uint16, 9, 2), scale, zero], axis=1)


def test_conv_with_channels_last():
    weights = [codes(int8, 4, 3, 3, 3, reduced=True), scales(4), np.zeros(4, int8)]
    inputs = [*operand(uint8, 1, 6, 6, 3), *weights, *parameters(uint8, 0.3, 0), int32([900, -40, 0, 7])]
    check_node("QLinearConv", inputs, channels_last=1, pads=[1] * 4)


@pytest.mark.parametrize("result", [[], parameters(uint8, 0.11, 4)])
def test_gemm(result):
    weights = [codes(int8, 10, 16, reduced=True), scales(10), np.zeros(10, int8)]
    inputs = [*operand(uint8, 16, 7), *weights, int32(floats(10) * 3000), *result]
    check_node("QGemm", inputs, transA=1, transB=1, alpha=0.7, compiled=True)


def test_products_that_give_floats():
    b, b_scale, b_zero, bias = codes(uint8, 16, 10), scales(10), codes(uint8, 10), floats(10)
    a, a_scale, a_zero = operand(uint8, 2, 3, 16)
    check_node("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, bias], fed=(0, 2, 4))
    check_node("DynamicQuantizeMatMul", [floats(2, 3, 16), b, b_scale, b_zero, bias])


def test_matmuls_of_extreme_values_are_exact():
    a, b = np.full((2, 64), 255, uint8), np.full((64, 3), -128, int8)
    check_node(
        "MatMulIntegerToFloat", [a, b, float32(1), float32(1)], [float32(int32(a) @ int32(b))], atol=0, compiled=True
    )


def test_attention():
    weights, mask, past = codes(int8, 8, 24, reduced=True), int32([5, 3]), floats(2, 2, 2, 2, 4)
    x, scale, zero = operand(uint8, 2, 3, 8, scale=0.01)
    inputs = [x, weights, floats(24), scale, scales(24), mask, zero, np.zeros(24, int8), past]
    check_node("QAttention", inputs, fed=(0, 5, 8), outputs="y present", num_heads=2, unidirectional=1)


def test_embeddings():
    ids = [int32([[1, 9, 0], [4, 4, 2]]), int32([[0, 1, 1], [0, 0, 1]])]
    tables = [codes(uint8, *shape, seed=n) for n, shape in enumerate([(10, 8), (6, 8), (2, 8), (8,), (8,)])]
    inputs = [*ids, *tables, int32([[1, 1, 0], [1, 1, 1]]), *scales(5), *codes(uint8, 5)]
    check_node("QEmbedLayerNormalization", inputs, fed=(0, 1, 7), outputs="y lengths", epsilon=1e-5)


@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_lstm_is_within_the_noise_of_quantised_states(shape):
    w, r = codes(int8, 2, 6, 16, reduced=True), codes(int8, 2, 4, 16, reduced=True)
    scale, zero = scales(*shape) / 3, np.zeros(shape, int8)
    inputs = [floats(3, 2, 6), w, r, floats(2, 32), None, None, None, None, scale, zero, scale[::-1], zero]
    check_node("DynamicQuantizeLSTM", inputs, atol=0.01, outputs="y h c", hidden_size=4, direction="bidirectional")


@pytest.mark.parametrize(
    ("bits", "zero", "bias"),
    [
        (4, None, None),
        (4, codes(uint8, 5, 2), floats(5)),
        (4, floats(5, 3) + 8, None),
        (2, codes(uint8, 5, 1), None),
        (2, None, floats(5)),
        (8, codes(uint8, 5, 3), None),
        (8, None, None),
    ],
)
def test_blocked_weights_whose_last_block_is_short(bits, zero, bias):
    inputs = [floats(2, 3, 40), codes(uint8, 5, 3, 2 * bits), scales(5, 3), zero, None, bias]
    check_node("MatMulNBits", inputs, K=40, N=5, bits=bits, block_size=16, compiled=bits != 4)


def test_blocked_weights_whose_scales_are_reordered():
    """ONNX Runtime ignores packed zero points here, so it is given them as floats."""
    groups, zero = int32(np.random.default_rng(0).permutation(128) // 32), codes(uint8, 16, 4) >> 4
    inputs, options = [floats(3, 128), codes(uint8, 16, 4, 16), scales(16, 4)], {"K": 128, "N": 16, "block_size": 32}
    check_node("MatMulNBits", [*inputs, None, groups], compiled=True, **options)
    want = onnxruntime_answer(*node_model("MatMulNBits", [*inputs, np.float32(zero), groups], **options))
    check_node("MatMulNBits", [*inputs, zero[:, 0::2] | zero[:, 1::2] << 4, groups], want, **options)


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_from_a_codebook(kind):
    inputs = [floats(2, 3, 23), codes(uint8, 81), scales(11)]
    check_node("MatMulBnb4", inputs, K=23, N=7, block_size=16, quant_type=kind)


def test_max_pool_with_channels_last():
    check_node("NhwcMaxPool", [codes(int8, 2, 6, 7, 3)], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])


def test_empty_blocked_weights_leave_the_bias():
    inputs = [floats(3, 32), codes(uint8, 0, 2, 8), floats(0, 2), None, None, floats(5)]
    check_node("MatMulNBits", inputs, K=32, N=5, block_size=16)


@pytest.mark.parametrize(("bits", "zero"), [(4, codes(uint8, 6, 2)), (2, None), (8, codes(uint8, 6, 3))])
def test_gathering_packed_rows(bits, zero):
    inputs = [codes(uint8, 6, 6 * bits), int64([[5, -2], [0, 6]]), scales(6, 3), zero]
    check_node("GatherBlockQuantized", inputs, fed=(1,), bits=bits, block_size=16, compiled=True)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 0), (1, 1)])
def test_gathering_nibbles(gather_axis, quantize_axis):
    blocks = (2, 20) if quantize_axis == 0 else (20, 2)
    data, zero = ((codes(int8, *shape) >> 4).astype(ml_dtypes.int4) for shape in [(20, 20), blocks])
    inputs, axes = [data, int32([[17, -20, 3]]), scales(*blocks), zero], (gather_axis, quantize_axis)
    check_node("GatherBlockQuantized", inputs, fed=(1,), block_size=16, gather_axis=axes[0], quantize_axis=axes[1])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bits": 3}, UnsupportedError, "2, 4 or 8 bits"),
        ({"weight_prepacked": 1}, UnsupportedError, "weight_prepacked=1"),
        ({"block_size": 0}, ModelError, "must be positive"),
        ({"N": 6}, ModelError, "cannot reshape"),
    ],
)
def test_bad_blocked_weights(changes, error, message):
    inputs = [floats(3, 32), codes(uint8, 5, 2, 8), scales(5, 2)]
    with pytest.raises(error, match=message):
        tw.compile(node_model("MatMulNBits", inputs, **{"K": 32, "N": 5, "block_size": 16} | changes)[0])
