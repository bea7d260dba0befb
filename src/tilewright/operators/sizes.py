"""Rules on axes and sizes that many operators share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import abbreviated, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Shape, Size, as_size, index, symbol
from tilewright.ir.graph import Tensor
from tilewright.ir.rewrite import substitute


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> list[int]:
    found = [normalize_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ModelError(f"an axis is repeated in {found}")
    return found


def from_end(position: Expr, size: Size) -> Expr:
    """A position along an axis, where a negative one counts from the end."""
    return scalar.where(position < 0, position + size, position)


def replaced(items: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    """A shape or indices, with others in place of the one at `axis`."""
    return [*items[:axis], *new, *items[axis + 1 :]]


def require_rank(x: Tensor, what: str, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = f"at least {least}" if most is None else str(least) if least == most else f"{least} to {most}"
        raise ModelError(f"{what} must have rank {wanted}, but has shape {list(x.shape)}")


def same_size(a: Size, b: Size, what: str) -> Size:
    """Insists that two sizes are equal, and returns the simpler."""
    require(scalar.eq(a, b), what + " must agree, but are {} and {}", a, b)
    return as_size(min(index(a), index(b), key=lambda size: (not size.is_const, size.depth)))


def require_shape(x: Tensor, shape: Sequence[Size], what: str) -> None:
    require_rank(x, what, len(shape), len(shape))
    for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        require(scalar.eq(size, wanted), f"axis {axis} of {what} must have size {{}}, but has {{}}", wanted, size)


def simplified_given(size: Size, e: Expr) -> Expr:
    """`e`, simplified by the fact that a size is not negative: a size of 2n - 1 shows that n is at least 1."""
    size = index(size)
    if size.lo >= 0 or size.op != "sum" or len(size.args) != 1 or size.value[1][0] < 0:
        return e
    (term,), (offset, (factor,)) = size.args, size.value
    least, excess = -(offset // factor), symbol("?excess")
    return substitute(substitute(e, {term: excess + least}), {excess: term - least})


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = abbreviated(_broadcast_size(result[axis], as_size(size)))
    return tuple(result)


def broadcast_indices(shape: Sequence[Size], indices: Sequence[Expr]) -> list[Expr]:
    """Where something of `shape` is read for the axes `indices` of a result that it was broadcast to."""
    return [i * _step(size, i) for size, i in zip(shape, indices[len(indices) - len(shape) :], strict=True)]


def broadcast_read(x: Tensor, indices: Sequence[Expr]) -> Expr:
    return x[broadcast_indices(x.shape, indices)]


def require_broadcasts_to(x: Tensor, shape: Sequence[Size], what: str) -> None:
    require_rank(x, what, 0, len(shape))
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        require(
            scalar.eq(size, target) | scalar.eq(size, 1),
            what + " has a size of {}, which does not broadcast to {}",
            size,
            target,
        )


def _step(size: Size, i: Expr) -> Size:
    if isinstance(size, int):
        return int(size != 1)
    if i.op == "var" and (i.extent is size or _is_capped(size, i.extent)):
        return 1
    return scalar.cast(scalar.ne(size, 1), INDEX)


def _is_capped(a: Size, b: Size) -> bool:
    """Whether `a` is `b` capped above one, as a slice of a table is. Then one is 1 only if the other is."""
    return isinstance(a, Expr) and a.op == "min" and b in a.args and all(x is b or x.lo > 1 for x in a.args)


def _alternatives(size: Size) -> set[Size]:
    """The sizes that an earlier broadcast chose between."""
    if isinstance(size, Expr) and size.op == "select" and size.args[0] is scalar.eq(size.args[2], 1):
        return _alternatives(as_size(size.args[1])) | _alternatives(as_size(size.args[2]))
    return {size}


def _broadcast_size(a: Size, b: Size) -> Size:
    if b == 1 or _alternatives(b) <= _alternatives(a):
        return a
    if a == 1 or _alternatives(a) <= _alternatives(b):
        return b
    if _is_capped(a, b) or _is_capped(b, a):
        return same_size(a, b, "sizes that broadcast")
    require(scalar.eq(a, b) | scalar.eq(a, 1) | scalar.eq(b, 1), "sizes {} and {} do not broadcast", a, b)
    return a if isinstance(a, int) else b if isinstance(b, int) else as_size(scalar.where(scalar.eq(a, 1), b, a))
