"""Operators that pick elements by their values."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import optional_single, single_index
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size
from tilewright.ir.dtypes import FLOAT32, INDEX
from tilewright.ir.expr import ZERO, index
from tilewright.ir.graph import Tensor
from tilewright.operators import selection, sorting, suppression
from tilewright.operators.views import reshape


@handles("NonZero")
def nonzero(call: OnnxCall) -> Tensor:
    return selection.nonzero(call[0])


@handles("Compress")
def compress(call: OnnxCall) -> Tensor:
    x, axis = _data_and_axis(call)
    return selection.compress(x, call[1], axis)


@handles("Unique")
def unique(call: OnnxCall) -> Sequence[Tensor]:
    return selection.unique(*_data_and_axis(call), ascending=bool(call.attribute("sorted", 1)))


@handles("TopK")
def top_k(call: OnnxCall) -> Sequence[Tensor]:
    k = index(call.attribute("k")) if call.opset < 10 else single_index(call[1], "k")
    return sorting.top_k(call[0], bind_size(k), call.attribute("axis", -1), bool(call.attribute("largest", 1)))


@handles("NonMaxSuppression")
def non_max_suppression(call: OnnxCall) -> Tensor:
    limit = optional_single(call, 2, "the number of boxes per class")
    max_overlap = optional_single(call, 3, "the threshold of overlap")
    return suppression.non_max_suppression(
        call[0],
        call[1],
        limit=ZERO if limit is None else scalar.cast(limit, INDEX),
        max_overlap=scalar.const(0, FLOAT32) if max_overlap is None else max_overlap,
        min_score=optional_single(call, 4, "the threshold of scores"),
        centered=bool(call.attribute("center_point_box", 0)),
    )


def _data_and_axis(call: OnnxCall) -> tuple[Tensor, int]:
    """Without an axis, the data is taken as one row."""
    x = call[0]
    return (x, call.attribute("axis")) if "axis" in call.attributes else (reshape(x, [x.size]), 0)
