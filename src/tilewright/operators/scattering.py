"""Writes at positions that a tensor gives. Updates apply in order, so the last of several to one place wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import require, scatter
from tilewright.ir.dtypes import BOOL, FLOAT64, INDEX, INT64, UINT64
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.operators.creation import full
from tilewright.operators.elementwise import elementwise
from tilewright.operators.gathering import addressed_sizes, checked, coordinates, position, require_fits
from tilewright.operators.sizes import normalize_axis, replaced, require_rank, require_shape

Reduction = Reducer | Literal["mean"] | None  # how updates meet what is there; None replaces it
Locate = Callable[[Sequence[Expr]], tuple[Sequence[Size], Expr]]  # where an update goes, and whether it may


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: Reduction = None) -> Tensor:
    """The inverse of `gather_elements`."""
    axis = normalize_axis(axis, x.rank)
    require_fits(indices, x, axis)
    require_shape(updates, indices.shape, "the updates")

    def locate(i: Sequence[Expr]) -> tuple[Sequence[Size], Expr]:
        j, valid = position(indices, i, x.shape[axis])
        return replaced(i, axis, j), checked(valid, TRUE, [x.shape[axis]])

    return _updated(x, updates, locate, reduction)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Reduction = None) -> Tensor:
    """The inverse of `gather_nd`."""
    sizes, outer = addressed_sizes(x, indices), indices.rank - 1
    require_shape(updates, indices.shape[:-1] + x.shape[len(sizes) :], "the updates")

    def locate(i: Sequence[Expr]) -> tuple[Sequence[Size], Expr]:
        at, valid = coordinates(indices, i[:outer], sizes)
        return [*at, *i[outer:]], checked(valid, TRUE, sizes)

    return _updated(x, updates, locate, reduction)


def update_cache(cache: Tensor, updates: Tensor, starts: Tensor | None, axis: int, circular: bool) -> Tensor:
    """Writes `updates` along `axis`, from a start for each member of the batch."""
    require_rank(updates, "the updates", cache.rank, cache.rank)
    axis = normalize_axis(axis, cache.rank)
    if axis == 0:
        raise ModelError("the axis of the sequence cannot be that of the batch")
    capacity, length = cache.shape[axis], updates.shape[axis]
    require_shape(updates, replaced(cache.shape, axis, length), "the updates")
    require(scalar.le(length, capacity), "{} updates do not fit in a cache of {}", length, capacity)
    starts = starts or full(cache.shape[:1], scalar.const(0, INT64))
    require_shape(starts, cache.shape[:1], "the write indices")

    def locate(i: Sequence[Expr]) -> tuple[Sequence[Size], Expr]:
        start = scalar.cast(starts[i[0]], INDEX)
        if circular:
            return replaced(i, axis, (start + i[axis]) % capacity), TRUE
        fits = (start >= 0) & (start <= capacity - length)
        return replaced(i, axis, start + i[axis]), checked(fits, TRUE, [capacity])

    return _updated(cache, updates, locate, None)


def _updated(x: Tensor, updates: Tensor, locate: Locate, reduction: Reduction) -> Tensor:
    if updates.dtype is not x.dtype:
        raise ModelError(f"the updates are {updates.dtype}, but the data is {x.dtype}")
    if (reduction and x.dtype.kind == "string") or (reduction == "mean" and x.dtype is BOOL):
        raise ModelError(f"the reduction {str(reduction).lower()} takes numbers, not {x.dtype}")
    if reduction == "mean":
        return _averaged(x, updates, locate)
    if x.dtype is BOOL and reduction in (SUM, PRODUCT):
        reduction = MAXIMUM if reduction is SUM else MINIMUM
    return _apply(x, updates, locate, reduction, lambda update, _: update)


def _apply(
    base: Tensor,
    updates: Tensor,
    locate: Locate,
    reducer: Reducer | None,
    value: Callable[[Expr, Sequence[Size]], Expr],
) -> Tensor:
    def update(*i: Expr) -> tuple[Sequence[Size], Expr, Expr]:
        at, allowed = locate(i)
        return at, value(updates[i], at), allowed

    return scatter(base, updates.shape, update, reducer)


def _averaged(x: Tensor, updates: Tensor, locate: Locate) -> Tensor:
    """Each contribution is divided before it is added, so that no sum overflows. Integers round down."""
    wide = FLOAT64 if x.dtype.is_float else INT64 if x.dtype.is_signed else UINT64
    one = scalar.const(1, wide)
    counts = _apply(full(x.shape, one), updates, locate, SUM, lambda *_: one)

    def summed(share: Callable[[Expr, Expr], Expr]) -> Tensor:
        own = elementwise(lambda v, count: share(scalar.cast(v, wide), count), x, counts)
        return _apply(own, updates, locate, SUM, lambda v, at: share(scalar.cast(v, wide), counts[at]))

    def rounded_down(whole: Expr, rest: Expr, count: Expr) -> Expr:
        return scalar.cast(whole + rest / count - scalar.cast(scalar.rem(rest, count) < 0, wide), x.dtype)

    if x.dtype.is_float:
        return elementwise(lambda v: scalar.cast(v, x.dtype), summed(scalar.div))
    return elementwise(rounded_down, summed(scalar.div), summed(scalar.rem), counts)
