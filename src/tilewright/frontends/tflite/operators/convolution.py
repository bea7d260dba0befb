"""Convolutions. TFLite has the channels last, and the operator library has them second; the layout pass decides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.frontends.tflite.call import Operand, TfliteCall, handles
from tilewright.frontends.tflite.contractions import Contraction, RowQuantization, channel_scales
from tilewright.frontends.tflite.operators.options import fused_bounds, windows_of
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.convolution import conv
from tilewright.operators.sizes import require_rank
from tilewright.operators.transposed_convolution import conv_transpose
from tilewright.operators.views import move_axis, transpose
from tilewright.operators.windows import Window

# How each operator's weights are transposed into the library's order.
_WEIGHT_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2),
}


def channels_first(x: Tensor) -> Tensor:
    return move_axis(x, -1, 1)


def channels_last(x: Tensor) -> Tensor:
    return move_axis(x, 1, -1)


@handles("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D")
def convolution(call: TfliteCall) -> Tensor:
    call.redundant("depth_multiplier", "quantized_bias_type")
    x, weights, order = call.operand(0), call.operand(1), _WEIGHT_ORDERS[call.kind]
    _, group_channels, *sizes = _weights_shape(x, weights, order)
    windows = windows_of(call, x.tensor.shape[1:-1], sizes)
    groups = _group_count(call, x.tensor.shape[-1], group_channels)

    def product(data: Tensor, filters: Tensor) -> Tensor:
        return channels_last(conv(channels_first(data), transpose(filters, order), None, windows, groups))

    has_channel_scales = weights.info.is_quantized and len(set(channel_scales(weights.info))) > 1
    is_asymmetric = has_channel_scales or groups > 1 or call.kind == "DEPTHWISE_CONV_2D"
    taps = scalar.product(sizes)
    depthwise_taps = taps if group_channels == 1 and groups > 1 and isinstance(taps, int) else None
    contraction = Contraction(product, RowQuantization(x.tensor.rank - 1, is_asymmetric), depthwise_taps=depthwise_taps)
    return contraction(x, weights, call.optional(2), call.result, fused_bounds(call))


def _weights_shape(x: Operand, weights: Operand, order: Sequence[int]) -> list[Size]:
    require_rank(x.tensor, "the data", len(order), len(order))
    require_rank(weights.tensor, "the weights", len(order), len(order))
    return [weights.tensor.shape[axis] for axis in order]


def _group_count(call: TfliteCall, channels: Size, group_channels: Size) -> int:
    """Where the channels are dynamic, the weights decide, and `conv` checks the data against them on each run."""
    if isinstance(channels, int) and isinstance(group_channels, int):
        return channels // group_channels
    if call.kind == "DEPTHWISE_CONV_2D":
        multiplier: int = call.option("depth_multiplier")
        return call.info(1).shape[-1] // multiplier
    return 1


@handles("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_convolution(call: TfliteCall) -> Tensor:
    """It is the gradient of a convolution of the result, so its padding follows from the result's shape."""
    call.redundant("quantized_bias_type")
    shape, weights, x, order = call.sizes(0), call.operand(1), call.operand(2), _WEIGHT_ORDERS[call.kind]
    _, filter_count, *sizes = _weights_shape(x, weights, order)
    message = "the shape that is asked for has {} channels, but the weights have {}"
    require(scalar.eq(shape[-1], filter_count), message, shape[-1], filter_count)
    windows = list(map(covering, windows_of(call, shape[1:-1], sizes), x.tensor.shape[1:-1], shape[1:-1]))
    return transposed(windows, order)(x, weights, call.optional(3), call.result, fused_bounds(call))


def covering(window: Window, positions: Size, length: Size) -> Window:
    """Returns the window with as much padding after the data as makes so many positions cover `length` elements."""
    return replace(window, after=as_size(window.after + window.covered(positions) - length))


def transposed(windows: Sequence[Window], order: Sequence[int] = _WEIGHT_ORDERS["TRANSPOSE_CONV"]) -> Contraction:
    def product(data: Tensor, filters: Tensor) -> Tensor:
        return channels_last(conv_transpose(channels_first(data), transpose(filters, order), None, windows))

    return Contraction(product, RowQuantization(len(order) - 1, is_asymmetric=True))
