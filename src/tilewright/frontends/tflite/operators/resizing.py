"""Resizes images."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import rounding_shift
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INT8, INT32, INT64, UINT8
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators import image_resize
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.image_resize import PixelGrid
from tilewright.operators.interpolation import require_elements
from tilewright.operators.sizes import require_rank

POSITION_BITS = 10  # of fraction, where signed integers are interpolated


def _grid(call: TfliteCall) -> PixelGrid:
    return PixelGrid(call.option("align_corners", False), call.option("half_pixel_centers", False))


@handles("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(call: TfliteCall) -> Tensor:
    return image_resize.resize_nearest(call[0], call.sizes(1), _grid(call))


@handles("RESIZE_BILINEAR")
def resize_bilinear(call: TfliteCall) -> Tensor:
    x, sizes, grid = call[0], call.sizes(1), _grid(call)
    if x.dtype.is_signed:
        return _in_fixed_point(x, sizes, grid)
    blended = image_resize.resize_bilinear(x, sizes, grid)
    return cast(elementwise(lambda v: v + 0.5, blended) if x.dtype is UINT8 else blended, x.dtype)


def _in_fixed_point(x: Tensor, sizes: Sequence[Size], grid: PixelGrid) -> Tensor:
    """Nothing is rounded until both axes are done."""
    require_rank(x, "the images", 4, 4)
    require_elements(x.shape[1:3], scalar.product(sizes))
    if grid.align_corners and grid.half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers cannot both be set")
    blended = cast(x, INT32 if x.dtype is INT8 else INT64)
    for axis, size in zip((2, 1), reversed(sizes), strict=True):
        blended = _blended_along(blended, axis, size, grid)
    return elementwise(lambda v: scalar.cast(rounding_shift(v, 2 * POSITION_BITS), x.dtype), blended)


def _blended_along(x: Tensor, axis: int, size: Size, grid: PixelGrid) -> Tensor:
    require(scalar.lt(0, size), "the new size must be positive, but is {}", size)
    one, length = 1 << POSITION_BITS, index(x.shape[axis])
    step = scalar.floordiv(one * length + size // 2, scalar.maximum(size, 1))
    if grid.align_corners:
        between_ends = scalar.floordiv(one * (length - 1) + (size - 1) // 2, scalar.maximum(size - 1, 1))
        step = scalar.where(scalar.lt(1, size), between_ends, step)

    def element(*i: Expr) -> Expr:
        position = i[axis] * step + (step // 2 - one // 2 if grid.half_pixel_centers else 0)
        before, after = (
            x[[*i[:axis], scalar.clamp(position // one + n, 0, length - 1), *i[axis + 1 :]]] for n in range(2)
        )
        return before * one + (after - before) * scalar.cast(position % one, x.dtype)

    return compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element)
