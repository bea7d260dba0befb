"""Pools over regions of interest. Data is [batch, channels, height, width]; a box is (left, top, right, bottom)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, reduce, reduce_axis, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM, Reducer
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators import reduction
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.interpolation import LINEAR, Taps, clamped_index, require_elements, to_real, weighted
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import transpose

MAX_OVERHANG = 4096  # by how many elements an adaptively sampled box may exceed the data, as its cost grows with it


@dataclass(frozen=True)
class _Bins:
    """One axis of every box, cut into `count` bins of some width."""

    starts: Tensor
    widths: Tensor
    count: int
    length: Size

    def tap(self, box: Expr, bin_: Expr, sample: Expr, samples: Size, side: Expr) -> tuple[Expr, Expr]:
        """The position and weight of the element on one side of one of the evenly spread samples of a bin."""
        real, width = functools.partial(scalar.cast, dtype=self.starts.dtype), self.widths[box]
        point = self.starts[box] + real(bin_) * width + (real(sample) + 0.5) * width / real(samples)
        position, weight = LINEAR.tap(scalar.clamp(point, 0, real(self.length - 1)), side)
        return position, scalar.where((point >= -1) & (point <= real(self.length)), weight, 0)

    def taps(self, samples: int) -> Taps:
        shape = (*self.starts.shape, self.count, 2 * samples)
        return Taps.tabulate(
            shape, self.length, self.starts.dtype, lambda r, b, t: self.tap(r, b, t // 2, samples, t % 2)
        )

    def adaptive_samples(self) -> Tensor:
        """For each box, about one sample for each element of a bin."""

        def samples(width: Expr) -> Expr:
            too_large = width * self.count > scalar.cast(self.length + MAX_OVERHANG, width.dtype)
            refusal = scalar.fail(f"a box is over {MAX_OVERHANG} elements larger than the data", INDEX)
            return scalar.where(too_large, refusal, scalar.cast(scalar.ceil(scalar.maximum(width, 0)), INDEX))

        return elementwise(samples, self.widths)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    bins: Sequence[int],
    scale: float,
    samples: int,
    half_pixel: bool,
    average: bool = True,
) -> Tensor:
    """The mean of `samples` by `samples` bilinear samples in each bin, or else the largest term of any of them.

    `images` says which image each box lies in. With no `samples`, each box takes as many as its size asks for.
    """
    images = _checked_images(x, boxes, images, bins)
    if samples < 0:
        raise ModelError(f"the number of samples cannot be negative, but is {samples}")
    require_elements(x.shape[2:], images.size)
    data = to_real(x)
    corners = elementwise(lambda v: scalar.cast(v, data.dtype) * scale - (0.5 if half_pixel else 0), boxes)

    def cut(column: int, count: int, length: Size) -> _Bins:
        def width(box: Expr) -> Expr:
            extent = corners[box, column + 2] - corners[box, column]
            return (extent if half_pixel else scalar.maximum(extent, 1)) / count

        return _Bins(
            compute(images.shape, lambda box: corners[box, column]), compute(images.shape, width), count, length
        )

    rows, columns = map(cut, (1, 0), bins, x.shape[2:])
    if samples:
        return cast(_align_evenly(data, images, rows, columns, samples, average), x.dtype)
    return cast(_align_adaptively(data, images, rows, columns, average), x.dtype)


def _align_evenly(x: Tensor, images: Tensor, rows: _Bins, columns: _Bins, samples: int, average: bool) -> Tensor:
    down, across, p, q = rows.taps(samples), columns.taps(samples), reduce_axis(2 * samples), reduce_axis(2 * samples)

    def element(box: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        value = x[images[box], c, down.indices[box, i, p], across.indices[box, j, q]]
        term = weighted(value, down.weights[box, i, p] * across.weights[box, j, q])
        return reduce(SUM, term, [p, q]) / samples**2 if average else reduce(MAXIMUM, term, [p, q])

    return compute((images.size, x.shape[1], rows.count, columns.count), element)


def _align_adaptively(x: Tensor, images: Tensor, rows: _Bins, columns: _Bins, average: bool) -> Tensor:
    """A routine, since in a `compute` every box would cost as much as the largest. Channels are innermost."""
    pixels, channels = transpose(x, (0, 2, 3, 1)), x.shape[1]
    down, across, reducer = rows.adaptive_samples(), columns.adaptive_samples(), SUM if average else MAXIMUM
    r = RoutineBuilder([pixels, images, down, across, rows.starts, rows.widths, columns.starts, columns.widths])
    pooled = r.result((images.size, rows.count, columns.count, channels), x.dtype)

    def held_tap(bins: _Bins, box: Expr, bin_: Expr, tap: Expr, samples: Expr) -> tuple[Expr, Expr]:
        position, weight = bins.tap(box, bin_, tap // 2, samples, tap % 2)
        return r.let(clamped_index(position, bins.length)), r.let(weight)

    with r.loop(images.size, parallel=True) as box, r.loop(rows.count) as i, r.loop(columns.count) as j:
        with r.loop(channels) as c:
            pooled[box, i, j, c] = reducer.identity(x.dtype)
        with r.loop(2 * down[box]) as p:
            row, row_weight = held_tap(rows, box, i, p, down[box])
            with r.loop(2 * across[box]) as q:
                column, column_weight = held_tap(columns, box, j, q, across[box])
                image, weight = r.let(images[box]), r.let(row_weight * column_weight)
                # A sum skips a tap of no weight altogether, which is cheaper than a test for each channel.
                with r.when(scalar.ne(weight, 0) if average else TRUE), r.loop(channels) as c:
                    term = (scalar.mul if average else weighted)(pixels[image, row, column, c], weight)
                    pooled[box, i, j, c] = reducer.combine(pooled[box, i, j, c], term)
    twin = functools.partial(_combine_masked_samples, reducer, (rows.count, columns.count))
    (combined,) = r.finish(lambda given: given.like(twin))

    def element(box: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        count, value = scalar.cast(down[box] * across[box], x.dtype), combined[box, i, j, c]
        return scalar.where(count > 0, value / count if average else value, 0)

    return compute((images.size, channels, rows.count, columns.count), element)


def _combine_masked_samples(
    reducer: Reducer, counts: Sequence[int], pixels: Tensor, images: Tensor, down: Tensor, across: Tensor, *cuts: Tensor
) -> Tensor:
    """The routine above as a compute, which has a gradient."""
    rows, columns = map(_Bins, cuts[::2], cuts[1::2], counts, pixels.shape[1:3])
    most = (scalar.maximum(reduction.reduce(MAXIMUM, samples, [0])[()], 0) for samples in (down, across))
    p, q = (reduce_axis(2 * bind_size(samples)) for samples in most)

    def element(box: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        row, row_weight = rows.tap(box, i, p // 2, down[box], p % 2)
        column, column_weight = columns.tap(box, j, q // 2, across[box], q % 2)
        pixel = pixels[images[box], clamped_index(row, rows.length), clamped_index(column, columns.length), c]
        is_taken = (p < 2 * scalar.cast(down[box], INDEX)) & (q < 2 * scalar.cast(across[box], INDEX))
        term = weighted(pixel, row_weight * column_weight)
        return reduce(reducer, scalar.where(is_taken, term, reducer.identity(pixels.dtype)), [p, q])

    return compute((images.size, *counts, pixels.shape[3]), element)


def max_roi_pool(x: Tensor, boxes: Tensor, images: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    """The largest element in each bin of each box, whose corners are rounded and included. An empty bin gives zero."""
    images, real = _checked_images(x, boxes, images, bins), x.dtype.working

    def rounded(value: Expr) -> Expr:
        scaled = scalar.cast(value, real) * scale
        return scalar.where(scaled < 0, scalar.ceil(scaled - 0.5), scalar.floor(scaled + 0.5))

    corners = elementwise(rounded, boxes)

    def cut(column: int, count: int, length: Size) -> tuple[Tensor, Tensor, Expr]:
        """Where each bin starts, how long it is, and an axis that runs over the longest."""

        def edge(box: Expr, number: Expr, rounding: Callable[[Expr], Expr]) -> Expr:
            width = scalar.maximum(corners[box, column + 2] - corners[box, column] + 1, 1) / count
            return clamped_index(rounding(scalar.cast(number, real) * width) + corners[box, column], length + 1)

        starts = compute((images.size, count), lambda box, i: edge(box, i, scalar.floor))
        extents = compute(starts.shape, lambda b, i: edge(b, i + 1, scalar.ceil) - scalar.cast(starts[b, i], INDEX))
        return (
            starts,
            extents,
            reduce_axis(bind_size(scalar.maximum(reduction.reduce(MAXIMUM, extents, (0, 1))[()], 0))),
        )

    (tops, heights, p), (lefts, widths, q) = map(cut, (1, 0), bins, x.shape[2:])

    def element(box: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        height, width, top, left = (
            scalar.cast(e, INDEX) for e in (heights[box, i], widths[box, j], tops[box, i], lefts[box, j])
        )
        value = scalar.cast(x[images[box], c, top + p, left + q], real)
        peak = reduce(MAXIMUM, scalar.where((p < height) & (q < width), value, real.lowest), [p, q])
        return scalar.cast(scalar.where((height > 0) & (width > 0), peak, 0), x.dtype)

    return compute((images.size, x.shape[1], *bins), element)


def _checked_images(x: Tensor, boxes: Tensor, images: Tensor, bins: Sequence[int]) -> Tensor:
    require_rank(x, "the data", 4, 4)
    require_rank(boxes, "the boxes", 2, 2)
    require_rank(images, "the batch indices", 1, 1)
    if len(bins) != 2 or min(bins) < 1:
        raise ModelError(f"the pooled shape must be two positive sizes, but is {list(bins)}")
    require(scalar.eq(boxes.shape[1], 4), "a box must have 4 coordinates, but has {}", boxes.shape[1])
    count = same_size(boxes.shape[0], images.size, "the numbers of boxes and of batch indices")
    require_elements(x.shape[:1], count)

    def checked(box: Expr) -> Expr:
        image = scalar.cast(images[box], INDEX)
        return scalar.where(
            scalar.within(image, x.shape[0]), image, scalar.fail("a batch index is out of range", INDEX)
        )

    return compute([count], checked)
