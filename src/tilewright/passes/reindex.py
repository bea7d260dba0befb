"""Changes of a compute's axes that keep its values: permuting, splitting and merging them.

Splitting can take the divisions out of a read. For f in range(8), `x[f // 4, f % 4]` becomes `x[g, h]` over a shape of
(2, 4), and the original's element f is then found at the position (f // 4, f % 4).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import Contraction, contraction_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ZERO, Expr, Shape, Size, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.panels import panel_width
from tilewright.ir.rewrite import renaming


@dataclass(frozen=True)
class Reindexed:
    """A compute over new axes, and where each element of the original is found in it."""

    compute: Compute
    position: tuple[Expr, ...]  # over the original's axes

    def over(self, shape: Shape, old_from_new: Sequence[Expr], new_from_old: Sequence[Expr]) -> Reindexed:
        """Moves to the axes of `shape`, given the present axes in terms of those, and those in terms of these."""
        compute = self.compute
        body = renaming(compute.axes, old_from_new)(compute.body)
        moved = Compute(compute.operands, shape, body, compute.reduce_shape, compute.reducer)
        return Reindexed(moved, tuple(map(renaming(compute.axes, self.position), new_from_old)))

    def permuted(self, order: Sequence[Expr]) -> Reindexed:
        """Keeps the axes in `order`; only those of size one may be left out."""
        shape = tuple(axis.extent for axis in order)
        new = dict(zip(order, axes_of(shape), strict=True))
        return self.over(shape, [new.get(axis, axis) for axis in self.compute.axes], order)

    def split(self, at: int, factor: int) -> Reindexed:
        """Splits an axis into an outer one and an inner one of extent `factor`, which must divide it."""
        shape = _split_shape(self.compute.shape, at, factor)
        return self.over(shape, _joined(axes_of(shape), at, factor), _parted(self.compute.axes, at, factor))

    def merged(self, at: int) -> Reindexed:
        """Joins an axis with the next."""
        old = self.compute.shape
        shape = (*old[:at], scalar.product(old[at : at + 2]), *old[at + 2 :])
        return self.over(shape, _parted(axes_of(shape), at, old[at + 1]), _joined(self.compute.axes, at, old[at + 1]))


def with_reduce_axes(compute: Compute, shape: Shape, old_from_new: Sequence[Expr]) -> Compute:
    """Returns the compute with reduction axes of `shape`, given its present ones in terms of those."""
    body = renaming(compute.reduce_axes, old_from_new)(compute.body)
    return Compute(compute.operands, compute.shape, body, shape, compute.reducer)


def split_divided_axes(start: Reindexed, reads: Callable[[Compute], Sequence[Expr]]) -> Reindexed:
    """Splits axes wherever that takes a division out of the address of one of the loads that `reads` picks."""
    result = start
    while (split := _next_split(reads(result.compute))) is not None:
        axis, factor = split
        compute = result.compute
        if axis in compute.axes:
            result = result.split(compute.axes.index(axis), factor)
        else:
            at = compute.reduce_axes.index(axis)
            shape = _split_shape(compute.reduce_shape, at, factor)
            old_from_new = _joined(axes_of(shape, "r"), at, factor)
            result = Reindexed(with_reduce_axes(compute, shape, old_from_new), result.position)
    return result


def undivided(compute: Compute) -> Compute:
    """Returns the compute with its axes split so as to take what divisions it can out of all its loads."""
    return split_divided_axes(Reindexed(compute, compute.axes), lambda current: current.loads).compute


def contraction_in(compute: Compute) -> Contraction | None:
    """Matches a contraction, looking through the divisions by which a grouped convolution finds its group."""
    return contraction_of(undivided(compute)) if compute.reducer and panel_width(compute) is None else None


def is_affine(load: Expr) -> bool:
    """Whether each loop variable moves a load by a fixed step."""
    offset = offset_of(load)
    return not offset.sources and all(
        polynomial.coefficient_of(offset, v) is not None for v in offset.variables if v.op == "var"
    )


def _next_split(reads: Sequence[Expr]) -> tuple[Expr, int] | None:
    """Finds an axis in a division by a constant, and the factor of its extent at which that division cuts it."""
    for e in walk(*map(offset_of, reads)):
        if e.op not in ("floordiv", "mod") or not e.args[1].is_const:
            continue
        dividend, divisor = e.args
        for axis, coefficient in polynomial.terms(dividend).items():
            factor, remainder = divmod(divisor.value, coefficient)
            if axis.op != "var" or remainder != 0 or factor <= 1:
                continue
            if axis.extent not in (0, factor) and scalar.mod(axis.extent, factor) is ZERO:
                return axis, factor
    return None


def _split_shape(shape: Shape, at: int, factor: int) -> Shape:
    return (*shape[:at], shape[at] // factor, factor, *shape[at + 1 :])


def _joined(axes: Sequence[Expr], at: int, inner: Size) -> list[Expr]:
    return [*axes[:at], axes[at] * inner + axes[at + 1], *axes[at + 2 :]]


def _parted(axes: Sequence[Expr], at: int, inner: Size) -> list[Expr]:
    return [*axes[:at], axes[at] // inner, axes[at] % inner, *axes[at + 1 :]]
