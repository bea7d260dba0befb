"""Operators that pad, repeat or shuffle elements by their position."""

from __future__ import annotations

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.operators.convolution import channels_first, channels_last
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators import padding, rearranging
from tilewright.operators.padding import Margins
from tilewright.operators.sizes import require_rank, require_shape


def _margins(call: TfliteCall, position: int) -> Margins:
    amounts = call.sizes(position)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _zero(call: TfliteCall) -> Expr:
    return scalar.const(call.result.zero_point if call.result.is_quantized else 0, call[0].dtype)


@handles("PAD", "PADV2")
def pad(call: TfliteCall) -> Tensor:
    return padding.pad(call[0], _margins(call, 1), _zero(call) if call.optional(2) is None else call.single(2))


@handles("MIRROR_PAD")
def mirror_pad(call: TfliteCall) -> Tensor:
    repeat_edge = call.choice("mode", {"REFLECT": False, "SYMMETRIC": True}, "REFLECT")
    return padding.mirror_pad(call[0], _margins(call, 1), repeat_edge=repeat_edge)


@handles("DILATE")
def dilate(call: TfliteCall) -> Tensor:
    return padding.dilate(call[0], call.integers(1), call.single(2))


@handles("TILE")
def tile(call: TfliteCall) -> Tensor:
    return rearranging.tile(call[0], call.sizes(1))


@handles("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(call: TfliteCall) -> Tensor:
    move = rearranging.depth_to_space if call.kind == "DEPTH_TO_SPACE" else rearranging.space_to_depth
    return channels_last(move(channels_first(call[0]), call.option("block_size", 0), channels_first=False))


@handles("SPACE_TO_BATCH_ND")
def space_to_batch(call: TfliteCall) -> Tensor:
    return rearranging.space_to_batch(call[0], call.integers(1), _margins(call, 2), _zero(call))


@handles("BATCH_TO_SPACE_ND")
def batch_to_space(call: TfliteCall) -> Tensor:
    return rearranging.batch_to_space(call[0], call.integers(1), _margins(call, 2))


@handles("REVERSE_SEQUENCE")
def reverse_sequence(call: TfliteCall) -> Tensor:
    return rearranging.reverse_prefixes(call[0], call[1], call.option("batch_dim", 0), call.option("seq_dim", 0))


@handles("MATRIX_DIAG")
def diagonal_matrix(call: TfliteCall) -> Tensor:
    x = call[0]
    require_rank(x, "the diagonal", 1)
    return compute((*x.shape, x.shape[-1]), lambda *i: scalar.where(scalar.eq(i[-2], i[-1]), x[i[:-1]], 0))


@handles("MATRIX_SET_DIAG")
def set_diagonal(call: TfliteCall) -> Tensor:
    x, diagonal = call[0], call[1]
    require_rank(x, "the matrices", 2)
    require_shape(diagonal, [*x.shape[:-2], as_size(scalar.minimum(*x.shape[-2:]))], "the diagonal")
    return compute(x.shape, lambda *i: scalar.where(scalar.eq(i[-2], i[-1]), diagonal[i[:-1]], x[i]))
