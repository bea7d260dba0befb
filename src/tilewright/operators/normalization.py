"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, detached, reduce_axis, require, total
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.elementwise import cast, elementwise, onto, widened
from tilewright.operators.reduction import l1_norm, l2_norm, mean, reduce, reduce_over
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape, reshape_source
from tilewright.operators.windows import Window, padded


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = elementwise(scalar.exp, _below_peak(x, axes))
    scale = elementwise(lambda s: 1 / s, reduce(SUM, powers, axes, keep=True))
    return cast(elementwise(scalar.mul, powers, scale), x.dtype)


def masked_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Like `softmax`, but a row that is minus infinity throughout gives zeros rather than NaN."""
    wide = cast(x, x.dtype.working)
    highest = detached(reduce(MAXIMUM, wide, axes, keep=True))
    peak = elementwise(lambda v: scalar.where(scalar.eq(v, -math.inf), 0, v), highest)
    powers = elementwise(lambda v, p: scalar.exp(v - p), wide, peak)
    scale = elementwise(lambda s: 1 / scalar.where(scalar.eq(s, 0), 1, s), reduce(SUM, powers, axes, keep=True))
    return cast(elementwise(scalar.mul, powers, scale), x.dtype)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    shifted = _below_peak(x, axes)
    # The peak's own term is left for log1p to add, or a confident answer's log-probability would round to zero.
    peaks = reduce(SUM, shifted, axes, keep=True, of=lambda v: scalar.cast(scalar.eq(v, 0), v.dtype))
    others = reduce(SUM, shifted, axes, keep=True, of=lambda v: scalar.exp(v) - scalar.cast(scalar.eq(v, 0), v.dtype))
    offset = elementwise(lambda count, rest: scalar.unary("log1p", count - 1 + rest), peaks, others)
    return cast(elementwise(scalar.sub, shifted, offset), x.dtype)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along the axes, its mean, and its inverse deviation, all in the working type."""
    wide = cast(x, x.dtype.working)
    center = mean(wide, axes, keep=True)
    y, scale = _over_rms(elementwise(scalar.sub, wide, center), axes, epsilon)
    return y, center, scale


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """x * scale + bias, in the type and shape of `x`."""
    if scale is not None:
        x = onto(scalar.mul, x, cast(scale, x.dtype), what="the scale")
    return x if bias is None else onto(scalar.add, x, cast(bias, x.dtype), what="the bias")


def rms_norm(x: Tensor, scale: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return cast(affine(_over_rms(cast(x, x.dtype.working), axes, epsilon)[0], scale, None), scale.dtype)


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    require_rank(x, "the data", 2)
    if scale.rank == bias.rank == 1 and (image := _ungrouped(x)) is not None:
        return reshape(group_norm(image, scale, bias, typical(x.shape[1]), epsilon, per_group=True), x.shape)
    return cast(channel_affine(standardize(x, range(2, x.rank), epsilon)[0], scale, bias), x.dtype)


def _ungrouped(x: Tensor) -> Tensor | None:
    """The tensor whose channels were reshaped into groups to give `x`, which is how exporters spell a group norm."""
    source = reshape_source(x)
    if source is None or source.rank < 2 or source.shape[0] != x.shape[0]:
        return None
    channels, groups = source.shape[1], x.shape[1]
    if not isinstance(channels, int) or not isinstance(groups, int):
        return None
    return source if 0 < groups <= channels and channels % groups == 0 else None


def group_norm(x: Tensor, scale: Tensor, bias: Tensor, groups: int, epsilon: float, per_group: bool = False) -> Tensor:
    """The scale and bias have a value for each channel, or else for each group."""
    y, center, _ = standardize_groups(x, groups, epsilon)
    if per_group:
        require_channels(scale, center, "the scale")
        require_channels(bias, center, "the bias")
        scale, bias = (_for_each_channel(values, x.shape[1]) for values in (scale, bias))
    return cast(channel_affine(y, scale, bias), x.dtype)


def standardize_groups(x: Tensor, groups: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Does what `standardize` does, for each group of channels in each example. The statistics are [batch, groups].

    Each channel is summed first, so that the long sums are contiguous whether the channels are stored first or last.
    """
    require_rank(x, "the data", 2)
    if groups < 1:
        raise ModelError(f"the number of groups must be positive, but is {groups}")
    batch, channels, *area = x.shape
    require(scalar.eq(channels % groups, 0), "{} channels do not divide into {} groups", channels, groups)
    wide = cast(x, x.dtype.working)
    count = scalar.cast(scalar.product([channels // groups, *area]), wide.dtype)

    def group_mean(term: Callable[[list[Expr]], Expr]) -> Tensor:
        by_channel = reduce_over(SUM, x.shape, range(2, x.rank), False, term)
        by_group = reduce(SUM, reshape(by_channel, (batch, groups, channels // groups)), [2])
        return elementwise(lambda v: v / count, by_group)

    center = group_mean(lambda at: wide[at])
    centers = _for_each_channel(center, channels)

    def deviation(at: Sequence[Expr]) -> Expr:
        return wide[at] - centers[at[:2]]

    variance = group_mean(lambda at: deviation(at) * deviation(at))
    factor = elementwise(lambda v: 1 / scalar.sqrt(v + epsilon), variance)
    factors = _for_each_channel(factor, channels)
    return compute(x.shape, lambda *at: deviation(at) * factors[at[:2]]), center, factor


def _for_each_channel(by_group: Tensor, channels: Size) -> Tensor:
    """Repeats each group's value along the last axis."""
    *outer, groups = by_group.shape
    return compute((*outer, channels), lambda *i: by_group[[*i[:-1], i[-1] // (channels // groups)]])


def mean_variance_norm(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Like `standardize`, but `epsilon` is added to the deviation rather than to the variance."""
    center, variance = moments(x, axes)
    return widened(lambda v, m, s: (v - m) / (scalar.sqrt(s) + epsilon), x, center, variance)


def lp_norm(x: Tensor, axis: int, p: int) -> Tensor:
    """`x` over its 1-norm or 2-norm along an axis, or zero where that is zero."""
    if p not in (1, 2):
        raise ModelError(f"the order of the norm must be 1 or 2, but is {p}")
    wide = cast(x, x.dtype.working)
    peak = reduce(MAXIMUM, wide, [axis], keep=True, of=scalar.absolute)  # scaled by this, no power leaves the range
    scaled = elementwise(scalar.div, wide, elementwise(lambda v: scalar.where((v > 0) & is_finite(v), v, 1), peak))
    norm = (l1_norm if p == 1 else l2_norm)(scaled, [axis], keep=True)
    return cast(elementwise(lambda v, n: v / scalar.where(scalar.eq(n, 0), 1, n), scaled, norm), x.dtype)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Divides by a power of the mean square of `size` neighbouring channels."""
    require_rank(x, "the data", 2)
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    squares = padded(elementwise(lambda v: v * v, cast(x, x.dtype.working)), [window, *[Window(1)] * (x.rank - 2)], 0)
    k = reduce_axis(size)
    sums = compute(x.shape, lambda n, c, *rest: total(squares[[n, c + k, *rest]], [k]))
    return widened(lambda v, s: v / scalar.power(s * (alpha / size) + bias, beta), x, sums)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the population variance, in the working type. The axes stay, with size one."""
    wide = cast(x, x.dtype.working)
    center = mean(wide, axes, keep=True)
    return center, mean(elementwise(scalar.sub, wide, center), axes, keep=True, of=lambda v: v * v)


def batch_statistics(x: Tensor, channel_axes: int = 1) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel over the batch."""
    center, variance = moments(x, [0, *range(1 + channel_axes, x.rank)])
    channels = x.shape[1 : 1 + channel_axes] or (1,)
    return reshape(center, channels), reshape(variance, channels)


def moving_average(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    return widened(lambda old, new: old * momentum + scalar.cast(new, old.dtype) * (1 - momentum), running, latest)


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


def _over_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square, and the factor that this took."""
    factor = elementwise(lambda v: 1 / scalar.sqrt(v + epsilon), mean(x, axes, keep=True, of=lambda v: v * v))
    return elementwise(scalar.mul, x, factor), factor


def _below_peak(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = cast(x, x.dtype.working)
    return elementwise(scalar.sub, wide, reduce(MAXIMUM, wide, axes, keep=True))
