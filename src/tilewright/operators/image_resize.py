"""Resizes images as TensorFlow does. They are [batch, rows, columns, channels]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, reduce_axis, require, total
from tilewright.ir.dtypes import FLOAT32, INDEX
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import resize
from tilewright.operators.arithmetic import round_half_away, unfused
from tilewright.operators.elementwise import cast
from tilewright.operators.interpolation import LINEAR, Filter, Taps, clamped_index, cubic, is_inside, require_elements
from tilewright.operators.resize import IDLE_WEIGHT, Stretch
from tilewright.operators.sizes import require_rank, require_shape

ROWS, COLUMNS = 1, 2
CUBIC_TABLE_STEPS = 1024  # TensorFlow reads bicubic weights from a table with so many steps between two pixels
MIN_WEIGHT_SUM = 1000 * 2.0**-126  # weights that add up to less are dropped, and not normalised
SINC_PLATEAU = 1e-3  # a Lanczos filter is 1 this near to its centre


class PixelGrid(NamedTuple):
    """How the pixels of a resized image lie on the original's. With neither flag, the top left corners meet."""

    align_corners: bool = False
    half_pixel_centers: bool = False

    def step(self, length: Size, size: Size) -> Expr:
        """Returns the distance between two new pixels, in old ones. It is rounded to float32, which decides ties."""
        if not self.align_corners:
            return _real(length) / _real(size)
        return scalar.where(scalar.lt(1, size), _real(length - 1) / _real(size - 1), _real(length))

    def center(self, i: Expr, stretch: Stretch) -> Expr:
        """Returns where a new pixel lies, if the old ones lie at whole numbers."""
        step = self.step(stretch.length, stretch.size)
        position = scalar.cast(i, FLOAT32)
        return scalar.cast((position + 0.5) * step - 0.5 if self.half_pixel_centers else position * step, i.dtype)


def resize_nearest(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> Tensor:
    def point(i: Expr, stretch: Stretch) -> Expr:
        return (i + 0.5 if grid.half_pixel_centers else i) * grid.step(stretch.length, stretch.size)

    def rounded(position: Expr, _: Expr) -> Expr:
        return round_half_away(position) if grid.align_corners else scalar.floor(position)

    stretches = _stretches(x, sizes, grid)
    # A point on the edge of a pixel may fall on either side, unless the step is exact.
    is_exact = all(s.scale.is_const and math.frexp(s.scale.value)[0] == 0.5 for s in stretches.values())
    may_repeat = grid.half_pixel_centers or (is_exact and not grid.align_corners)
    return resize.resize_nearest(x, stretches, point, rounded, may_repeat=may_repeat)


def resize_bilinear(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> Tensor:
    """The result is float32, here and below."""
    return resize.resize_filtered(cast(x, FLOAT32), _stretches(x, sizes, grid), grid.center, LINEAR)


def resize_bicubic(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> Tensor:
    def point(i: Expr, stretch: Stretch) -> Expr:
        return scalar.round_even(grid.center(i, stretch) * CUBIC_TABLE_STEPS) / CUBIC_TABLE_STEPS

    kernel = cubic(-0.5) if grid.half_pixel_centers else cubic(-0.75)
    stretches = _stretches(x, sizes, grid)
    return resize.resize_filtered(cast(x, FLOAT32), stretches, point, kernel, exclude_outside=grid.half_pixel_centers)


def resize_area(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> Tensor:
    """Each new pixel is the mean of the old ones that it covers, in whole or in part."""
    y = cast(x, FLOAT32)
    for axis, stretch in _stretches(x, sizes, grid).items():
        y = resize.filter_axis(y, axis, _area_taps(stretch, grid.step(stretch.length, stretch.size)))
    return y


def _area_taps(stretch: Stretch, step: Expr) -> Taps:
    def tap(i: Expr, number: Expr) -> tuple[Expr, Expr]:
        start, end = _real(i) * step, _real(i + 1) * step
        pixel = scalar.floor(start) + _real(number)
        covered = scalar.minimum(pixel + 1, end) - scalar.maximum(pixel, start)
        return scalar.where(covered > 0, pixel, scalar.floor(start)), scalar.where(
            covered > 0, covered / step, IDLE_WEIGHT
        )

    count = bind_size(scalar.cast(scalar.ceil(step), INDEX) + 1)
    return Taps.tabulate((stretch.size, count), stretch.length, FLOAT32, tap)


def _lanczos(radius: int) -> Filter:
    def weight(distance: Expr) -> Expr:
        angle = distance * math.pi
        lobes = scalar.unary("sin", angle) * scalar.unary("sin", angle / radius) * radius / (angle * angle)
        return scalar.where(distance > radius, 0, scalar.where(distance > SINC_PLATEAU, lobes, 1))

    return Filter(radius, weight)


def _gaussian(distance: Expr) -> Expr:
    """With a deviation of half a pixel, and cut off at three deviations."""
    return scalar.where(distance < 1.5, scalar.exp(distance * distance * -2), 0)


def _box(distance: Expr) -> Expr:
    return (scalar.cast(distance < 0.5, FLOAT32) + scalar.cast(distance <= 0.5, FLOAT32)) / 2


def _mitchell(d: Expr) -> Expr:
    """The cubic of Mitchell and Netravali, with B = C = 1/3."""
    near, far = ((21 * d - 36) * d * d + 16) / 18, (((36 - 7 * d) * d - 60) * d + 32) / 18
    return scalar.where(d >= 2, 0, scalar.where(d < 1, near, far))


FILTERS = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": Filter(2, _gaussian),
    "box": Filter(1, _box),
    "triangle": LINEAR,
    "keyscubic": cubic(-0.5),
    "mitchellcubic": Filter(2, _mitchell),
}


def scale_and_translate(
    x: Tensor, sizes: Sequence[Size], scales: Sequence[Expr], shifts: Sequence[Expr], kernel: Filter, antialias: bool
) -> Tensor:
    """What lay at p lies at `p * scale + shift`. New pixels whose centres fall outside the image are zero."""
    y = cast(x, FLOAT32)
    for (axis, stretch), scale, shift in zip(_stretches(x, sizes, PixelGrid()).items(), scales, shifts, strict=True):
        y = resize.filter_axis(y, axis, _scaled_taps(stretch, scale, shift, kernel, antialias))
    return y


def _scaled_taps(stretch: Stretch, scale: Expr, shift: Expr, kernel: Filter, antialias: bool) -> Taps:
    step = scalar.where(scale > 0, 1 / scale, scalar.fail("a scale must be positive", FLOAT32))
    widening = scalar.maximum(step, 1) if antialias else scalar.const(1, FLOAT32)
    reach = widening * kernel.radius
    count = bind_size(scalar.cast(scalar.minimum(scalar.ceil(reach) * 2 + 1, _real(stretch.length)), INDEX))

    def tap(i: Expr, number: Expr) -> tuple[Expr, Expr]:
        center = (_real(i) + 0.5) * step - shift * step
        pixel = scalar.maximum(scalar.ceil(center - reach - 0.5), 0) + _real(number)
        weight = kernel.weight(scalar.absolute((pixel + 0.5 - center) * (1 / widening)))
        counts = is_inside(pixel, stretch.length) & (center >= 0) & (center <= _real(stretch.length))
        # An idle tap stays at the centre, or it would bring in a neighbour's NaN.
        is_active = counts & scalar.ne(weight, 0)
        return scalar.where(is_active, pixel, scalar.floor(center)), scalar.where(is_active, weight, 0)

    taps = Taps.tabulate((stretch.size, count), stretch.length, FLOAT32, tap)
    k = reduce_axis(count)
    sums = compute([stretch.size], lambda i: total(taps.weights[i, k], [k]))

    def share(i: Expr, number: Expr) -> Expr:
        return scalar.where(scalar.absolute(sums[i]) >= MIN_WEIGHT_SUM, taps.weights[i, number] / sums[i], 0)

    return Taps(taps.indices, compute(taps.weights.shape, share), taps.length)


def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, sizes: Sequence[Size], fill: float, *, nearest: bool
) -> Tensor:
    """Samples each box, which is (top, left, bottom, right) in shares of its image. Points outside it get `fill`."""
    _require_sizes(x, sizes)
    require_rank(images, "the box indices", 1, 1)
    require_shape(boxes, [images.size, 4], "the boxes")
    lengths = x.shape[ROWS : COLUMNS + 1]
    require_elements(lengths, images.size)
    rows, columns = (_box_points(boxes, side, lengths[side], sizes[side]) for side in range(2))

    def element(box: Expr, i: Expr, j: Expr, channel: Expr) -> Expr:
        image, row, column = scalar.cast(images[box], INDEX), rows[box, i], columns[box, j]

        def pixel(r: Expr, c: Expr) -> Expr:
            return scalar.cast(x[image, clamped_index(r, lengths[0]), clamped_index(c, lengths[1]), channel], FLOAT32)

        def along_row(r: Expr) -> Expr:
            return _between(pixel(r, scalar.floor(column)), pixel(r, scalar.ceil(column)), column)

        if nearest:
            value = pixel(round_half_away(row), round_half_away(column))
        else:
            value = _between(along_row(scalar.floor(row)), along_row(scalar.ceil(row)), row)
        value = scalar.where(is_inside(row, lengths[0]) & is_inside(column, lengths[1]), value, fill)
        no_image = scalar.fail("a box index is negative, or not below the number of images", FLOAT32)
        return scalar.where(scalar.within(image, x.shape[0]), value, no_image)

    return compute((images.size, *sizes, x.shape[-1]), element)


def _box_points(boxes: Tensor, side: int, length: Size, size: Size) -> Tensor:
    """Returns the positions that each box samples along one axis."""
    last = _real(length - 1)

    def point(box: Expr, i: Expr) -> Expr:
        start, end = boxes[box, side], boxes[box, side + 2]
        step = (end - start) * last / _real(size - 1)
        position = unfused(start * last) + unfused(_real(i) * step)  # as one bit decides if the last one is inside
        return scalar.where(scalar.lt(1, size), position, (start + end) * 0.5 * last)

    return compute((boxes.shape[0], size), point)


def _between(before: Expr, after: Expr, point: Expr) -> Expr:
    return before + (after - before) * (point - scalar.floor(point))


def _stretches(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> dict[int, Stretch]:
    if grid.align_corners and grid.half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers cannot both be set")
    _require_sizes(x, sizes)
    require_elements(x.shape[ROWS : COLUMNS + 1], scalar.product(sizes))
    return {axis: Stretch.to_size(x.shape[axis], size) for axis, size in zip((ROWS, COLUMNS), sizes, strict=True)}


def _require_sizes(x: Tensor, sizes: Sequence[Size]) -> None:
    require_rank(x, "the images", 4, 4)
    if len(sizes) != 2:
        raise ModelError(f"the new size must be a height and a width, but is {list(sizes)}")
    for size in sizes:
        require(scalar.lt(0, size), "the new size must be positive, but is {}", size)


def _real(size: Size) -> Expr:
    return scalar.cast(size, FLOAT32)
