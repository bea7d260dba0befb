"""Pools, over any number of spatial axes. Data is [batch, channels, ...]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce, reduce_axis, require, scatter, total
from tilewright.ir.dtypes import INDEX, INT64, DType
from tilewright.ir.expr import TRUE, Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM, Reducer
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.windows import Window, padded, tapped, taps


def max_pool(x: Tensor, windows: Sequence[Window], round_up: bool = False) -> Tensor:
    """With `round_up`, here and below, a last window that overhangs the padding counts too."""
    return cast(_pool(MAXIMUM, cast(x, x.dtype.working), windows, round_up), x.dtype)


def average_pool(
    x: Tensor,
    windows: Sequence[Window],
    round_up: bool = False,
    count_padding: bool = False,
    counted: Sequence[Window] | None = None,
) -> Tensor:
    """`counted` gives the windows again, with less padding, if only that much of it is to count."""
    sums = _pool(SUM, cast(x, x.dtype.working), windows, round_up)
    counts = [
        _tap_counts(window, length, positions, count_padding, sums.dtype)
        for window, length, positions in zip(counted or windows, x.shape[2:], sums.shape[2:], strict=True)
    ]

    def element(*i: Expr) -> Expr:
        count = scalar.const(1, sums.dtype)
        for count_at, position in zip(counts, i[2:], strict=True):
            count *= count_at(position)
        return scalar.cast(sums[i] / scalar.maximum(count, 1), x.dtype)

    return compute(sums.shape, element)


def adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Tensor:
    """The means of so many bins along each spatial axis. Bins that do not divide an axis overlap."""
    tap, data = _bin_taps(x, counts), cast(x, x.dtype.working)

    def element(n: Expr, c: Expr, *bins: Expr) -> Expr:
        starts, ends = _bin_bounds(bins, x.shape[2:], counts)
        at = list(map(scalar.add, starts, tap))
        inside = scalar.where(scalar.all_of(map(scalar.lt, at, ends)), data[[n, c, *at]], 0)
        return total(inside, tap) / scalar.cast(scalar.product(map(scalar.sub, ends, starts)), data.dtype)

    return cast(compute((*x.shape[:2], *counts), element), x.dtype)


def adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The peaks of the same bins, and the offset of each within its channel."""
    tap, lengths = _bin_taps(x, counts), x.shape[2:]

    def over_bins(reducer: Reducer, term: Callable[[Sequence[Expr], Sequence[Expr]], Expr]) -> Tensor:
        def element(*i: Expr) -> Expr:
            starts, ends = _bin_bounds(i[2:], lengths, counts)
            at = list(map(scalar.add, starts, tap))
            value = term(i, [*i[:2], *at])
            inside = scalar.where(scalar.all_of(map(scalar.lt, at, ends)), value, reducer.identity(value.dtype))
            return reduce(reducer, inside, tap)

        return compute((*x.shape[:2], *counts), element)

    def offset_if_peak(i: Sequence[Expr], at: Sequence[Expr]) -> Expr:
        is_peak = scalar.eq(data[at], peaks[i]) | scalar.is_nan(data[at])
        return scalar.where(is_peak, scalar.cast(flatten(at[2:], lengths), INT64), INT64.highest)

    data = cast(x, x.dtype.working)
    peaks = over_bins(MAXIMUM, lambda _, at: data[at])
    return cast(peaks, x.dtype), over_bins(MINIMUM, offset_if_peak)


def _bin_taps(x: Tensor, counts: Sequence[Size]) -> list[Expr]:
    """An axis of reduction for each spatial axis, as long as its longest bin."""
    require_rank(x, "the data", len(counts) + 2, len(counts) + 2)
    for count in counts:
        require(scalar.lt(0, count), "a pooled size must be positive, but is {}", count)
    # A bin that starts within an element can take one more than its share.
    longest = [scalar.ceildiv(n, count) + int(n % count != 0) for n, count in zip(x.shape[2:], counts, strict=True)]
    return [reduce_axis(as_size(n)) for n in longest]


def _bin_bounds(bins: Sequence[Expr], lengths: Sequence[Size], counts: Sequence[Size]) -> tuple[list[Expr], list[Expr]]:
    """Where a bin starts along each axis, and where it ends."""
    axes = list(zip(bins, lengths, counts, strict=True))
    starts = [i * length // count for i, length, count in axes]
    return starts, [scalar.ceildiv((i + 1) * length, count) for i, length, count in axes]


def sum_pool(x: Tensor, windows: Sequence[Window], round_up: bool = False) -> Tensor:
    return cast(_pool(SUM, cast(x, x.dtype.working), windows, round_up), x.dtype)


def lp_pool(x: Tensor, windows: Sequence[Window], p: float, round_up: bool = False) -> Tensor:
    powers = elementwise(lambda v: scalar.power(scalar.absolute(v), p), cast(x, x.dtype.working))
    sums = _pool(SUM, powers, windows, round_up)
    return cast(elementwise(scalar.sqrt if p == 2 else lambda v: scalar.power(v, 1 / p), sums), x.dtype)


def max_pool_indices(x: Tensor, peaks: Tensor, windows: Sequence[Window], column_major: bool = False) -> Tensor:
    """The offset in `x` of the first element of each window that equals its peak, or -1 if it covers only padding."""
    lengths, tap, none = x.shape[2:], taps(windows), scalar.cast(x.size, INT64)

    def first(n: Expr, c: Expr, *position: Expr) -> Expr:
        at = [i - window.before for i, window in zip(tapped(windows, position, tap), windows, strict=True)]
        value = x[[n, c, *at]]
        offset = scalar.cast(flatten([n, c, *at], x.shape), INT64)
        found = scalar.where(scalar.eq(value, peaks[[n, c, *position]]) | scalar.is_nan(value), offset, none)
        return reduce(MINIMUM, scalar.where(scalar.all_of(map(scalar.within, at, lengths)), found, none), tap)

    def reordered(offset: Expr) -> Expr:
        n, c, *at = unflatten(scalar.cast(offset, INDEX), x.shape)
        return scalar.cast(flatten([n, c, *at[::-1]], (*x.shape[:2], *lengths[::-1])), INT64)

    offsets = compute(peaks.shape, first)
    return elementwise(lambda v: scalar.where(v < none, reordered(v) if column_major else v, -1), offsets)


def max_unpool(x: Tensor, offsets: Tensor, shape: Sequence[Size]) -> Tensor:
    """Zeros of `shape`, with each element of `x` at its offset."""
    require_rank(offsets, "the indices", x.rank, x.rank)
    for a, b in zip(x.shape, offsets.shape, strict=True):
        same_size(a, b, "the shapes of the data and of the indices")

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        offset = scalar.cast(offsets[i], INDEX)
        outside = scalar.fail("an index lies outside the output", TRUE.dtype)
        return unflatten(offset, shape), x[i], scalar.where(scalar.within(offset, scalar.product(shape)), TRUE, outside)

    return scatter(compute(shape, lambda *_: scalar.const(0, x.dtype)), x.shape, update)


def _pool(reducer: Reducer, x: Tensor, windows: Sequence[Window], round_up: bool) -> Tensor:
    require_rank(x, "the data", len(windows) + 2, len(windows) + 2)
    lengths = x.shape[2:]
    positions = list(map(_positions_rounded_up if round_up else Window.positions, windows, lengths))
    if round_up:
        windows = list(map(_with_room, windows, lengths, positions))
    data, tap = padded(x, windows, reducer.identity(x.dtype)), taps(windows)
    return compute(
        (*x.shape[:2], *positions), lambda n, c, *i: reduce(reducer, data[[n, c, *tapped(windows, i, tap)]], tap)
    )


def _positions_rounded_up(window: Window, length: Size) -> Size:
    """Leaves out a last window that would start beyond the data."""
    count = replace(window, after=window.after + window.stride - 1).positions(length)
    beyond = scalar.le(length + window.before, (count - 1) * window.stride)
    return as_size(scalar.maximum(count - scalar.cast(beyond, INDEX), 0))


def _with_room(window: Window, length: Size, positions: Size) -> Window:
    overhang = (positions - 1) * window.stride + window.span - window.before - length
    return replace(window, after=as_size(scalar.maximum(overhang, window.after)))


def _tap_counts(
    window: Window, length: Size, positions: Size, count_padding: bool, dtype: DType
) -> Callable[[Expr], Expr]:
    """How many taps count at each position along one axis."""
    start, extent = (0, length + window.before + window.after) if count_padding else (window.before, length)
    if start == 0 and scalar.le((positions - 1) * window.stride + window.span, extent) is TRUE:
        return lambda _: scalar.cast(window.size, dtype)
    k = reduce_axis(window.size)

    def count(i: Expr) -> Expr:
        return total(scalar.cast(scalar.within(i * window.stride + k * window.dilation - start, extent), dtype), [k])

    return compute([positions], count).__getitem__
