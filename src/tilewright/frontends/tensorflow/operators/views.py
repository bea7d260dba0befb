"""Operators that only reshape, slice or join."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.operands import unit_axes
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.values import TfValue
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute
from tilewright.ir.expr import index
from tilewright.ir.graph import Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators import joining, views
from tilewright.operators.sizes import (
    broadcast_read,
    normalize_axis,
    require_broadcasts_to,
    require_rank,
    require_shape,
    same_size,
)
from tilewright.operators.strided_slice import SliceMasks, Subscript, assign_strided_slice, strided_slice


@handles("StopGradient", "PreventGradient")
def stop_gradient(call: TfCall) -> TfValue:
    call.ignore("message")
    x = call.value(0)
    return views.stop_gradient(x) if isinstance(x, Tensor) else x


@handles("EnsureShape")
def ensure_shape(call: TfCall) -> Tensor:
    x, wanted = call[0], call.attribute("shape")
    if wanted is None:
        return x
    require_rank(x, "the data", len(wanted), len(wanted))
    shape = [size if known is None else known for size, known in zip(x.shape, wanted, strict=True)]
    require_shape(x, shape, "the data")
    return as_shape(x, tuple(shape))


@handles("Reshape")
def reshape(call: TfCall) -> Tensor:
    return views.reshape(call[0], views.completed_shape(call.indices(1), call[0].shape))


@handles("Squeeze")
def squeeze(call: TfCall) -> Tensor:
    axes = {normalize_axis(axis, call[0].rank) for axis in call.attribute("squeeze_dims")}
    return views.squeeze(call[0], sorted(axes) or unit_axes(call[0], call.context.guess_rank))


@handles("ExpandDims")
def expand_dims(call: TfCall) -> Tensor:
    return views.unsqueeze(call[0], [call.integer(1)])


@handles("Transpose", "ConjugateTranspose")
def transpose(call: TfCall) -> Tensor:
    return views.transpose(call[0], call.integers(1))


@handles("BroadcastTo")
def broadcast_to(call: TfCall) -> Tensor:
    x, shape = call[0], call.sizes(1)
    require_broadcasts_to(x, shape, "the data")
    return x if tuple(shape) == x.shape else compute(shape, lambda *i: broadcast_read(x, i))


@handles("Concat")
def concat_after_axis(call: TfCall) -> Tensor:
    return joining.concat(call.tensors[1:], call.integer(0))


@handles("ConcatV2")
def concat(call: TfCall) -> Tensor:
    return joining.concat(call.tensors[:-1], call.integer(len(call.inputs) - 1))


@handles("Pack")
def pack(call: TfCall) -> Tensor:
    return joining.stack(call.tensors, call.attribute("axis"))


@handles("Unpack")
def unpack(call: TfCall) -> list[Tensor]:
    x, count = call[0], call.attribute("num")
    axis = normalize_axis(call.attribute("axis"), x.rank)
    same_size(x.shape[axis], count, "the size of the axis and the number of outputs")
    return [views.slice_at(x, axis, n) for n in range(count)]


@handles("Split")
def split_evenly(call: TfCall) -> list[Tensor]:
    x, count = call[1], call.attribute("num_split")
    axis = normalize_axis(call.integer(0), x.rank)
    return views.split(x, axis, [x.shape[axis] // count] * count)


@handles("SplitV")
def split(call: TfCall) -> list[Tensor]:
    """One of the lengths may be -1, for whatever the others leave."""
    x, given = call[0], call.indices(1)
    axis = normalize_axis(call.integer(2), x.rank)
    same_size(len(given), call.attribute("num_split"), "the numbers of lengths and of outputs")
    rest = x.shape[axis] - sum(scalar.maximum(e, 0) for e in given)
    return views.split(x, axis, [bind_size(scalar.where(scalar.eq(e, -1), index(rest), e)) for e in given])


@handles("Slice")
def slice_(call: TfCall) -> Tensor:
    x, starts, lengths = call[0], call.sizes(1), call.indices(2)
    if not len(starts) == len(lengths) == x.rank:
        raise ModelError(f"there are {len(starts)} starts and {len(lengths)} sizes for {x.rank} axes")
    return views.take_spans(x, dict(enumerate(map(views.sized_span, x.shape, starts, lengths))))


@handles("StridedSlice")
def subscript(call: TfCall) -> Tensor:
    return strided_slice(call[0], _subscript(call))


@handles("TensorStridedSliceUpdate")
def assign_subscript(call: TfCall) -> Tensor:
    return assign_strided_slice(call[0], _subscript(call), call[4])


def _subscript(call: TfCall) -> Subscript:
    masks = SliceMasks(*(call.attribute(f"{name}_mask") for name in SliceMasks._fields))
    return Subscript(call.indices(1), call.indices(2), call.indices(3), masks)


@handles("ReverseV2")
def reverse(call: TfCall) -> Tensor:
    return views.flip(call[0], call.integers(1))
