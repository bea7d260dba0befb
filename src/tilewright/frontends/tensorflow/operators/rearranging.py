"""Operators that pad, repeat or shuffle elements by their position."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import ZERO, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import padding, rearranging
from tilewright.operators.sizes import normalize_axis
from tilewright.operators.views import move_axis


@handles("Pad", "PadV2")
def pad(call: TfCall) -> Tensor:
    fill = call.scalar(2) if call.operator == "PadV2" else scalar.const(0, call[0].dtype)
    return padding.pad(call[0], call.margins(1), fill)


@handles("MirrorPad")
def mirror_pad(call: TfCall) -> Tensor:
    is_symmetric = call.choice("mode", ("REFLECT", "SYMMETRIC")) == "SYMMETRIC"
    return padding.mirror_pad(call[0], call.margins(1), repeat_edge=is_symmetric)


@handles("Tile")
def tile(call: TfCall) -> Tensor:
    return rearranging.tile(call[0], call.sizes(1))


@handles("Roll")
def roll(call: TfCall) -> Tensor:
    x, shifts = call[0], [ZERO] * call[0].rank
    for axis, shift in zip(call.integers(2), call.indices(1), strict=True):
        shifts[normalize_axis(axis, x.rank)] += shift

    def source(i: Expr, shift: Expr, size: Size) -> Expr:
        return i if shift is ZERO else (i - shift) % scalar.maximum(size, 1)

    return compute(x.shape, lambda *i: x[list(map(source, i, shifts, x.shape))])


@handles("ReverseSequence")
def reverse_prefixes(call: TfCall) -> Tensor:
    return rearranging.reverse_prefixes(call[0], call[1], call.attribute("batch_dim"), call.attribute("seq_dim"))


@handles("DepthToSpace", "SpaceToDepth")
def move_blocks(call: TfCall) -> Tensor:
    channels = -1 if call.choice("data_format", ("NHWC", "NCHW")) == "NHWC" else 1
    function = rearranging.depth_to_space if call.operator == "DepthToSpace" else rearranging.space_to_depth
    y = function(move_axis(call[0], channels, 1), call.attribute("block_size"), channels_first=False)
    return move_axis(y, 1, channels)


@handles("SpaceToBatchND")
def space_to_batch(call: TfCall) -> Tensor:
    return rearranging.space_to_batch(call[0], call.integers(1), call.margins(2), scalar.const(0, call[0].dtype))


@handles("BatchToSpaceND")
def batch_to_space(call: TfCall) -> Tensor:
    return rearranging.batch_to_space(call[0], call.integers(1), call.margins(2))
