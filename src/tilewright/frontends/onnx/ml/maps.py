"""The operators that make maps, and those that make tensors of them."""

from __future__ import annotations

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.ml.domain import as_rows, handles, keys_for, one_of
from tilewright.frontends.onnx.ml.scores import choice
from tilewright.frontends.onnx.values import Maps
from tilewright.ir import scalar
from tilewright.ir.builder import compute, scatter
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX, INT64, STRING
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.conversion import convert
from tilewright.operators.creation import full
from tilewright.operators.lookup import positions_among
from tilewright.operators.sizes import same_size
from tilewright.operators.sorting import top_k

_CAST_TYPES = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}


@handles("ZipMap")
def zip_map(call: OnnxCall) -> Maps:
    scores, labels = as_rows(call[0]), one_of(call, classlabels_int64s=np.int64, classlabels_strings=object)
    same_size(scores.shape[1], len(labels), "the numbers of scores and of labels")
    return Maps(call.context.stored(labels), scores)


@handles("DictVectorizer")
def dict_vectorizer(call: OnnxCall) -> Tensor:
    given = _one_map(call)
    vocabulary = keys_for(call, given.keys, one_of(call, int64_vocabulary=np.int64, string_vocabulary=object))
    blank = scalar.const(0, given.values.dtype)  # which for strings is the empty one
    return _spread(given.values, positions_among(given.keys, vocabulary), len(vocabulary), blank)


@handles("CastMap")
def cast_map(call: OnnxCall) -> Tensor:
    given = _one_map(call)
    if given.keys.dtype is not INT64:
        raise ModelError(f"the keys must be int64, but are {given.keys.dtype}")
    values = convert(given.values, _CAST_TYPES[choice(call, "cast_to", tuple(_CAST_TYPES), "TO_FLOAT")])
    if choice(call, "map_form", ("DENSE", "SPARSE"), "DENSE") == "DENSE":
        _, order = top_k(given.keys, given.keys.size, 0, largest=False)
        return compute((1, order.size), lambda _, n: values[order[n]])
    zero = call.context.stored(np.array("0", object))[()] if values.dtype is STRING else scalar.const(0, values.dtype)
    return _spread(values, given.keys, call.attribute("max_map", 1), zero)


def _one_map(call: OnnxCall) -> Maps:
    given = call.value(0)
    if not isinstance(given, Maps) or given.values.rank != 1:
        raise ModelError("the input must be a map")
    return given


def _spread(values: Tensor, positions: Tensor, width: int, blank: Expr) -> Tensor:
    """Returns one row with the values at their positions. Those beyond its width are left out."""

    def update(n: Expr) -> tuple[list[Size], Expr, Expr]:
        at = scalar.cast(positions[n], INDEX)
        return [0, at], values[n], scalar.where(at < 0, scalar.fail("a key is negative", BOOL), at < width)

    return scatter(full((1, width), blank), values.shape, update)
