"""Operators that reshape, slice, join or transpose."""

from __future__ import annotations

import itertools

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.operands import unit_axes
from tilewright.frontends.tflite.call import Operand, TfliteCall, handles
from tilewright.frontends.tflite.model import TensorInfo
from tilewright.frontends.tflite.quantized import from_steps
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators import joining, views
from tilewright.operators.arithmetic import round_half_away, unfused
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import from_end, normalize_axis, require_broadcasts_to, same_size
from tilewright.operators.strided_slice import SliceMasks, Subscript, strided_slice

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@handles("RESHAPE")
def reshape(call: TfliteCall) -> Tensor:
    """Older files give the shape as an option, where [0] stands for that of a scalar."""
    listed, given = call.option("new_shape", []), call.optional(1)
    if given is not None and given.rank == 1:
        wanted = call.indices(1)
    else:
        wanted = [] if listed == [0] else [index(size) for size in listed]
    return views.reshape(call[0], views.completed_shape(wanted, call[0].shape))


@handles("SQUEEZE")
def squeeze(call: TfliteCall) -> Tensor:
    x = call[0]
    if axes := call.option("squeeze_dims", []):
        return views.squeeze(x, sorted({normalize_axis(axis, x.rank) for axis in axes}))
    return views.squeeze(x, unit_axes(x, call.context.tensorflow.guess_rank))


@handles("EXPAND_DIMS")
def expand_dims(call: TfliteCall) -> Tensor:
    return views.unsqueeze(call[0], [call.integer(1)])


@handles("BROADCAST_TO")
def broadcast_to(call: TfliteCall) -> Tensor:
    shape = call.sizes(1)
    require_broadcasts_to(call[0], shape, "the data")
    return views.reshape(views.expand(call[0], shape), shape)


@handles("TRANSPOSE")
def transpose(call: TfliteCall) -> Tensor:
    return views.transpose(call[0], call.integers(1))


@handles("REVERSE_V2")
def reverse(call: TfliteCall) -> Tensor:
    return views.flip(call[0], call.integers(1))


@handles("SLICE")
def slice_(call: TfliteCall) -> Tensor:
    axes = zip(call[0].shape, call.sizes(1), call.indices(2), strict=True)
    return views.take_spans(call[0], dict(enumerate(itertools.starmap(views.sized_span, axes))))


@handles("STRIDED_SLICE")
def strided_slice_(call: TfliteCall) -> Tensor:
    x, starts, stops, steps = call[0], call.indices(1), call.indices(2), call.indices(3)
    masks = SliceMasks(*(call.option(name, 0) for name in _MASKS))
    if call.option("offset", False):  # each stop counts from its start
        if masks.begin or masks.ellipsis or masks.new_axis:
            raise UnsupportedError("offset=True is not supported with begin_mask, ellipsis_mask or new_axis_mask")
        stops = [from_end(start, size) + stop for start, stop, size in zip(starts, stops, x.shape, strict=False)]
    return strided_slice(x, Subscript(starts, stops, steps, masks))


@handles("SPLIT")
def split(call: TfliteCall) -> list[Tensor]:
    x, count = call[1], call.option("num_splits")
    axis = normalize_axis(call.integer(0), x.rank)
    _require_results(call, count)
    return views.split(x, axis, [x.shape[axis] // count] * count)


@handles("SPLIT_V")
def split_by_lengths(call: TfliteCall) -> list[Tensor]:
    x, lengths = call[0], call.indices(1)
    axis = normalize_axis(call.integer(2), x.rank)
    _require_results(call, call.option("num_splits"))
    rest = x.shape[axis] - sum(scalar.maximum(length, 0) for length in lengths)  # for the one that is -1
    return views.split(x, axis, [bind_size(scalar.where(scalar.eq(n, -1), rest, n)) for n in lengths])


@handles("UNPACK")
def unpack(call: TfliteCall) -> list[Tensor]:
    x, count = call[0], call.option("num", 0)
    axis = normalize_axis(call.option("axis", 0), x.rank)
    _require_results(call, count)
    same_size(x.shape[axis], count, "the size of the axis and the number of results")
    return [views.slice_at(x, axis, position) for position in range(count)]


def _require_results(call: TfliteCall, count: Size) -> None:
    if count != len(call.results):
        raise ModelError(f"it is to give {count} results, but the file lists {len(call.results)}")


@handles("PACK")
def pack(call: TfliteCall) -> Tensor:
    call.redundant("values_count")
    return joining.stack(call.tensors, call.option("axis", 0))


@handles("CONCATENATION")
def concatenate(call: TfliteCall) -> Tensor:
    parts = [_at_scale_of(call.result, call.operand(position)) for position in range(len(call.inputs))]
    if all(part.rank == 0 for part in parts):
        call.redundant("axis")
        return joining.stack(parts, 0)
    return joining.concat(parts, call.option("axis", 0))


def _at_scale_of(result: TensorInfo, part: Operand) -> Tensor:
    """Unlike the other operators, concatenation requantises in floats."""
    info = part.info
    if not result.is_quantized or (info.scale, info.zero_point) == (result.scale, result.zero_point):
        return part.tensor
    factor = info.scale * (1 / result.scale)
    offset = float(np.float32(-info.zero_point) * factor)

    def element(value: Expr) -> Expr:
        return from_steps(round_half_away(unfused(scalar.cast(value, FLOAT32) * float(factor)) + offset), result)

    return elementwise(element, part.tensor)
