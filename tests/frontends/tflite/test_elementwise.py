import numpy as np
import pytest

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 7.0, -7.0, 1e-9, 30.0, -30.0]


def test_functions_of_floats(net, check):
    x, positive = net.input(SPECIAL), net.input([0.0, 1e-9, 0.3, 4.0, -1.0, np.inf, np.nan])
    for kind in ("ABS", "CEIL", "COS", "ELU", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "RELU", "RELU6", "RELU_0_TO_1"):
        net.case(kind, x)
    for kind in ("RELU_N1_TO_1", "ROUND", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"):
        net.case(kind, x)
    for kind in ("EXP", "LOG", "RSQRT", "SIGN", "SQRT"):
        net.case(kind, positive)
    net.case("GELU", x)
    net.case("GELU", x, approximate=True)
    net.case("LEAKY_RELU", x, alpha=-0.3)
    net.case("PRELU", net.input((2, 3, 4, 5)), (1, 4, 5))
    net.case("FAKE_QUANT", x, min=-1.3, max=4.0, num_bits=5)
    net.case("BUCKETIZE", x, out=np.int32, boundaries=[-2.5, 0.0, 1.0, 7.0])
    net.case("BUCKETIZE", net.input((9,), np.int32), boundaries=[-20.5, 0.0, 11.0])
    check(net, kernels="default")


def test_arithmetic(net, check):
    a, b = net.input((2, 1, 4)), net.input((3, 1))
    for kind in ("ADD", "SUB", "MUL", "DIV"):
        for activation in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1"):
            net.case(kind, a, b, fused_activation_function=activation)
    for kind in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE"):
        net.case(kind, a, b)
    net.case("ATAN2", net.input([0.0, 0.0, -0.0, 1.0, -2.0, 3.0]), [1.0, -1.0, -1.0, 0.0, -3.0, 3.0])
    net.case("ADD_N", a, a, net.input((2, 1, 4)))
    net.case("ADD", net.input((0, 3)), (3,))
    m, n = net.input([[-7], [7], [0], [-6]]), net.input([3, -3, 1, 5])
    for kind in ("ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "BITWISE_XOR", "SQUARED_DIFFERENCE"):
        net.case(kind, m, n)
    net.case("ADD", m, n, fused_activation_function="RELU6")
    net.case("RIGHT_SHIFT", m, [0, 1, 40, -1])
    net.case("POW", m, [1, 2, 3])
    for kind in ("ABS", "NEG", "SIGN"):
        net.case(kind, m)
    check(net)


def test_conditions(net, check):
    a, b, flags = net.input([[1.0], [np.nan], [-0.0]]), net.input([0.0, 1.0, np.nan]), net.input([True, False, True])
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        net.case(kind, a, b, out=bool)
    net.case("LOGICAL_AND", flags, [[True], [False]])
    net.case("LOGICAL_OR", flags, [[True], [False]])
    net.case("LOGICAL_NOT", flags)
    net.case("SELECT_V2", flags, a, b, out=np.float32)
    net.case("SELECT", flags, net.input((3, 3)), np.full((3, 3), np.nan, np.float32), out=np.float32)
    net.case("EQUAL", net.input(["a", "b", ""], object), net.stored(["b"], object), out=bool)
    check(net)


def test_casts(net, check):
    x, words = net.input([-2.7, -0.4, 0.0, 0.6, 100.9]), net.input([[1, -2], [2**31 - 1, 70000]])
    for dtype in (np.int32, np.int64, np.int8, bool, np.float16):
        net.case("CAST", x, out=dtype)
    net.case("CAST", words, out=np.uint8)
    net.case("CAST", words, out=np.float32)
    for dtype in (np.uint32, np.int16, np.uint8, np.int64):
        net.case("BITCAST", words, out=dtype)
    net.case("DEQUANTIZE", net.stored((7,), np.float16), out=np.float32)
    check(net)


def test_softmax_and_norms(net, check):
    x = net.input((2, 3, 2, 7))
    net.case("SOFTMAX", x, beta=1.0)
    net.case("SOFTMAX", x, beta=0.3)
    net.case("LOG_SOFTMAX", x)
    net.case("L2_NORMALIZATION", x)
    net.case("L2_NORMALIZATION", net.input([[0.0, 0.0], [1e-8, 0.0]]))
    net.case("LOCAL_RESPONSE_NORMALIZATION", x, radius=2, bias=1.5, alpha=0.3, beta=0.7)
    check(net, kernels="default")  # the reference kernel leaves out the last channel of each window


def every_value(dtype):
    limits = np.iinfo(dtype)
    return np.arange(limits.min, limits.max + 1, 1 if limits.bits == 8 else 37).astype(dtype)


@pytest.mark.parametrize(("dtype", "middle"), [(np.int8, 0), (np.uint8, 128)])
def test_functions_of_bytes(models, net, check, dtype, middle):
    def bytes_of(scale, zero_point):
        return models.Type(dtype, scale, middle + zero_point)

    for scale in (0.0071, 0.043, 0.31):
        x, result = net.input(every_value(dtype), bytes_of(scale, -11)), bytes_of(scale * 0.77, -30)
        for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH", "QUANTIZE"):
            net.case(kind, x, out=result)
        net.case("LOGISTIC", x, out=bytes_of(1 / 256, -128))
        net.case("TANH", x, out=bytes_of(1 / 128, 0))
        net.case("LEAKY_RELU", x, out=result, alpha=0.2)
    net.case("RELU_0_TO_1", x, out=bytes_of(0.005, -100))
    net.case("GELU", x, out=result)
    net.case("DEQUANTIZE", x, out=np.float32)
    net.case("QUANTIZE", x, out=models.Type(np.uint8 if dtype is np.int8 else np.int8, scale, 117 - middle))
    net.case("QUANTIZE", net.input(np.arange(-300, 300, dtype=np.float32) / 4), out=bytes_of(0.5, 3))
    image = net.input((2, 5, 5, 4), bytes_of(0.05, 9))
    net.case("PRELU", image, net.stored((1, 1, 4), bytes_of(0.004, -20)), out=bytes_of(0.04, -7))
    if dtype is np.int8:
        for kind in ("ABS", "EXP"):
            net.case(kind, x, out=result)
        positive = net.input(every_value(dtype), bytes_of(0.02, -128))
        net.case("RSQRT", positive, out=bytes_of(0.017, -128))
        net.case("LOG", net.input(every_value(dtype)[1:], positive.type), out=bytes_of(0.03, 40))
        per_channel = models.Type(dtype, [0.01, 0.02, 0.5], [0, 3, -4], axis=1)
        net.case("DEQUANTIZE", net.case("QUANTIZE", net.input((4, 3, 2)), out=per_channel), out=np.float32)
    check(net)


def test_bytes_with_no_reference_kernel(models, net, check):
    """That of SUM exists, but never works out its scale."""
    x = net.input(every_value(np.int8).reshape(32, 8), models.Type(np.int8, 0.02, 9))
    net.case("ELU", x, out=models.Type(np.int8, 0.015, -50))
    net.case("SUM", x, [0], out=models.Type(np.int8, 0.07, 3), steps=1)
    check(net, kernels="default")


def test_functions_of_16_bits(models, net, check):
    fraction = models.Type(np.int16, 2**-15)
    for scale in (2**-12, 0.00037):
        x, result = net.input(every_value(np.int16), models.Type(np.int16, scale)), models.Type(np.int16, scale * 0.8)
        for kind in ("RELU", "RELU6", "ABS", "QUANTIZE"):
            net.case(kind, x, out=result)
        net.case("LEAKY_RELU", x, out=result, alpha=0.1)
        net.case("LOGISTIC", x, out=fraction)
        net.case("TANH", x, out=fraction)
    net.case("EXP", x, out=models.Type(np.int16, 0.01), steps=1)
    net.case("QUANTIZE", x, out=models.Type(np.int8, 0.09, 5))
    net.case("SOFTMAX", net.input((40, 9), models.Type(np.int16, 0.0002)), out=fraction, beta=1.0)
    check(net)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_quantised_arithmetic(models, net, check, dtype):
    def quantized(scale, zero_point):
        if dtype is np.int16:
            return models.Type(dtype, scale / 256)
        return models.Type(dtype, scale, zero_point + (128 if dtype is np.uint8 else 0))

    a, b = net.input((60, 1), quantized(0.031, -9)), net.input((70,), quantized(0.017, 30))
    for activation in ("NONE", "RELU6", "RELU_N1_TO_1"):
        for kind in ("ADD", "SUB", "MUL"):
            net.case(kind, a, b, out=quantized(0.043, -17), fused_activation_function=activation)
    net.case("MAXIMUM", a, net.input((70,), a.type))
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL"):
        net.case(kind, a, b, out=bool)
    if dtype is np.int8:
        net.case("SQUARED_DIFFERENCE", a, b, out=quantized(0.11, -128))
    if dtype is np.uint8:
        net.case("DIV", a, net.input(np.arange(170, 250), b.type), out=quantized(0.05, 0), steps=1)
    check(net)


@pytest.mark.parametrize(("dtype", "lowest"), [(np.int8, -128), (np.uint8, 0)])
def test_softmax_and_norms_of_bytes(models, net, check, dtype, lowest):
    for scale, width in ((0.004, 5), (0.06, 40), (0.9, 3)):
        x = net.input((50, width), models.Type(dtype, scale, lowest + 140))
        net.case("SOFTMAX", x, out=models.Type(dtype, 1 / 256, lowest), beta=0.9)
        net.case("L2_NORMALIZATION", x, out=models.Type(dtype, 1 / 128, lowest + 128))
    net.case("LOG_SOFTMAX", net.input((30, 6), x.type), out=models.Type(dtype, 1 / 16, lowest + 255), steps=1)
    if dtype is np.int8:
        net.case("SOFTMAX", x, out=models.Type(np.int16, 2**-16, -(2**15)), beta=0.1)
    check(net)
