"""Reads at positions that a tensor gives. Positions are often floats, and by default are clipped to the range."""

from __future__ import annotations

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import FLOAT32, INDEX, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import gathering
from tilewright.operators.elementwise import cast
from tilewright.operators.rearranging import reverse_prefixes
from tilewright.operators.sizes import normalize_axis, replaced, require_rank, require_shape
from tilewright.operators.views import flip, move_axis, reshape, squeeze

_MODES = ("clip", "wrap", "raise")


@handles("Embedding", "_contrib_SparseEmbedding")
def embedding(call: MxnetCall) -> Tensor:
    call.ignore("dtype")  # of the table
    require_shape(call[1], [call.integer("input_dim"), call.integer("output_dim")], "the table")
    return _taken(call[1], call[0], 0, "clip")


@handles("take")
def take(call: MxnetCall) -> Tensor:
    axis = normalize_axis(call.integer("axis", 0), call[0].rank)
    return _taken(call[0], call[1], axis, call.choice("mode", _MODES, "clip"))


@handles("pick", "choose_element_0index", "batch_take")
def pick(call: MxnetCall) -> Tensor:
    x, mode = call[0], call.choice("mode", _MODES, "clip")
    axis = normalize_axis(call.integer("axis", -1), x.rank)
    indices = reshape(call[1], replaced(x.shape, axis, 1))
    y = compute(indices.shape, lambda *i: _read(x, i, axis, indices[i], mode))
    return y if call.flag("keepdims") else squeeze(y, [axis])


@handles("gather_nd")
def gather_nd(call: MxnetCall) -> Tensor:
    return gathering.gather_nd(call[0], move_axis(cast(call[1], INT64), 0, -1))


@handles("one_hot")
def one_hot(call: MxnetCall) -> Tensor:
    """Unlike the library's, it marks nothing for a negative index."""
    x, dtype = call[0], call.dtype("dtype", FLOAT32)
    on, off = scalar.const(call.real("on_value", 1), dtype), scalar.const(call.real("off_value", 0), dtype)
    shape = [*x.shape, call.integer("depth")]
    return compute(shape, lambda *i: scalar.where(scalar.eq(scalar.cast(x[i[:-1]], INDEX), i[-1]), on, off))


@handles("SequenceMask")
def sequence_mask(call: MxnetCall) -> Tensor:
    x, fill = call[0], scalar.const(call.real("value", 0), call[0].dtype)
    time, lengths = _sequences(call)
    if lengths is None:
        return x
    return compute(x.shape, lambda *i: scalar.where(i[time] < scalar.cast(lengths[i[1 - time]], INDEX), x[i], fill))


@handles("SequenceLast")
def sequence_last(call: MxnetCall) -> Tensor:
    time, lengths = _sequences(call)
    x = move_axis(call[0], time, 0)

    def element(*i: Expr) -> Expr:
        length = scalar.cast(x.shape[0] if lengths is None else lengths[i[0]], INDEX)
        return _read(x, (length, *i), 0, length - 1, "raise")

    return compute(x.shape[1:], element)


@handles("SequenceReverse")
def sequence_reverse(call: MxnetCall) -> Tensor:
    x, (time, lengths) = call[0], _sequences(call)
    if lengths is None:
        return flip(x, [time])
    return reverse_prefixes(x, lengths, 1 - time, time)


def _sequences(call: MxnetCall) -> tuple[int, Tensor | None]:
    """The axis of time, which is one of the first two, and the length of each sequence along the other."""
    require_rank(call[0], "the data", 2)
    time = int(call.choice("axis", ("0", "1"), "0"))
    if not call.flag("use_sequence_length"):
        return time, None
    require_shape(call[1], [call[0].shape[1 - time]], "the lengths")
    return time, call[1]


def _taken(x: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor:
    end = axis + indices.rank

    def element(*i: Expr) -> Expr:
        return _read(x, (*i[:axis], 0, *i[end:]), axis, indices[i[axis:end]], mode)

    return compute(replaced(x.shape, axis, *indices.shape), element)


def _read(x: Tensor, at: tuple[Size, ...], axis: int, position: Expr, mode: str) -> Expr:
    """The element `at` some indices, but for a `position` along one axis."""
    size, whole = x.shape[axis], scalar.cast(position, INDEX)
    require(scalar.lt(0, size), "cannot take elements from an empty axis")
    if mode == "raise":
        return gathering.checked(scalar.within(whole, size), x[replaced(at, axis, whole)], [size])
    return x[replaced(at, axis, whole % size if mode == "wrap" else scalar.clamp(whole, 0, size - 1))]
