"""Ragged tensors packed into variants, which is how `tf.map_fn` takes them apart into rows and joins its results."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall, handles, handles_packed
from tilewright.frontends.tensorflow.operators.ragged import checked_levels
from tilewright.frontends.tensorflow.values import Packed
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, literal, require
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.joining import concat
from tilewright.operators.views import Span, take_spans


def _packed(call: TfCall, position: int) -> Packed:
    if not isinstance(value := call.value(position), Packed):
        raise ModelError(f"input {position} must hold ragged tensors")
    return value


def _complete(rows: Packed) -> Packed:
    if rows.is_blank:
        raise UnsupportedError("a list of ragged tensors is read before it is written")
    if rows.length is not None:
        count = rows.parts[0].size - 1
        require(scalar.eq(count, rows.length), "only {} of a list's {} ragged tensors are set", count, rows.length)
    return rows


@handles("RaggedTensorToVariant")
def pack(call: TfCall) -> Packed:
    """With `batched_input`, each row is a variant of its own."""
    *given, values = call.tensors
    levels = checked_levels(given, values)
    if not call.attribute("batched_input"):
        return Packed((*levels, values), length=None)
    if not levels:
        raise UnsupportedError("batched_input=True is not supported for a tensor that is not ragged")
    return Packed((*levels, values), length=levels[0].size - 1)


@handles_packed("RaggedTensorFromVariant")
def unpack(call: TfCall) -> list[Tensor]:
    call.ignore("input_ragged_rank", "Tvalues")  # which follow from the variants
    *levels, values = _complete(_packed(call, 0)).parts
    call.choice("output_ragged_rank", [len(levels)])
    dtype = call.dtype("Tsplits")
    return [*(cast(splits, dtype) for splits in levels), values]


@handles_packed("Shape")
def shape(call: TfCall) -> Tensor:
    length = _packed(call, 0).length
    return literal([] if length is None else [length], dtype=call.dtype("out_type"))


@handles_packed("TensorListFromTensor", "TensorListStack")
def between_list_and_vector(call: TfCall) -> Packed:
    call.ignore("element_dtype", "num_elements")
    return _complete(_packed(call, 0))


@handles_packed("TensorListGetItem")
def get_row(call: TfCall) -> Packed:
    call.ignore("element_dtype")
    outer, *levels, values = _complete(_packed(call, 0)).parts
    row = call.size(1)
    require(scalar.lt(row, outer.size - 1), "a list of {} items has no item {}", outer.size - 1, row)
    span, parts = _within(outer, Span(row, 1)), []
    for splits in levels:
        parts.append(_moved(splits, Span(span.first, span.length + 1), -splits[span.first]))
        span = _within(splits, span)
    return Packed((*parts, take_spans(values, {0: span})), length=None)


def _within(splits: Tensor, rows: Span) -> Span:
    """Returns what some rows hold of the next level."""
    return Span(bind_size(splits[rows.first]), bind_size(splits[rows.first + rows.length] - splits[rows.first]))


def _moved(splits: Tensor, span: Span, offset: Expr) -> Tensor:
    return elementwise(lambda split: split + offset, take_spans(splits, {0: span}))


@handles_packed("TensorListSetItem")
def append_row(call: TfCall) -> Packed:
    call.choice("resize_if_index_out_of_bounds", [False])
    *item_levels, item_values = _packed(call, 2).parts
    count = item_levels[0].size - 1 if item_levels else item_values.shape[0]
    new = Packed((literal([0, count]), *item_levels, item_values), length=1)
    rows = _packed(call, 0).shaped_like(new)
    *levels, values = rows.parts
    require(scalar.eq(call.size(1), levels[0].size - 1), "the ragged tensors of a list must be set in order")
    joined = [
        concat([old, _moved(more, Span(1, more.size - 1), old[old.size - 1])], 0)
        for old, more in zip(levels, new.parts[:-1], strict=True)
    ]
    return replace(rows, parts=(*joined, concat([values, item_values], 0)))
