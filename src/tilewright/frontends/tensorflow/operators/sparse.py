"""Sparse tensors, which are a matrix of coordinates, a vector of values and a shape."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.indexing import scatter_rows
from tilewright.frontends.tensorflow.operators.ragged import row_lengths
from tilewright.frontends.tensorflow.operators.reduction import first_extremum
from tilewright.frontends.tensorflow.values import zeros
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, literal, require
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.gathering import gather, gather_nd, non_negative
from tilewright.operators.joining import concat
from tilewright.operators.reduction import reduce
from tilewright.operators.scattering import scatter_nd
from tilewright.operators.selection import nonzero, true_offsets
from tilewright.operators.sizes import from_end, require_rank, require_shape, same_size
from tilewright.operators.sorting import top_k
from tilewright.operators.views import completed_shape, expand, reshape, slice_at, transpose, unsqueeze

# Whether a value is in the result, from whether it is in each of the two sets.
_SET_OPERATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "union": lambda a, b: a | b,
    "intersection": lambda a, b: a & b,
    "a-b": lambda a, b: a & ~b,
    "b-a": lambda a, b: b & ~a,
}


@handles("SparseToDense")
def to_dense(call: TfCall) -> Tensor:
    call.ignore("validate_indices")  # which would refuse coordinates that are out of order
    coordinates = call[0] if call[0].rank == 2 else reshape(call[0], (call[0].size, 1))
    values = expand(call[2], coordinates.shape[:1])
    return scatter_nd(full(call.sizes(1), call.scalar(3)), non_negative(coordinates), values)


@handles("SparseReshape")
def reshape_coordinates(call: TfCall) -> list[Tensor]:
    coordinates, old = call[0], call.sizes(1)
    require_shape(coordinates, (coordinates.shape[0], len(old)), "the coordinates")
    new = completed_shape(call.indices(2), tuple(old))
    same_size(scalar.product(old), scalar.product(new), "the numbers of elements of the two shapes")

    def element(n: Expr, axis: Expr) -> Expr:
        offset = flatten([scalar.cast(coordinates[n, old_axis], INDEX) for old_axis in range(len(old))], old)
        return scalar.choose(axis, unflatten(offset, new))

    return [compute((coordinates.shape[0], len(new)), element), literal(new)]


@handles("SparseFillEmptyRows")
def fill_empty_rows(call: TfCall) -> list[Tensor]:
    """Also gives which rows were empty, and where each of the old values has gone. The result is sorted by row."""
    coordinates, values = call[0], call[1]
    require_rank(coordinates, "the coordinates", 2, 2)
    require(scalar.lt(0, coordinates.shape[1]), "a sparse scalar has no rows")
    require_shape(values, coordinates.shape[:1], "the values")
    rows = slice_at(coordinates, 1, 0)
    is_empty = elementwise(lambda length: scalar.eq(length, 0), row_lengths(rows, call.sizes(2)[0]))
    empty_rows = true_offsets(is_empty)
    added = compute((empty_rows.size, coordinates.shape[1]), lambda n, axis: scalar.where(axis > 0, 0, empty_rows[n]))
    all_coordinates = concat([coordinates, added], 0)
    all_values = concat([values, full(empty_rows.shape, call.scalar(3))], 0)
    _, order = top_k(slice_at(all_coordinates, 1, 0), all_values.size, 0, largest=False)
    places = scatter_rows(zeros(order.shape, INT64), order, compute(order.shape, lambda n: n))
    old_places = compute(values.shape, lambda n: places[n])
    return [gather(all_coordinates, order, 0), gather(all_values, order, 0), is_empty, old_places]


@handles("DenseToDenseSetOperation")
def set_operation(call: TfCall) -> list[Tensor]:
    """Each row along the last axis is a set."""
    call.ignore("validate_indices")
    is_wanted: Callable[[Expr, Expr], Expr] = _SET_OPERATIONS[call.choice("set_operation", _SET_OPERATIONS)]
    both = concat(call.tensors, -1)
    values, sources = top_k(both, both.shape[-1], -1, largest=False)
    in_second = reduce(MAXIMUM, elementwise(scalar.eq, unsqueeze(values, [-1]), unsqueeze(call[1], [-2])), [-1])

    def element(*i: Expr) -> Expr:
        """The sort is stable, so a run of equal values has those of the first set first."""
        *row, n = i
        opens_run = scalar.where(n > 0, scalar.ne(values[i], values[[*row, n - 1]]), True)
        in_first = scalar.cast(sources[i], INDEX) < call[0].shape[-1]
        return opens_run & is_wanted(in_first, in_second[i])

    return _packed_rows(values, compute(values.shape, element))


@handles("CTCGreedyDecoder")
def decode_greedily(call: TfCall) -> list[Tensor]:
    """From scores of [step, batch, class], gives the best class of each step, and minus the sum of their scores."""
    scores, lengths = call[0], call[1]
    require_rank(scores, "the scores", 3, 3)
    steps, batch, classes = scores.shape
    require_shape(lengths, [batch], "the lengths")
    require_of_data(reduce(MAXIMUM, lengths, [0])[()] <= scalar.cast(steps, lengths.dtype), "a sequence is too long")
    blank = scalar.cast(from_end(index(call.attribute("blank_index")), classes), INT64)
    merges_repeats: bool = call.attribute("merge_repeated")
    best, peaks = transpose(first_extremum(MAXIMUM, scores, 2), [1, 0]), reduce(MAXIMUM, scores, [2])

    def is_active(n: Expr, step: Expr) -> Expr:
        return step < scalar.cast(lengths[n], INDEX)

    def is_kept(n: Expr, step: Expr) -> Expr:
        repeats = scalar.where(step > 0, scalar.eq(best[n, step], best[n, step - 1]), False)
        return is_active(n, step) & scalar.ne(best[n, step], blank) & ~(repeats & merges_repeats)

    costs = compute(best.shape, lambda n, step: scalar.where(is_active(n, step), -peaks[step, n], 0))
    return [*_packed_rows(best, compute(best.shape, is_kept)), reduce(SUM, costs, [1], keep=True)]


def _packed_rows(x: Tensor, is_kept: Tensor) -> list[Tensor]:
    """Returns a sparse tensor of the elements that are kept, moved to the start of their row."""
    ranks = cumulative(SUM, cast(is_kept, INT64), -1)
    found = transpose(nonzero(is_kept), [1, 0])
    counts = gather_nd(ranks, found)
    coordinates = compute(found.shape, lambda n, axis: scalar.where(axis < x.rank - 1, found[n, axis], counts[n] - 1))
    longest = bind_size(scalar.maximum(reduce(MAXIMUM, ranks, range(x.rank))[()], 0))
    return [coordinates, gather_nd(x, found), literal([*x.shape[:-1], longest])]
