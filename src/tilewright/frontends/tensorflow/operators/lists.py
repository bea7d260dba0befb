"""TensorLists, and the TensorArrays of TensorFlow 1.

An array has a handle and a *flow*, a dummy that orders its reads and writes. Here the flow is the array's contents,
so each of its operators is one on a list, with the list last among the inputs.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.indexing import count_covering, scatter_rows
from tilewright.frontends.tensorflow.values import Packed, TensorList, TfValue
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, literal, require
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators.creation import full
from tilewright.operators.gathering import gather, non_negative
from tilewright.operators.joining import concat
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import Span, reshape, slice_at, take_spans, unsqueeze


def with_length(given: TensorList, length: Size) -> TensorList:
    """Returns the list cut short, or with more items that are not set."""
    if length == given.length:
        return given
    old = given.items
    items = compute((length, *given.item_shape), lambda n, *i: scalar.where(n < given.length, old[[n, *i]], 0))
    return replace(given, items=items)


def _with_items(given: TensorList, positions: Tensor, rows: Tensor, grows: bool) -> TensorList:
    """Returns the list with a row of `rows` at each position."""
    given = given.shaped(rows.shape[positions.rank :])
    if grows:
        given = with_length(given, as_size(scalar.maximum(given.length, count_covering(positions))))
    require_shape(rows, (*positions.shape, *given.item_shape), "an item, like the others of its list,")
    if given.length == 1 and positions.contents == (scalar.const(0, positions.dtype),):  # as Keras keeps a last output
        return replace(given, items=reshape(rows, given.items.shape))
    return replace(given, items=scatter_rows(given.items, positions, rows))


def _hinted(given: TensorList, call: TfCall, position: int) -> TensorList:
    """Returns a blank list with the shape of item that an input gives, unless that has a -1 for an unknown size."""
    if not given.is_blank or call[position].rank == 0:
        return given
    sizes = call.indices(position)
    return given if any(e.is_const and e.value < 0 for e in sizes) else given.shaped(list(map(bind_size, sizes)))


def _items(given: TensorList) -> Tensor:
    if given.is_blank:
        raise UnsupportedError("a list is read before the shape of its items is known")
    return given.items


def _read(call: TfCall, hint_position: int) -> Tensor:
    call.ignore("element_dtype")
    return _items(_hinted(call.tensor_list(0), call, hint_position))


def _concatenated(items: Tensor) -> list[Tensor]:
    """Returns the items along their first axis, and the length of each."""
    require_rank(items, "the list", 2)
    count, length, *rest = items.shape
    return [reshape(items, (count * length, *rest)), full([count], scalar.cast(length, INT64))]


@handles("TensorListReserve", "EmptyTensorList")
def reserve(call: TfCall) -> TfValue:
    length = call.size(1) if call.operator == "TensorListReserve" else 0  # the second input of the other is a limit
    if call.attribute("element_dtype") == "variant":
        return Packed((), length)
    return _hinted(TensorList.blank(length, call.dtype("element_dtype")), call, 0)


@handles("TensorListFromTensor")
def from_tensor(call: TfCall) -> TensorList:
    require_rank(call[0], "the data", 1)
    return TensorList(call[0])


@handles("TensorListLength", "TensorArraySizeV3")
def length_of(call: TfCall) -> Tensor:
    return literal([call.tensor_list(len(call.inputs) - 1).length], (), INT32)


@handles("TensorListElementShape")
def item_shape(call: TfCall) -> Tensor:
    return literal(_items(call.tensor_list(0)).shape[1:], dtype=call.dtype("shape_type"))


@handles("TensorListResize")
def resize(call: TfCall) -> TensorList:
    return with_length(call.tensor_list(0), call.size(1))


@handles("TensorListGetItem", "TensorListGather")
def get_items(call: TfCall) -> Tensor:
    return gather(_read(call, 2), non_negative(call[1]), 0)


@handles("TensorListStack")
def stack(call: TfCall) -> Tensor:
    items, count = _read(call, 1), call.attribute("num_elements")
    if count < 0:
        return items
    require(scalar.eq(items.shape[0], count), "the list must have {} items, but has {}", count, items.shape[0])
    return as_shape(items, (count, *items.shape[1:]))


@handles("TensorListConcatV2")
def concatenate(call: TfCall) -> list[Tensor]:
    return _concatenated(_read(call, 1))


@handles("TensorListSetItem")
def set_item(call: TfCall) -> TensorList:
    return _with_items(call.tensor_list(0), call[1], call[2], call.attribute("resize_if_index_out_of_bounds"))


@handles("TensorListScatterIntoExistingList")
def set_items(call: TfCall) -> TensorList:
    return _with_items(call.tensor_list(0), call[2], call[1], grows=True)


@handles("TensorListScatterV2")
def from_items(call: TfCall) -> TensorList:
    blank = TensorList.blank(bind_size(scalar.maximum(call.index(3), 0)), call[0].dtype)
    return _with_items(blank, call[1], call[0], grows=True)


@handles("TensorListPushBack")
def push(call: TfCall) -> TensorList:
    given = call.tensor_list(0).shaped(call[1].shape)
    return replace(given, items=concat([given.items, unsqueeze(call[1], [0])], 0))


@handles("TensorListPopBack")
def pop(call: TfCall) -> list[TfValue]:
    items = _read(call, 1)
    require(scalar.lt(0, items.shape[0]), "an empty list has no last item")
    last = items.shape[0] - 1
    return [TensorList(take_spans(items, {0: Span(0, last)})), slice_at(items, 0, last)]


@handles("TensorArrayV3")
def new_array(call: TfCall) -> list[TfValue]:
    call.ignore("clear_after_read", "identical_element_shapes", "tensor_array_name")
    array = replace(TensorList.blank(call.size(0), call.dtype("dtype")), grows=call.attribute("dynamic_size"))
    if (shape := call.attribute("element_shape")) is not None and None not in shape:
        array = array.shaped(shape)
    return [literal([0], ()), array]


@handles("TensorArrayReadV3", "TensorArrayGatherV3")
def read_array(call: TfCall) -> Tensor:
    call.ignore("dtype", "element_shape")
    return gather(_items(call.tensor_list(2)), non_negative(call[1]), 0)


@handles("TensorArrayWriteV3", "TensorArrayScatterV3")
def write_array(call: TfCall) -> TensorList:
    array = call.tensor_list(3)
    return _with_items(array, call[1], call[2], array.grows)


@handles("TensorArrayConcatV3")
def concatenate_array(call: TfCall) -> list[Tensor]:
    call.ignore("dtype", "element_shape_except0")
    return _concatenated(_items(call.tensor_list(1)))
