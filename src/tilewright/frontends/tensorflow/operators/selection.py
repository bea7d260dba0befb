"""Sorting, searching, and the operators whose data decides how many elements they return."""

from __future__ import annotations

from functools import partial

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INDEX, INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import selection, sorting
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.gathering import gather
from tilewright.operators.joining import stack
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import reshape, transpose


@handles("Where")
def true_positions(call: TfCall) -> Tensor:
    return transpose(selection.nonzero(call[0]), [1, 0])


@handles("TopKV2")
def top_k(call: TfCall) -> list[Tensor]:
    call.ignore("sorted")  # without which any order will do
    values, positions = sorting.top_k(call[0], call.size(1), -1, largest=True)
    return [values, cast(positions, call.dtype("index_type"))]


@handles("InTopKV2")
def is_in_top_k(call: TfCall) -> Tensor:
    """A tie counts for the target. No target is in a row that holds a NaN or an infinity."""
    scores, targets, k = call[0], call[1], call.index(2)
    require_rank(scores, "the predictions", 2, 2)
    require_shape(targets, scores.shape[:1], "the targets")
    classes = scores.shape[1]
    other = reduce_axis(classes)

    def obstacles(n: Expr) -> Expr:
        target = scalar.cast(targets[n], INDEX)
        is_better = scalar.cast(scores[n, other] > scores[n, target], INDEX)
        return total(scalar.where(scalar.within(target, classes) & is_finite(scores[n, other]), is_better, k), [other])

    return elementwise(
        lambda count: (scalar.cast(count, INDEX) < k) & scalar.lt(0, classes), compute(targets.shape, obstacles)
    )


@handles("Unique", "UniqueWithCounts")
def unique(call: TfCall) -> list[Tensor]:
    require_rank(x := call[0], "the data", 1, 1)
    keys = x
    if x.dtype.is_float:  # each NaN differs from every other, so its position is part of its key
        marks = compute(x.shape, lambda i: scalar.where(scalar.is_nan(x[i]), i, -1))
        keys = stack([cast(sorting.sort_keys(x), INT64), marks], 1)
    found, dtype = selection.unique(keys, 0, ascending=False), call.dtype("out_idx")
    results = [gather(x, found.first_positions, 0), cast(found.inverse, dtype), cast(found.counts, dtype)]
    return results if call.operator == "UniqueWithCounts" else results[:2]


@handles("DynamicPartition")
def partition(call: TfCall) -> list[Tensor]:
    x, count = call[0], call.attribute("num_partitions")
    require_shape(call[1], x.shape[: call[1].rank], "the partitions")
    rows = reshape(x, (call[1].size, *x.shape[call[1].rank :]))
    unknown = scalar.fail(f"a partition must be from 0 to {count - 1}", INT32)
    numbers = elementwise(lambda n: scalar.where((n >= 0) & (n < count), n, unknown), reshape(call[1], [call[1].size]))
    return [selection.compress(rows, elementwise(partial(scalar.eq, n), numbers), 0) for n in range(count)]


@handles("Bucketize")
def bucketize(call: TfCall) -> Tensor:
    real = FLOAT64 if call[0].dtype is FLOAT64 else FLOAT32
    boundaries = constant(call.attribute("boundaries"), real)
    return cast(sorting.search_sorted(boundaries, cast(call[0], real), right=True), INT32)


@handles("LowerBound", "UpperBound")
def search_sorted(call: TfCall) -> Tensor:
    require_rank(call[0], "the sorted values", 2, 2)
    require_shape(call[1], (call[0].shape[0], call[1].shape[-1]), "the values")
    return cast(sorting.search_sorted(call[0], call[1], right=call.operator == "UpperBound"), call.dtype("out_type"))
