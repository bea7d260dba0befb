"""Padding. A negative amount crops, and does so before anything is added."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require
from tilewright.ir.expr import TRUE, Expr, Size, index
from tilewright.ir.graph import Tensor

Margins = Sequence[tuple[Size, Size]]  # before and after, for each axis; they may be known only at run time


def pad(x: Tensor, margins: Margins, fill: Expr) -> Tensor:
    def element(*i: Expr) -> Expr:
        inner = [j - before for j, (before, _) in zip(i, margins, strict=True)]
        return scalar.where(scalar.all_of(map(scalar.within, inner, x.shape)), x[inner], fill)

    return compute(_padded_shape(x, margins), element)


def dilate(x: Tensor, factors: Sequence[int], fill: Expr) -> Tensor:
    """Pads between the elements, so that those along each axis lie a factor apart."""
    if min(factors, default=1) < 1:
        raise ModelError(f"each dilation must be positive, but they are {list(factors)}")
    shape = [scalar.maximum((size - 1) * factor + 1, 0) for size, factor in zip(x.shape, factors, strict=True)]

    def element(*i: Expr) -> Expr:
        is_original = scalar.all_of(scalar.eq(j % factor, 0) for j, factor in zip(i, factors, strict=True))
        return scalar.where(is_original, x[list(map(scalar.floordiv, i, factors))], fill)

    return compute(shape, element)


def pad_from_data(x: Tensor, margins: Margins, mode: str) -> Tensor:
    """Pads by repeating the "edge", by going on from the other side ("wrap"), or by turning back ("reflect")."""
    if mode not in ("edge", "wrap", "reflect"):
        raise ModelError(f"the mode of padding cannot be {mode!r}")
    shape = _padded_shape(x, margins)
    sources = [
        _source(mode, size, padded, index(before), index(after))
        for size, padded, (before, after) in zip(x.shape, shape, margins, strict=True)
    ]
    return compute(shape, lambda *i: x[[source(j) for source, j in zip(sources, i, strict=True)]])


def mirror_pad(x: Tensor, margins: Margins, *, repeat_edge: bool) -> Tensor:
    """Pads with a mirror image, which must fit in the data. The mirror lies on the edge, or just beyond it."""
    shape, gap = _padded_shape(x, margins), 0 if repeat_edge else 1
    for size, pair in zip(x.shape, margins, strict=True):
        for margin in pair:
            amount = bind_size(index(margin))
            fits = scalar.eq(amount, 0) | scalar.le(amount + gap, size)
            require(fits, "{} elements cannot be mirrored from an axis of {}", amount, size)

    def source(i: Expr, size: Size, pair: tuple[Size, Size]) -> Expr:
        inner = i - pair[0]
        if pair[0] != 0:
            inner = scalar.maximum(inner, gap - 1 - inner)
        return inner if pair[1] == 0 else scalar.minimum(inner, 2 * size - 1 - gap - inner)

    return compute(shape, lambda *i: x[list(map(source, i, x.shape, margins))])


def _padded_shape(x: Tensor, margins: Margins) -> list[Size]:
    return [bind_size(index(size) + before + after) for size, (before, after) in zip(x.shape, margins, strict=True)]


def _source(mode: str, size: Size, padded: Size, before: Expr, after: Expr) -> Callable[[Expr], Expr]:
    """For a position along a padded axis, the position that it copies."""
    if before.hi <= 0 and after.hi <= 0 and not before.sources:
        return lambda i: i - before
    first = scalar.maximum(-before, 0)
    # The upper bound changes nothing, unless amounts from a feed are so large that they wrap.
    kept = bind_size(scalar.minimum(size - first + scalar.minimum(after, 0), size))
    require(scalar.lt(0, kept) | scalar.eq(padded, 0), f"an empty axis cannot be padded in the mode {mode!r}")
    last, added = index(kept) - 1, scalar.maximum(before, 0)
    if mode == "edge":
        return lambda i: first + scalar.clamp(i - added, 0, last)
    if mode == "reflect" and (before <= last) & (after <= last) is TRUE:
        return lambda i: first + last - scalar.absolute(last - scalar.absolute(i - added))

    def folded(i: Expr) -> Expr:
        if mode == "wrap":
            return (i - added) % kept
        return last - scalar.absolute(last - (i - added) % scalar.maximum(2 * last, 1))

    table = compute([padded], lambda i: first + folded(i))  # keeps divisions out of the loop over the elements
    return lambda i: table[i]
