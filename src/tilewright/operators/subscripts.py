"""NumPy's advanced indexing: each index is a tensor of integers, a mask, or None for a whole axis."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute, scatter
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.gathering import checked, gather, position
from tilewright.operators.selection import nonzero
from tilewright.operators.sizes import (
    broadcast_indices,
    broadcast_read,
    broadcast_shapes,
    require_broadcasts_to,
    require_shape,
)
from tilewright.operators.views import slice_at

Indices = Sequence[Tensor | None]


class _Selection:
    """The axes of the indices stand where the indexed ones did if those are adjacent, and else first."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        plain: list[Tensor | None] = []
        for given in indices:
            if given is None or given.dtype is not BOOL:
                plain.append(given)
                continue
            require_shape(given, x.shape[len(plain) :][: given.rank], "the mask")
            rows = nonzero(given)
            plain += [slice_at(rows, 0, index(axis)) for axis in range(given.rank)]
        self.indices = {axis: given for axis, given in enumerate(plain) if given is not None}
        self.sizes = [x.shape[axis] for axis in self.indices]
        first, last = min(self.indices), max(self.indices)
        common = broadcast_shapes(*(given.shape for given in self.indices.values()))
        start = first if last - first + 1 == len(self.indices) else 0
        self._common = slice(start, start + len(common))
        whole = [size for axis, size in enumerate(x.shape) if axis not in self.indices]
        self.shape = [*whole[:start], *common, *whole[start:]]

    def locate(self, i: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The place in the data of an element of the selection, and whether that is in range."""
        at, valid = [*i[: self._common.start], *i[self._common.stop :]], TRUE
        for (axis, given), size in zip(self.indices.items(), self.sizes, strict=True):
            j, inside = position(given, broadcast_indices(given.shape, i[self._common]), size)
            at.insert(axis, j)
            valid &= inside
        return at, valid


def subscript(x: Tensor, indices: Indices) -> Tensor:
    selection = _Selection(x, indices)
    if len(selection.indices) == 1:
        ((axis, only),) = selection.indices.items()
        return gather(x, only, axis)

    def element(*i: Expr) -> Expr:
        at, valid = selection.locate(i)
        return checked(valid, x[at], selection.sizes)

    return compute(selection.shape, element)


def assign(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """`x` after `x[indices] = values`, or after adding each of the values there."""
    given = [(axis, mask) for axis, mask in enumerate(indices) if mask is not None]
    (start, mask), *others = given
    if mask.dtype is BOOL and not others and not accumulate and values.size == 1:  # which needs no count of the mask
        require_shape(mask, x.shape[start:][: mask.rank], "the mask")
        return compute(x.shape, lambda *i: scalar.where(mask[i[start:][: mask.rank]], values[[0] * values.rank], x[i]))
    selection = _Selection(x, indices)
    rank = max(values.rank, len(selection.shape))
    domain = [*[1] * (rank - len(selection.shape)), *selection.shape]
    require_broadcasts_to(values, domain, "the values")

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        at, valid = selection.locate(i[rank - len(selection.shape) :])
        return at, broadcast_read(values, i), checked(valid, TRUE, selection.sizes)

    reducer = (MAXIMUM if x.dtype is BOOL else SUM) if accumulate else None
    return scatter(x, domain, update, reducer)
