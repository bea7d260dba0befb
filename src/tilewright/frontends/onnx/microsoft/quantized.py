"""Operators on quantised 8-bit tensors. Each is the float operator between a dequantisation and a quantisation."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import WINDOW, handles, plus, standard, with_channels_first
from tilewright.frontends.onnx.microsoft.products import factor
from tilewright.frontends.onnx.operators.recurrent import lstm
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.graph import Tensor
from tilewright.operators import quantization
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.quantization import COLUMNS, Granularity
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import move_axis, unsqueeze


def decoded(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    _require_single(scale, zero)
    return quantization.dequantize(x, scale, zero, COLUMNS, FLOAT32)


def real_product(
    a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Tensor, b_scale: Tensor, b_zero: Tensor | None
) -> Tensor:
    """The product of two quantised matrices, in float32."""
    _require_single(a_zero)
    return _scaled(quantization.integer_matmul(a, a_zero, b, b_zero), a_scale, b_scale)


def _scaled(sums: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    scale = elementwise(scalar.mul, cast(a_scale, FLOAT32), cast(b_scale, FLOAT32))
    return quantization.dequantize(sums, scale, None, COLUMNS, FLOAT32)


def _require_single(*parameters: Tensor | None) -> None:
    for x in filter(None, parameters):
        require(scalar.eq(x.size, 1), "a scale or zero point must be a single value, but has {} elements", x.size)


def _operand(call: OnnxCall, first: int) -> Tensor:
    """Dequantises the input at a position, with the scale and zero point that follow it."""
    return decoded(call[first], call[first + 1], call.optional(first + 2))


def _result(call: OnnxCall, y: Tensor, first: int, dtype: DType) -> Tensor:
    """Quantises a result, with the scale at a position and the zero point that follows it."""
    _require_single(scale := call[first], zero := call.optional(first + 1))
    return quantization.quantize(y, scale, zero, COLUMNS, dtype)


def _in_floats(call: OnnxCall, *inputs: Tensor) -> Tensor:
    return standard(call, call.operator.removeprefix("QLinear"), *inputs)


@handles("QuantizeLinear", "DequantizeLinear", inputs=3, attributes="axis")
def convert(call: OnnxCall) -> Tensor:
    return standard(call, call.operator, call[0], call[1], call.optional(2))


@handles("QLinearSigmoid", inputs=5)
@handles("QLinearLeakyRelu", inputs=5, attributes="alpha")
def activation(call: OnnxCall) -> Tensor:
    return _result(call, _in_floats(call, _operand(call, 0)), 3, call[0].dtype)


@handles("QLinearSoftmax", inputs=5, attributes="axis opset")
def softmax(call: OnnxCall) -> Tensor:
    return activation(replace(call, opset=call.attribute("opset")))


@handles("QLinearGlobalAveragePool", inputs=5, attributes="channels_last")
@handles("QLinearAveragePool", inputs=5, attributes=f"{WINDOW} ceil_mode channels_last count_include_pad")
def pool(call: OnnxCall) -> Tensor:
    y = with_channels_first(lambda x: _in_floats(call, x), _operand(call, 0), call.attribute("channels_last", 0))
    return _result(call, y, 3, call[0].dtype)


@handles("QLinearAdd", "QLinearMul", inputs=8)
def arithmetic(call: OnnxCall) -> Tensor:
    return _result(call, _in_floats(call, _operand(call, 0), _operand(call, 3)), 6, call[0].dtype)


@handles("QLinearWhere", inputs=9)
def where(call: OnnxCall) -> Tensor:
    return _result(call, _in_floats(call, call[0], _operand(call, 1), _operand(call, 4)), 7, call[1].dtype)


@handles("QLinearConcat", inputs=None, attributes="axis")
def concat(call: OnnxCall) -> Tensor:
    if len(call.inputs) % 3 != 2:
        raise ModelError("each part needs a scale and a zero point")
    parts = [_result(call, _operand(call, first), 0, call[2].dtype) for first in range(2, len(call.inputs), 3)]
    return _in_floats(call, *parts)


@handles("QLinearConv", inputs=9, attributes=f"{WINDOW} channels_last group")
def conv(call: OnnxCall) -> Tensor:
    others = [call.optional(position) for position in range(1, 9)]
    return with_channels_first(
        lambda x: standard(call, "QLinearConv", x, *others), call[0], call.attribute("channels_last", 0)
    )


@handles("QGemm", inputs=9, attributes="alpha transA transB")
def gemm(call: OnnxCall) -> Tensor:
    require_rank(call[0], "the first factor", 2, 2)
    require_rank(call[3], "the second factor", 2, 2)
    _require_single(call[1], call[2])
    sums = quantization.integer_matmul(factor(call, call[0], "A"), call[2], factor(call, call[3], "B"), call[5])
    a_scale = elementwise(lambda v: v * call.attribute("alpha", 1.0), call[1])
    sums = plus(sums, call.optional(6))
    if call.optional(7) is None:
        return _scaled(sums, a_scale, call[4])
    return quantization.requantize(sums, [(a_scale, COLUMNS), (call[4], COLUMNS)], call[7], call[8])


@handles("MatMulIntegerToFloat", inputs=7)
def integer_matmul(call: OnnxCall) -> Tensor:
    y = real_product(call[0], call[2], call.optional(4), call[1], call[3], call.optional(5))
    return cast(plus(y, call.optional(6)), call[2].dtype)


@handles("DynamicQuantizeMatMul", inputs=5)
def dynamic_matmul(call: OnnxCall) -> Tensor:
    a, a_scale, a_zero = quantization.dynamic_quantize(call[0])
    return plus(real_product(a, a_scale, a_zero, call[1], call[2], call.optional(3)), call.optional(4))


@handles(
    "DynamicQuantizeLSTM",
    inputs=12,
    attributes="activation_alpha activation_beta activations clip direction hidden_size input_forget",
)
def dynamic_lstm(call: OnnxCall) -> list[Tensor]:
    """Only the weights are quantised here: the data and the states stay floats."""

    def weights(values: Tensor, *parameters: Tensor) -> Tensor:
        require_rank(values, "the weights", 3, 3)
        scale, zero = (unsqueeze(x, [1]) if x.rank == 2 else x for x in parameters)
        return move_axis(quantization.dequantize(values, scale, zero, Granularity(0), FLOAT32), 1, 2)

    w, r = weights(call[1], call[8], call[9]), weights(call[2], call[10], call[11])
    return lstm(replace(call, inputs=[call[0], w, r, *call.inputs[3:8]]))
