"""Reductions of the rows that share a number, and counts of such numbers."""

from __future__ import annotations

import ml_dtypes

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.values import zeros
from tilewright.ir import scalar
from tilewright.ir.builder import compute, scatter
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators.creation import full
from tilewright.operators.gathering import gather, non_negative
from tilewright.operators.segments import reduce_segments, sorted_segment_count
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import reshape

_REDUCERS = {"Sum": SUM, "Prod": PRODUCT, "Max": MAXIMUM, "Min": MINIMUM}
_SPARSE = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


@handles(*(f"UnsortedSegment{kind}" for kind in _REDUCERS))
def unsorted_segments(call: TfCall) -> Tensor:
    x, reducer = call[0], _REDUCERS[call.operator.removeprefix("UnsortedSegment")]
    initial = None
    if x.dtype.is_float and reducer in (MAXIMUM, MINIMUM):  # which start from the last finite number
        largest = float(ml_dtypes.finfo(x.dtype.numpy).max)  # type: ignore[no-untyped-call]
        initial = scalar.const(-largest if reducer is MAXIMUM else largest, x.dtype)
    return reduce_segments(reducer, x, call[1], call.size(2), initial)


@handles("SegmentMean", *(f"Segment{kind}" for kind in _REDUCERS))
def sorted_segments(call: TfCall) -> Tensor:
    return _combined(call.operator.removeprefix("Segment"), call[0], call[1], sorted_segment_count(call[1]))


@handles(*_SPARSE, *(f"{operator}WithNumSegments" for operator in _SPARSE))
def gathered_segments(call: TfCall) -> Tensor:
    call.ignore("sparse_gradient")
    kind = call.operator.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    ids = non_negative(call[2])
    count = call.size(3) if len(call.inputs) > 3 else sorted_segment_count(ids)
    return _combined(kind, gather(call[0], non_negative(call[1]), 0), ids, count)


def _combined(kind: str, x: Tensor, ids: Tensor, count: Size) -> Tensor:
    """An empty segment gives zero, or one for a product."""
    y = reduce_segments(_REDUCERS.get(kind, SUM), x, ids, count)
    if kind in ("Sum", "Prod"):
        return y
    lengths = reduce_segments(SUM, full(ids.shape, scalar.const(1, INT32)), ids, count)

    def element(*i: Expr) -> Expr:
        length = scalar.cast(scalar.maximum(lengths[i[0]], 1), y.dtype)
        if kind in ("Max", "Min"):
            return scalar.where(lengths[i[0]] > 0, y[i], 0)
        return y[i] / (length if kind == "Mean" else scalar.sqrt(length))

    return compute(y.shape, element)


@handles("Bincount", "DenseBincount")
def histogram(call: TfCall) -> Tensor:
    """Empty weights stand for ones. DenseBincount counts each row of a matrix apart."""
    values, size, weights = non_negative(call[0]), call.size(1), call[2]
    is_binary = call.attribute("binary_output", False)
    if call.operator == "Bincount" or values.rank == 0:
        values = reshape(values, [values.size])
    require_rank(values, "the values", 1, 2)
    if weights.size == 0 or is_binary:
        weights = full(values.shape, scalar.const(1, weights.dtype))
    weights = reshape(weights, values.shape)

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        value = scalar.cast(values[i], INDEX)
        return [*i[:-1], value], weights[i], scalar.within(value, size)

    return scatter(zeros((*values.shape[:-1], size), weights.dtype), values.shape, update, None if is_binary else SUM)
