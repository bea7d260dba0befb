"""Resizing, and sampling at given points."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import HANDLERS, Call, handles, shape_of, size_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64, INDEX
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ops import resize, sampling
from tilewright.ops.interpolation import LINEAR, Filter, cubic
from tilewright.ops.resize import Stretch

# Each with the shift of a position before it is scaled and rounded down.
_NEAREST = {f"upsample_nearest{n}d": 0.0 for n in (1, 2, 3)} | {f"_upsample_nearest_exact{n}d": 0.5 for n in (1, 2, 3)}
_FILTERS = {
    "upsample_linear1d": LINEAR,
    "upsample_bilinear2d": LINEAR,
    "upsample_trilinear3d": LINEAR,
    "upsample_bicubic2d": cubic(),
    "_upsample_bilinear2d_aa": LINEAR,
    "_upsample_bicubic2d_aa": cubic(-0.5),
}
RESIZES = (*_NEAREST, *_FILTERS)
_PADDINGS: tuple[sampling.Padding, ...] = ("zeros", "border", "reflection")


def _stretches(x: Tensor, sizes: Sequence[Size] | None, scales: Sequence[Any]) -> dict[int, Stretch]:
    """The scales come as one list, or else as an argument for each axis. Where there is one, positions follow it."""
    lengths = x.shape[2:]
    if len(scales) == 1 and not isinstance(scales[0], float):
        scales = scales[0] or [None] * len(lengths)
    targets = shape_of(sizes or list(map(_scaled, lengths, scales)))
    return {
        axis: Stretch(length, size, scalar.const(scale, FLOAT64)) if scale else Stretch.to_size(length, size)
        for axis, (length, size, scale) in enumerate(zip(lengths, targets, scales, strict=True), 2)
    }


def _scaled(length: Size, scale: float) -> Size:
    if float(scale * 256).is_integer():
        return Stretch.by_scale(length, scalar.const(scale, FLOAT64)).size
    return size_of(scalar.cast(scalar.cast(length, FLOAT64) * scale, INDEX))


def _nearest(shift: float, call: Call, x: Tensor, sizes: Sequence[Size] | None, *scales: Any) -> Tensor:
    def source(i: Expr, stretch: Stretch) -> Expr:  # a product in float32, to break ties as PyTorch does
        return (i + shift) * scalar.cast(1 / stretch.scale, i.dtype)

    return resize.resize_nearest(x, _stretches(x, sizes, scales), source, lambda point, _: scalar.floor(point))


def _filtered(
    kernel: Filter, call: Call, x: Tensor, sizes: Sequence[Size] | None, align_corners: bool, *scales: Any
) -> Tensor:
    antialias, stretches = "_aa" in call.name, _stretches(x, sizes, scales)
    if (align_corners and antialias) or not x.dtype.is_float:
        raise UnsupportedError("with both antialias and align_corners" if x.dtype.is_float else f"of {x.dtype}")
    if kernel is LINEAR or antialias or align_corners:  # these copy an axis whose size stays, whatever its scale
        stretches = {axis: stretch for axis, stretch in stretches.items() if stretch.size != stretch.length}
    transform = resize.align_corners if align_corners else resize.half_pixel
    return resize.resize_filtered(x, stretches, transform, kernel, antialias=antialias, exclude_outside=antialias)


for _overload in ("", ".vec"):
    HANDLERS.update((name + _overload, functools.partial(_nearest, shift)) for name, shift in _NEAREST.items())
    HANDLERS.update((name + _overload, functools.partial(_filtered, kernel)) for name, kernel in _FILTERS.items())


@handles("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return sampling.grid_sample(x, grid, (LINEAR, None, cubic())[mode], _PADDINGS[padding], align_corners)
