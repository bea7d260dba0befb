"""Operators that only rearrange elements. They become strides in whatever reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import checked_shape, compute, require
from tilewright.ir.expr import Expr, Shape, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ops.sizes import normalize_axes


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = checked_shape(shape)
    if shape == x.shape:
        return x
    count = scalar.product(shape)
    require(scalar.eq(x.size, count), "cannot reshape {} elements to a shape that holds {}", x.size, count)
    runs = list(_matching_runs(x.shape, shape))

    def element(*i: Expr) -> Expr:
        return x[[j for old, new in runs for j in unflatten(flatten(i[new], shape[new]), x.shape[old])]]

    return compute(shape, element)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = normalize_axes(order, x.rank)
    if len(order) != x.rank:
        raise ModelError(f"{order} is not a permutation of {x.rank} axes")
    return compute([x.shape[axis] for axis in order], lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes into the shortest runs of axes that hold equally many elements, to keep indices simple."""
    a = b = 0
    if 0 not in old:
        for stop in range(1, len(old)):
            count = scalar.product(old[a:stop])
            end = next((end for end in range(b, len(new) + 1) if scalar.product(new[b:end]) == count), None)
            if end is not None:
                yield slice(a, stop), slice(b, end)
                a, b = stop, end
    yield slice(a, len(old)), slice(b, len(new))
