"""Softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast, elementwise
from tilewright.ops.reduction import mean, reduce
from tilewright.ops.sizes import broadcast_read, require_broadcasts_to, require_rank, same_size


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


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """x * scale + bias, in the type and shape of `x`."""
    for what, operand in (("the scale", scale), ("the bias", bias)):
        if operand is not None:
            require_broadcasts_to(operand, x.shape, what)

    def element(*i: Expr) -> Expr:
        value = x[i] if scale is None else x[i] * scalar.cast(broadcast_read(scale, i), x.dtype)
        return value if bias is None else value + scalar.cast(broadcast_read(bias, i), x.dtype)

    return compute(x.shape, element)


def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, center: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """Normalises by given statistics, as one multiply-add whose factors fold into a convolution's weights."""
    for what, operand in (("scale", scale), ("bias", bias), ("mean", center), ("variance", variance)):
        require_channels(operand, x, f"the {what}")
    scale, bias, center, variance = (cast(t, x.dtype.working) for t in (scale, bias, center, variance))
    factor = compute(scale.shape, lambda *c: scale[c] / scalar.sqrt(variance[c] + epsilon))
    shift = compute(scale.shape, lambda *c: bias[c] - center[c] * factor[c])
    return cast(channel_affine(cast(x, x.dtype.working), factor, shift), x.dtype)


def channel_affine(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """x * scale[channel] + bias[channel], in the type of `x`."""
    require_channels(scale, x, "the scale")
    require_channels(bias, x, "the bias")

    def of_channel(values: Tensor, i: Sequence[Expr]) -> Expr:
        return scalar.cast(values[i[1 : 1 + values.rank] or 0], x.dtype)

    return compute(x.shape, lambda *i: x[i] * of_channel(scale, i) + of_channel(bias, i))


def require_channels(values: Tensor, x: Tensor, what: str) -> None:
    """Insists on one value for each channel of `x`, or for each position in the channel and the axes after it."""
    channels = x.shape[1:] or (1,)
    require_rank(values, what, 1, len(channels))
    for size, wanted in zip(values.shape, channels, strict=False):
        same_size(size, wanted, f"{what} and the channels of the data")


def _below_peak(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = cast(x, x.dtype.working)
    return elementwise(scalar.sub, wide, reduce("max", wide, axes, keep=True))
