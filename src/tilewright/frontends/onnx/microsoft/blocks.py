"""Weights of a few bits each, with a scale for each block."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, require, rounding_data
from tilewright.ir.dtypes import FLOAT32, INT64, UINT4, UINT8, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.integers import ceil_div
from tilewright.operators import linalg
from tilewright.operators.bit_fields import fields_per_byte, unpack_fields
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.gathering import gather
from tilewright.operators.quantization import Granularity, dequantize
from tilewright.operators.sizes import from_end, normalize_axis, replaced, require_rank, require_shape
from tilewright.operators.views import Span, reshape, take_spans, transpose

INT8_ACCURACY = 4  # the `accuracy_level` that lets the data be rounded to bytes


def _block_size(size: int) -> int:
    if size < 1:
        raise ModelError(f"the size of a block must be positive, but is {size}")
    return size


def _middle(bits: int) -> Tensor:
    """The zero point of packed values that are given none."""
    return constant(1 << bits - 1, UINT8)


def _codes(packed: Tensor, bits: int, count: Size) -> Tensor:
    """Their type tells the passes that they can be stored in four bits."""
    values = unpack_fields(packed, bits, count)
    return cast(values, UINT4) if bits == UINT4.bits else values


def block_weights(
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    shape: tuple[Size, int],
    bits: int,
    block: int,
    dtype: DType,
    groups: Tensor | None = None,
) -> Tensor:
    """Returns the real values of a matrix [columns, K] that is packed in blocks along K.

    `groups` gives the number of the scale for each position along K, where GPTQ has reordered them.
    """
    columns, k_extent = shape
    blocks, per_byte = ceil_div(k_extent, _block_size(block)), fields_per_byte(bits)
    values = _codes(reshape(packed, (columns, blocks * block // per_byte)), bits, blocks * block)
    values, scale = take_spans(values, {1: Span(0, k_extent)}), reshape(scale, (columns, blocks))
    if zero is None:
        zero = _middle(bits)
    elif zero.dtype.is_float:  # it may have a fraction
        values, zero = cast(values, FLOAT32), reshape(zero, scale.shape)
    else:
        zero = unpack_fields(reshape(zero, (columns, ceil_div(blocks, per_byte))), bits, blocks)
    if groups is None:
        return dequantize(values, scale, zero, Granularity(1, block), dtype)
    require_rank(groups, "g_idx", 1, 1)
    require(scalar.le(k_extent, groups.shape[0]), "g_idx has {} elements of {}", groups.shape[0], k_extent)
    groups = take_spans(groups, {0: Span(0, k_extent)})
    scale, zero = gather(scale, groups, 1), gather(zero, groups, 1) if zero.rank else zero
    return dequantize(values, scale, zero, Granularity(1, 1), dtype)


@handles("MatMulNBits", inputs=6, attributes="K N accuracy_level bits block_size", weight_prepacked=0)
def matmul(call: OnnxCall) -> Tensor:
    shape, dtype = (call.attribute("N"), call.attribute("K")), call[0].dtype
    bits, block = call.attribute("bits", 4), call.attribute("block_size")
    if call[1].size == 0:  # stands for a projection that is left out, such as an adapter's
        return plus(full((*call[0].shape[:-1], shape[0]), scalar.const(0, dtype)), call.optional(5))
    weights = block_weights(call[1], call[2], call.optional(3), shape, bits, block, dtype.working, call.optional(4))
    with rounding_data(call.attribute("accuracy_level", 0) == INT8_ACCURACY):
        product = linalg.matmul(cast(call[0], dtype.working), transpose(weights, [1, 0]))
    return cast(plus(product, call.optional(5)), dtype)


@handles("GatherBlockQuantized", inputs=4, attributes="bits block_size gather_axis quantize_axis")
def gather_blocks(call: OnnxCall) -> Tensor:
    """Decodes only what it gathers, so the table stays small. An index out of range gives zeros."""
    data, indices, scale, zero = call[0], cast(call[1], INT64), call[2], call.optional(3)
    if not data.dtype.is_integer:
        raise UnsupportedError(f"quantised values of type {data.dtype} are not supported")
    axis = normalize_axis(call.attribute("gather_axis", 0), data.rank)
    blocked = normalize_axis(call.attribute("quantize_axis", 1), data.rank)
    block, bits = _block_size(call.attribute("block_size", 128)), call.attribute("bits", 4)
    per_byte = fields_per_byte(bits) if data.dtype is UINT8 else 1
    if per_byte > 1 and axis == data.rank - 1:
        raise ModelError("packed values cannot be gathered along their last axis")
    shape = [*data.shape[:-1], data.shape[-1] * per_byte]
    require_shape(scale, replaced(shape, blocked, scalar.ceildiv(shape[blocked], block)), "the scales")
    if zero is not None:
        zero = unpack_fields(zero, bits, scale.shape[-1]) if per_byte > 1 else zero
        require_shape(zero, scale.shape, "the zero points")

    size = scalar.cast(shape[axis], INT64)
    rows = elementwise(lambda i: scalar.clamp(from_end(i, size), 0, size - 1), indices)
    if per_byte == 2 and data.rank == 2:  # the passes pack such a table again, as they do a product's weights
        values = gather(_codes(data, bits, shape[-1]), rows, axis)
    else:
        values = gather(data, rows, axis)
        values = unpack_fields(values, bits, shape[-1]) if per_byte > 1 else values
    if axis == blocked:
        rows, per = elementwise(lambda i: i / block, rows), Granularity(0, 1)
    else:
        per = Granularity(blocked + (indices.rank - 1) * (blocked > axis), block)
    zero = gather(zero, rows, axis) if zero is not None else _middle(bits) if data.dtype is UINT8 else None
    y = dequantize(values, gather(scale, rows, axis), zero, per, scale.dtype)

    def element(*i: Expr) -> Expr:
        chosen = indices[i[axis : axis + indices.rank]]
        return scalar.where((chosen >= -size) & (chosen < size), y[i], 0)

    return compute(y.shape, element)
