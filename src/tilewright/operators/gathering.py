"""Reads at positions that a tensor gives. A negative position counts from the end, and one out of range is an error."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import from_end, normalize_axis, replaced, require_rank, same_size


def position(indices: Tensor, at: Sequence[Size], size: Size) -> tuple[Expr, Expr]:
    """The position that `indices[at]` names along an axis of `size`, and whether it is in range."""
    if not indices.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {indices.dtype}")
    i = scalar.cast(indices[at], INDEX)
    return from_end(i, size), _in_range(i, size)


def checked(valid: Expr, value: Expr, sizes: Sequence[Size]) -> Expr:
    """`value`, but an error unless the positions along axes of these sizes are valid."""
    axes = f"an axis of size {sizes[0]}" if len(sizes) == 1 else f"axes of sizes {list(sizes)}"
    return scalar.where(valid, value, scalar.fail(f"an index is out of range for {axes}", value.dtype))


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`x` with the axes of `indices` in place of one of its own."""
    axis = normalize_axis(axis, x.rank)
    size, end = x.shape[axis], axis + indices.rank
    extremes = _extremes(indices)
    for extreme in extremes:
        require(_in_range(extreme, size), "the index {} is out of range for an axis of size {}", extreme, size)

    def element(*i: Expr) -> Expr:
        j, valid = position(indices, i[axis:end], size)
        return checked(TRUE if extremes else valid, x[[*i[:axis], j, *i[end:]]], [size])

    return compute(replaced(x.shape, axis, *indices.shape), element)


def non_negative(indices: Tensor) -> Tensor:
    """Returns the indices, of which a negative one is an error."""
    if indices.array is not None and indices.array.min(initial=0) >= 0:
        return indices
    return elementwise(lambda i: scalar.where(i < 0, scalar.fail("an index is negative", i.dtype), i), indices)


def gather_in_batches(x: Tensor, indices: Tensor, axis: int, batch_rank: int) -> Tensor:
    """Like `gather`, but the first `batch_rank` axes of the data and of the indices are the same axes."""
    if not batch_rank:
        return gather(x, indices, axis)
    if not 0 < batch_rank <= min(axis, indices.rank):
        raise ModelError(f"batch_dims cannot be {batch_rank}, for axis {axis} and indices of rank {indices.rank}")
    for size, other in zip(x.shape[:batch_rank], indices.shape, strict=False):
        same_size(size, other, "the batches of data and indices")
    end = axis + indices.rank - batch_rank

    def element(*i: Expr) -> Expr:
        j, is_valid = position(indices, [*i[:batch_rank], *i[axis:end]], x.shape[axis])
        return checked(is_valid, x[[*i[:axis], j, *i[end:]]], [x.shape[axis]])

    return compute((*x.shape[:axis], *indices.shape[batch_rank:], *x.shape[axis + 1 :]), element)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """For each element of `indices`, the element of `x` at the same place but for that position along `axis`."""
    axis = normalize_axis(axis, x.rank)
    require_fits(indices, x, axis)

    def element(*i: Expr) -> Expr:
        j, valid = position(indices, i, x.shape[axis])
        return checked(valid, x[replaced(i, axis, j)], [x.shape[axis]])

    return compute(indices.shape, element)


def gather_nd(x: Tensor, indices: Tensor, batch_rank: int = 0) -> Tensor:
    """The slices of `x` at the coordinates along the last axis of `indices`. Both start with the batch axes."""
    sizes = addressed_sizes(x, indices, batch_rank)
    batch = [same_size(x.shape[n], indices.shape[n], "the batches of data and indices") for n in range(batch_rank)]
    outer = indices.rank - 1

    def element(*i: Expr) -> Expr:
        at, valid = coordinates(indices, i[:outer], sizes)
        return checked(valid, x[[*i[:batch_rank], *at, *i[outer:]]], sizes)

    return compute([*batch, *indices.shape[batch_rank:-1], *x.shape[batch_rank + len(sizes) :]], element)


def require_fits(indices: Tensor, x: Tensor, axis: int) -> None:
    """Insists that `indices` is no larger than `x`, except along `axis`."""
    require_rank(indices, "the indices", x.rank, x.rank)
    for other, (size, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            require(scalar.le(size, limit), f"along axis {other} there are {{}} indices for {{}} elements", size, limit)


def addressed_sizes(x: Tensor, indices: Tensor, batch_rank: int = 0) -> Sequence[Size]:
    """The sizes of the axes of `x` that the coordinates in `indices` address."""
    if batch_rank < 0:
        raise ModelError(f"the number of batch axes cannot be {batch_rank}")
    require_rank(indices, "the indices", batch_rank + 1)
    length = indices.shape[-1]
    if not isinstance(length, int) or batch_rank + length > x.rank:
        raise ModelError(f"an index must have a fixed length of at most {x.rank - batch_rank}, but has {length}")
    return x.shape[batch_rank : batch_rank + length]


def coordinates(indices: Tensor, at: Sequence[Size], sizes: Sequence[Size]) -> tuple[list[Expr], Expr]:
    """The positions in the vector `indices[at]`, and whether all are in range."""
    found = [position(indices, [*at, n], size) for n, size in enumerate(sizes)]
    return [j for j, _ in found], scalar.all_of(valid for _, valid in found)


def _in_range(i: Expr, size: Size) -> Expr:
    return (i >= -size) & (i < size)


def _extremes(indices: Tensor) -> list[Expr]:
    """The least and greatest index, where they are known without a run: checking them spares checking each."""
    if indices.dtype.is_integer and indices.array is not None and indices.array.size:
        return [index(indices.array.min()), index(indices.array.max())]
    return [scalar.cast(indices.contents[0], INDEX)] if indices.contents and indices.size == 1 else []
