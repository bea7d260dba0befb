"""Changes of a compute's axes that keep its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import Contraction, contraction_of
from tilewright.ir.definitions import Compute, axes_of
from tilewright.ir.expr import ZERO, Expr, Shape, Size, walk
from tilewright.ir.indexing import offset_of
from tilewright.ir.rewrite import renaming


@dataclass(frozen=True)
class Reindexed:
    """A compute over new axes, and where each element of the original is found in it."""

    compute: Compute
    position: tuple[Expr, ...]  # over the original's axes

    def over(self, shape: Shape, old: Sequence[Expr], new: Sequence[Expr]) -> Reindexed:
        """Moves to axes of `shape`. `old` gives the present axes from those, and `new` gives those from these."""
        compute = self.compute
        body = renaming(compute.axes, old)(compute.body)
        moved = Compute(compute.operands, shape, body, compute.reduce_shape, compute.reducer)
        return Reindexed(moved, tuple(map(renaming(compute.axes, self.position), new)))

    def permuted(self, order: Sequence[Expr]) -> Reindexed:
        """Keeps the axes in `order`; only those of size one may be left out."""
        shape = tuple(axis.extent for axis in order)
        new = dict(zip(order, axes_of(shape), strict=True))
        return self.over(shape, [new.get(axis, axis) for axis in self.compute.axes], order)

    def split(self, at: int, factor: int) -> Reindexed:
        axes, shape = self.compute.axes, _split_shape(self.compute.shape, at, factor)
        return self.over(shape, _joined(axes_of(shape), at, factor), _parted(axes, at, factor))

    def merged(self, at: int) -> Reindexed:
        """Joins an axis with the next."""
        axes, old = self.compute.axes, self.compute.shape
        shape = (*old[:at], scalar.product(old[at : at + 2]), *old[at + 2 :])
        return self.over(shape, _parted(axes_of(shape), at, old[at + 1]), _joined(axes, at, old[at + 1]))


def with_reduce_axes(compute: Compute, shape: Shape, old: Sequence[Expr]) -> Compute:
    return Compute(
        compute.operands, compute.shape, renaming(compute.reduce_axes, old)(compute.body), shape, compute.reducer
    )


def refined(start: Reindexed, reads: Callable[[Compute], Sequence[Expr]]) -> Reindexed:
    """Splits axes wherever that takes a division out of the address of one of `reads`."""
    while found := _next_split(reads(start.compute)):
        compute, (axis, factor) = start.compute, found
        if axis in compute.axes:
            start = start.split(compute.axes.index(axis), factor)
        else:
            at = compute.reduce_axes.index(axis)
            shape = _split_shape(compute.reduce_shape, at, factor)
            start = Reindexed(
                with_reduce_axes(compute, shape, _joined(axes_of(shape, "r"), at, factor)), start.position
            )
    return start


def undivided(compute: Compute) -> Compute:
    """`refined` for all its loads."""
    return refined(Reindexed(compute, compute.axes), lambda c: c.loads).compute


def contraction_in(compute: Compute) -> Contraction | None:
    """Looks through the divisions by which a grouped convolution finds its group."""
    return contraction_of(undivided(compute)) if compute.reducer else None


def is_affine(load: Expr) -> bool:
    """Whether each loop variable moves a load by a fixed step."""
    offset = offset_of(load)
    return not offset.sources and all(
        polynomial.coefficient_of(offset, v) is not None for v in offset.variables if v.op == "var"
    )


def _next_split(reads: Sequence[Expr]) -> tuple[Expr, int] | None:
    for e in walk(*map(offset_of, reads)):
        if e.op in ("floordiv", "mod") and e.args[1].is_const:
            for axis, coefficient in polynomial.terms(e.args[0]).items():
                factor, rest = divmod(e.args[1].value, coefficient)
                extent = axis.extent if axis.op == "var" else 0
                if not rest and factor > 1 and extent not in (0, factor) and scalar.mod(extent, factor) is ZERO:
                    return axis, factor
    return None


def _split_shape(shape: Shape, at: int, factor: int) -> Shape:
    return (*shape[:at], shape[at] // factor, factor, *shape[at + 1 :])


def _joined(axes: Sequence[Expr], at: int, inner: Size) -> list[Expr]:
    return [*axes[:at], axes[at] * inner + axes[at + 1], *axes[at + 2 :]]


def _parted(axes: Sequence[Expr], at: int, inner: Size) -> list[Expr]:
    return [*axes[:at], axes[at] // inner, axes[at] % inner, *axes[at + 1 :]]
