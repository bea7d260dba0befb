import math

import numpy as np
import pytest
from microsoft_checks import check_node, floats, node_model
from numpy import int32

import tilewright as tw
from tilewright import ops
from tilewright.errors import ModelError, UnsupportedError

X = floats(2, 3, 8)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("FastGelu", [X, floats(8)], {}),
        ("BiasGelu", [X, floats(8)], {}),
        ("QuickGelu", [X], {"alpha": 1.3}),
        ("FusedMatMul", [X, floats(5, 8)], {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [floats(4, 2, 3), floats(4, 2, 5)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        ("FusedGemm", [X[0], floats(5, 8), floats(5)], {"transB": 1, "beta": 2.0, "activation": "Tanh"}),
        ("FusedGemm", [X[0], floats(8, 5)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("SimplifiedLayerNormalization", [X, floats(3, 8)], {"domain": "", "axis": 1, "epsilon": 0.1}),
    ],
)
def test_as_onnx_runtime(operator, inputs, attributes):
    check_node(operator, inputs, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters", "addend"),
    [("Relu", None, floats(1, 4, 5, 5)), ("Clip", [-1.0, 2.0], None), ("HardSigmoid", [0.1, 0.4], None)],
)
def test_fused_conv(activation, parameters, addend):
    inputs = [floats(1, 2, 5, 5), floats(4, 1, 3, 3), floats(4), addend]
    check_node("FusedConv", inputs, pads=[1] * 4, group=2, activation=activation, activation_params=parameters)


@pytest.mark.parametrize(
    ("operator", "vectors"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
def test_skip_norms_give_their_sum_too(operator, vectors):
    inputs = [X, floats(3, 8), *(floats(8, seed=n) for n in range(vectors))]
    check_node(operator, inputs, fed=(0, 1), outputs="y _ _ sum", epsilon=0.01)


@pytest.mark.parametrize("is_full", [False, True])
def test_embeddings(is_full):
    words, segments, mask = int32([[1, 9, 0], [4, 4, 2]]), int32([[0, 1, 1], [0, 0, 1]]), int32([[1, 1, 0], [1, 1, 1]])
    inputs = [words, None, floats(10, 8), floats(6, 8), None, floats(8), floats(8, seed=1)]
    if is_full:
        inputs[1], inputs[4], inputs[7:] = segments, floats(2, 8), [mask, int32([[5, 2, 3]])]
    check_node("EmbedLayerNormalization", inputs, fed=(0, 1, 7, 8), outputs="y lengths sum")


# ONNX Runtime has the next four only for GPUs.


def test_bias_add():
    check_node("BiasAdd", [X, floats(8), X[::-1]], [X + floats(8) + X[::-1]], fed=(0, 2))


def test_bias_split_gelu():
    x, gate = np.split(X + floats(8), 2, -1)
    check_node(
        "BiasSplitGelu", [X, floats(8)], [x * gate * (1 + np.float32(np.vectorize(math.erf)(gate / 2**0.5))) / 2]
    )


@pytest.mark.parametrize(("is_inner", "bias"), [(1, floats(2, 1, 8)), (0, floats(1, 3, 8))])
def test_bias_softmax(is_inner, bias):
    powers = np.exp(X + bias)
    want = powers / powers.sum(-1, keepdims=True)
    check_node("BiasSoftmax", [X, bias], [want], fed=(0, 1), axis=2, is_inner_broadcast=is_inner)


def test_group_norm_has_its_channels_last():
    x, scale, bias = floats(2, 3, 3, 2, 4), floats(8), floats(8, seed=1)
    y = (x - x.mean((1, 2, 4), keepdims=True)) / np.sqrt(x.var((1, 2, 4), keepdims=True) + 1e-5)
    y = y.reshape(2, 3, 3, 8) * scale + bias
    check_node("GroupNorm", [x.reshape(y.shape), scale, bias], [y / (1 + np.exp(-y))], groups=2, activation=1)


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "error", "message"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, UnsupportedError, "approximate='tanh'"),
        ("QuickGelu", [X, X], {}, UnsupportedError, "input 1"),
        ("SkipSimplifiedLayerNormalization", [X, X, X[0, 0]], {"outputs": "y mean"}, UnsupportedError, "output 1"),
        ("FusedGemm", [X[0], X[0].T], {"activation": "Loop"}, UnsupportedError, "'Loop'"),
        ("FusedConv", [X, floats(1, 3, 1)], {"activation": "Clip"}, ModelError, "2 parameters"),
        ("BiasGelu", [X, floats(7)], {}, ModelError, "the bias"),
        ("BeamSearch", [X], {}, UnsupportedError, "com.microsoft::BeamSearch"),
    ],
)
def test_refusals_name_their_cause(operator, inputs, options, error, message):
    with pytest.raises(error, match=message):
        tw.compile(node_model(operator, inputs, **options)[0])


def test_a_users_own_operator_wins():
    model, feeds = node_model("Gelu", [X])
    own = {"com.microsoft::Gelu": ops.relu}
    np.testing.assert_array_equal(tw.compile(model, ops=own).run(feeds)[0], np.maximum(X, 0))


def test_operators_that_onnx_has_adopted():
    check_node("GatherND", [floats(3, 4, 2), np.int32([[2, 1], [0, 3]])])
    check_node("GridSample", [floats(1, 2, 4, 5), floats(1, 3, 3, 2)], fed=(0, 1), mode="bicubic", align_corners=1)
    check_node("Trilu", [floats(2, 3, 4), np.int64(1)], upper=0)


@pytest.mark.parametrize("activation", ["ParametricSoftplus", "ScaledTanh"])
def test_gemm_with_an_experimental_activation(activation):
    options = {"activation": activation, "activation_alpha": 0.5, "activation_beta": 2.0}
    check_node("FusedGemm", [floats(3, 4), floats(4, 5)], **options)
