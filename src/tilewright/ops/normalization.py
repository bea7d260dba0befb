"""Softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast, elementwise
from tilewright.ops.reduction import mean, reduce


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = elementwise(scalar.exp, _below_peak(x, axes))
    scale = elementwise(lambda s: 1 / s, reduce("add", powers, axes, keep=True))
    return cast(elementwise(scalar.mul, powers, scale), x.dtype)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = _below_peak(x, axes)
    offset = elementwise(scalar.log, reduce("add", shifted, axes, keep=True, of=scalar.exp))
    return cast(elementwise(scalar.sub, shifted, offset), x.dtype)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along the axes, its mean, and its inverse deviation, all in the working type."""
    wide = cast(x, x.dtype.working)
    center = mean(wide, axes, keep=True)
    centered = elementwise(scalar.sub, wide, center)
    scale = elementwise(lambda v: 1 / scalar.sqrt(v + epsilon), mean(centered, axes, keep=True, of=lambda v: v * v))
    return elementwise(scalar.mul, centered, scale), center, scale


def _below_peak(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = cast(x, x.dtype.working)
    return elementwise(scalar.sub, wide, reduce("max", wide, axes, keep=True))
