"""The domain `com.microsoft.nchwc`, which ONNX Runtime writes at its highest level of optimisation.

Its tensors claim the shape [batch, channels, rows, columns], but their elements lie as
[batch, channels / block, rows, columns, block]. Ordinary nodes between these operators rely on that order, so each
handler takes it and gives it. Where the image has a fixed size, the passes cancel most of that reordering.

The block is the number of floats in a vector of the machine that saved the file, and the file does not record it.
"""

from __future__ import annotations

import warnings
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft import products
from tilewright.frontends.onnx.microsoft.domain import WINDOW, handles, standard
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import Span, move_axis, reshape, take_spans, transpose
from tilewright.runtime.targets import parse_target
from tilewright.target import AVX512, NEON

PREFIX = "com.microsoft.nchwc::"
_RESIZE_OPSET = 13  # the first whose Resize needs no `roi`


def block_size() -> int:
    """That of this machine, which ONNX Runtime assumes too."""
    return 16 if parse_target("cpu").isa in (AVX512, NEON) else 8


@handles("ReorderInput", inputs=1, attributes="channels_last", prefix=PREFIX)
def reorder_input(call: OnnxCall) -> Tensor:
    """Zeros fill the last block."""
    require_rank(call[0], "the data", 4, 4)
    x, block = move_axis(call[0], -1, 1) if call.attribute("channels_last", 0) else call[0], block_size()
    batch, channels, *image = x.shape

    def element(n: Expr, c: Expr, row: Expr, column: Expr) -> Expr:
        return scalar.where(c < channels, x[n, c, row, column], 0)

    return _blocked(compute((batch, scalar.ceildiv(channels, block) * block, *image), element))


@handles("ReorderOutput", inputs=1, attributes="channels channels_last", prefix=PREFIX)
def reorder_output(call: OnnxCall) -> Tensor:
    x, channels, block = _plain(call[0]), call.attribute("channels"), block_size()
    require(scalar.within(x.shape[1] - channels, block), f"{{}} channels are not {channels} in {_blocks()}", x.shape[1])
    warnings.warn(
        f"this model was optimised for one processor's vectors, and is read in {_blocks()}. If another kind of "
        "processor saved it, its results are wrong. Use the model from before ONNX Runtime optimised it.",
        stacklevel=1,
    )
    y = take_spans(x, {1: Span(0, channels)})
    return move_axis(y, 1, -1) if call.attribute("channels_last", 0) else y


@handles("Conv", inputs=4, attributes=f"{WINDOW} group activation activation_params", prefix=PREFIX)
def conv(call: OnnxCall) -> Tensor:
    """A convolution of fewer channels than a block takes plain data, unless it is depthwise."""
    require_rank(call[1], "the weights", 4, 4)
    (filters, channels, *window), block = call[1].shape, block_size()
    if not isinstance(channels, int):
        raise UnsupportedError("the weights must have a fixed number of channels")
    filter_blocks = _whole_blocks(filters)
    if channels < block:
        weights = move_axis(reshape(call[1], (filter_blocks, channels, *window, block)), -1, 1)
    else:
        tiles = reshape(call[1], (filter_blocks, _whole_blocks(channels), *window, block, block))
        weights = transpose(tiles, [0, 5, 1, 4, 2, 3])  # in a tile, the filter changes fastest
    is_plain = channels < block and call.attribute("group", 1) == 1
    x, addend = call[0] if is_plain else _plain(call[0]), call.optional(3)
    operands = [x, reshape(weights, call[1].shape), call.optional(2), None if addend is None else _plain(addend)]
    return _blocked(products.conv(replace(call, inputs=list(operands))))


@handles("GlobalAveragePool", "GlobalMaxPool", inputs=1, prefix=PREFIX)
@handles("AveragePool", inputs=1, attributes=f"{WINDOW} ceil_mode count_include_pad", prefix=PREFIX)
@handles("MaxPool", inputs=1, attributes=f"{WINDOW} ceil_mode storage_order", prefix=PREFIX)
def pool(call: OnnxCall) -> Tensor:
    return _blocked(standard(call, call.operator, _plain(call[0])))


@handles("Upsample", inputs=1, attributes="coordinate_transformation_mode mode scales", prefix=PREFIX)
def upsample(call: OnnxCall) -> Tensor:
    attributes = {
        "mode": call.attribute("mode", "nearest"),
        "coordinate_transformation_mode": call.attribute("coordinate_transformation_mode", "asymmetric"),
        "nearest_mode": "floor",
    }
    scales = constant(call.attribute("scales"), FLOAT32)
    return _blocked(standard(call, "Resize", _plain(call[0]), None, scales, attributes=attributes, opset=_RESIZE_OPSET))


def _blocked(x: Tensor) -> Tensor:
    batch, channels, *image = x.shape
    return reshape(move_axis(reshape(x, (batch, _whole_blocks(channels), block_size(), *image)), 2, -1), x.shape)


def _plain(x: Tensor) -> Tensor:
    require_rank(x, "the data", 4, 4)
    batch, channels, *image = x.shape
    return reshape(move_axis(reshape(x, (batch, _whole_blocks(channels), *image, block_size())), -1, 2), x.shape)


def _whole_blocks(channels: Size) -> Size:
    require(scalar.eq(channels % block_size(), 0), f"{{}} channels are not whole {_blocks()}", channels)
    return channels // block_size()


def _blocks() -> str:
    return f"blocks of {block_size()}, as ONNX Runtime makes them on this processor"
