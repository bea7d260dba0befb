"""The contrast, hue and saturation of images, whose last axis holds the channels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast, widened
from tilewright.operators.reduction import mean
from tilewright.operators.sizes import require_rank, require_shape

SECTORS = 6  # of the circle of hues: red, yellow, green, cyan, blue and magenta
_CHANNEL_PHASES = (5, 3, 1)  # red, green and blue start to fade so many sectors before hue zero


class _Color(NamedTuple):
    hue: Expr  # in turns
    chroma: Expr  # the largest channel less the smallest
    value: Expr  # the largest channel

    @staticmethod
    def of(channels: Sequence[Expr]) -> _Color:
        red, green, blue = channels
        value = functools.reduce(scalar.maximum, channels)
        chroma = value - functools.reduce(scalar.minimum, channels)
        if_not_red = scalar.where(scalar.eq(green, value), (blue - red) / chroma + 2, (red - green) / chroma + 4)
        hue = scalar.where(scalar.eq(red, value), (green - blue) / chroma, if_not_red) / SECTORS
        return _Color(scalar.where(chroma > 0, scalar.where(hue < 0, hue + 1, hue), 0), chroma, value)

    @property
    def saturation(self) -> Expr:
        return scalar.where(self.value > 0, self.chroma / self.value, 0)

    def channels(self) -> list[Expr]:
        def channel(phase: int) -> Expr:
            turns = self.hue + phase / SECTORS
            sector = (turns - scalar.floor(turns)) * SECTORS
            return self.value - self.chroma * scalar.clamp(scalar.minimum(sector, 4 - sector), 0, 1)

        return [channel(phase) for phase in _CHANNEL_PHASES]


def _for_each_pixel(x: Tensor, function: Callable[[list[Expr]], Sequence[Expr]]) -> Tensor:
    require_shape(x, (*x.shape[:-1], 3), "the images")
    wide = cast(x, x.dtype.working)
    y = compute(x.shape, lambda *i: scalar.choose(i[-1], function([wide[[*i[:-1], c]] for c in range(3)])))
    return cast(y, x.dtype)


@handles("RGBToHSV")
def to_hsv(call: TfCall) -> Tensor:
    def converted(channels: list[Expr]) -> list[Expr]:
        color = _Color.of(channels)
        return [color.hue, color.saturation, color.value]

    return _for_each_pixel(call[0], converted)


@handles("HSVToRGB")
def from_hsv(call: TfCall) -> Tensor:
    def converted(channels: list[Expr]) -> list[Expr]:
        hue, saturation, value = channels
        return _Color(hue, saturation * value, value).channels()

    return _for_each_pixel(call[0], converted)


@handles("AdjustHue")
def adjust_hue(call: TfCall) -> Tensor:
    def adjusted(channels: list[Expr]) -> list[Expr]:
        color = _Color.of(channels)
        return color._replace(hue=color.hue + call.scalar(1)).channels()

    return _for_each_pixel(call[0], adjusted)


@handles("AdjustSaturation")
def adjust_saturation(call: TfCall) -> Tensor:
    def adjusted(channels: list[Expr]) -> list[Expr]:
        color = _Color.of(channels)
        return color._replace(chroma=scalar.clamp(color.saturation * call.scalar(1), 0, 1) * color.value).channels()

    return _for_each_pixel(call[0], adjusted)


@handles("AdjustContrastv2")
def adjust_contrast(call: TfCall) -> Tensor:
    require_rank(x := call[0], "the images", 3)
    return widened(lambda v, middle: (v - middle) * call.scalar(1) + middle, x, mean(x, [-3, -2], keep=True))
