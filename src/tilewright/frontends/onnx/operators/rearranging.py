"""Operators that pad, repeat, shuffle or mask elements by their position."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import optional_single, required_indices, single_index, sizes_from
from tilewright.ir import scalar
from tilewright.ir.expr import ZERO
from tilewright.ir.graph import Tensor
from tilewright.operators import padding, rearranging
from tilewright.operators.sizes import normalize_axes


@handles("Pad")
def pad(call: OnnxCall) -> Tensor:
    x, amounts, named = call[0], required_indices(call, 1, "pads"), call.known_ints(3)
    axes = normalize_axes(range(x.rank) if named is None else named, x.rank)
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"{len(axes)} axes need {2 * len(axes)} pads, but there are {len(amounts)}")
    given = {axis: (amounts[n], amounts[len(axes) + n]) for n, axis in enumerate(axes)}
    margins = [given.get(axis, (ZERO, ZERO)) for axis in range(x.rank)]
    if (mode := call.attribute("mode", "constant")) != "constant":
        return padding.pad_from_data(x, margins, mode)
    fill = optional_single(call, 2, "the padding value")
    return padding.pad(x, margins, scalar.const(call.attribute("value", 0), x.dtype) if fill is None else fill)


@handles("Tile")
def tile(call: OnnxCall) -> Tensor:
    return rearranging.tile(call[0], sizes_from(call, 1))


@handles("Trilu")
def trilu(call: OnnxCall) -> Tensor:
    diagonal = ZERO if call.optional(1) is None else single_index(call[1], "the diagonal")
    return rearranging.triangle(call[0], diagonal, bool(call.attribute("upper", 1)))


@handles("DepthToSpace", "SpaceToDepth")
def move_blocks(call: OnnxCall) -> Tensor:
    mode = call.attribute("mode", "DCR")
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"the mode cannot be {mode!r}")
    move = rearranging.depth_to_space if call.operator == "DepthToSpace" else rearranging.space_to_depth
    return move(call[0], call.attribute("blocksize"), mode == "CRD")


@handles("ReverseSequence")
def reverse_sequence(call: OnnxCall) -> Tensor:
    axes = call.attribute("batch_axis", 1), call.attribute("time_axis", 0)
    return rearranging.reverse_prefixes(call[0], call[1], *axes)
