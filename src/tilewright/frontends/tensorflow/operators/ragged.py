"""Ragged tensors. Each level of rows is a vector of *splits*: where each row starts, and last where all end."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.operands import single
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.creation import range_length
from tilewright.frontends.tensorflow.values import zeros
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, literal, require, scatter
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.gathering import gather, non_negative
from tilewright.operators.joining import concat, stack
from tilewright.operators.reduction import reduce
from tilewright.operators.segments import reduce_segments, sorted_segment_count
from tilewright.operators.sizes import (
    broadcast_read,
    broadcast_shapes,
    require_broadcasts_to,
    require_rank,
    require_shape,
)
from tilewright.operators.views import expand, reshape


def splits_of(lengths: Tensor) -> Tensor:
    return concat([literal([0]), cumulative(SUM, cast(lengths, INT64), 0)], 0)


def row_lengths(rows: Tensor, count: Size) -> Tensor:
    """Returns how many values each of `count` rows has, given the row of each value."""
    return reduce_segments(SUM, full(rows.shape, scalar.const(1, INT64)), non_negative(rows), count)


def _lengths_of(splits: Tensor) -> Tensor:
    return compute([splits.size - 1], lambda row: splits[row + 1] - splits[row])


def _longest(splits: Tensor) -> Expr:
    return scalar.maximum(reduce(MAXIMUM, _lengths_of(splits), [0])[()], 0)


def _places(splits: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """Returns the row of each of `count` values, and its position in that row."""

    def mark_end(row: Expr) -> tuple[list[Expr], Expr, Expr]:
        end = scalar.cast(splits[row + 1], INDEX)
        return [end], scalar.const(1, INT64), end < count

    rows = cumulative(SUM, scatter(zeros([count], INT64), [splits.size - 1], mark_end, SUM), 0)
    return rows, compute([count], lambda n: scalar.cast(n, INT64) - splits[rows[n]])


def checked_levels(levels: Sequence[Tensor], values: Tensor) -> list[Tensor]:
    """Returns the splits as int64, after insisting that each level divides the next."""
    require_rank(values, "the values", 1)
    levels = [cast(splits, INT64) for splits in levels]
    counts = [*(splits.size - 1 for splits in levels), values.shape[0]]  # of the rows of each level
    for splits, count in zip(levels, counts[1:], strict=True):
        require_rank(splits, "the splits", 1, 1)
        require(scalar.lt(0, splits.size), "the splits of a ragged tensor cannot be empty")
        rises = reduce(MINIMUM, _lengths_of(splits), [0])[()] >= 0
        has_ends = scalar.eq(splits[0], 0) & scalar.eq(splits[splits.size - 1], scalar.cast(count, INT64))
        require_of_data(rises & has_ends, "the splits of a ragged tensor must rise from 0 to {}", count)
    return levels


@handles("RaggedRange")
def ranges(call: TfCall) -> list[Tensor]:
    shape = broadcast_shapes([1], *(x.shape for x in call.tensors))
    starts, _, steps = call.tensors
    splits = splits_of(compute(shape, lambda row: range_length(*(broadcast_read(x, [row]) for x in call.tensors))))
    rows, positions = _places(splits, count := bind_size(splits[splits.size - 1]))
    starts, steps = (gather(expand(x, shape), rows, 0) for x in (starts, steps))
    values = compute([count], lambda n: starts[n] + scalar.cast(positions[n], steps.dtype) * steps[n])
    return [cast(splits, call.dtype("Tsplits")), values]


@handles("RaggedGather")
def gather_rows(call: TfCall) -> list[Tensor]:
    call.ignore("OUTPUT_RAGGED_RANK")  # which follows from the inputs
    *levels, values, indices = call.tensors
    results = [_even_splits(indices.shape[: axis + 1]) for axis in range(1, indices.rank)]
    chosen = cast(non_negative(reshape(indices, [indices.size])), INT64)
    for splits in checked_levels(levels, values):
        results.append(new := splits_of(gather(_lengths_of(splits), chosen, 0)))
        rows, positions = _places(new, bind_size(new[new.size - 1]))
        chosen = elementwise(scalar.add, gather(gather(splits, chosen, 0), rows, 0), positions)
    return [*(cast(splits, levels[0].dtype) for splits in results), gather(values, chosen, 0)]


def _even_splits(shape: Sequence[Size]) -> Tensor:
    return compute([scalar.product(shape[:-1]) + 1], lambda row: row * shape[-1])


@handles("RaggedTensorToSparse")
def to_sparse(call: TfCall) -> list[Tensor]:
    values = call.tensors[-1]
    levels = checked_levels(call.tensors[:-1], values)
    owners = compute([values.size], lambda n: unflatten(n, values.shape)[0])
    columns = [
        compute([values.size], lambda n, axis=axis: unflatten(n, values.shape)[axis]) for axis in range(1, values.rank)
    ]
    count = values.shape[0]
    for splits in reversed(levels):
        rows, positions = _places(splits, count)
        columns.insert(0, gather(positions, owners, 0))
        owners, count = gather(rows, owners, 0), splits.size - 1
    sizes = [count, *(bind_size(_longest(splits)) for splits in levels), *values.shape[1:]]
    return [stack([owners, *columns], 1), reshape(values, [values.size]), literal(sizes)]


@handles("RaggedTensorToTensor")
def to_dense(call: TfCall) -> Tensor:
    """A size of -1 in the shape is that of the longest row, and a scalar shape has only those."""
    values, fill = call[1], call[2]
    levels = checked_levels(_levels_from(call.attribute("row_partition_types"), call.tensors[3:]), values)
    natural = [index(levels[0].size - 1), *(scalar.cast(_longest(splits), INDEX) for splits in levels)]
    wanted = call.indices(0) if call[0].rank else [index(-1)] * (len(levels) + values.rank)
    if len(wanted) != len(levels) + values.rank:
        raise ModelError(f"the shape has {len(wanted)} sizes, for a tensor of rank {len(levels) + values.rank}")
    shape = [
        bind_size(scalar.where(given < 0, size, given))
        for given, size in zip(wanted, [*natural, *map(index, values.shape[1:])], strict=True)
    ]
    require_shape(values, (values.shape[0], *shape[len(natural) :]), "the values")
    require_broadcasts_to(fill, values.shape[1:], "the default value")

    def element(*i: Expr) -> Expr:
        position, exists = i[0], [i[0] < levels[0].size - 1]
        for splits, step in zip(levels, i[1:], strict=False):
            start, end = (scalar.cast(splits[position + n], INDEX) for n in range(2))
            position = start + step
            exists.append(position < end)
        value = values[[position, *i[len(natural) :]]]
        for condition in reversed(exists):  # each guards the reads of the next
            value = scalar.where(condition, value, broadcast_read(fill, i))
        return value

    return compute(shape, element)


def _levels_from(kinds: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the splits of each level, where some may be given as the row of each value."""
    levels: list[Tensor] = []
    count: Size | None = None  # of the rows of the next level
    for kind, tensor in zip(kinds, tensors, strict=True):
        if kind == "FIRST_DIM_SIZE" and not levels:
            count = bind_size(single(tensor, "the number of rows"))
        elif kind == "ROW_SPLITS":
            levels.append(tensor)
            count = bind_size(gather(tensor, literal([-1], ()), 0)[()])
        elif kind == "VALUE_ROWIDS" and count is not None:
            require(scalar.le(sorted_segment_count(tensor), count), "a value lies beyond the last row")
            levels.append(splits_of(row_lengths(tensor, count)))
            count = tensor.size
        else:
            raise UnsupportedError(f"row_partition_types={list(kinds)} is not supported")
    return levels
