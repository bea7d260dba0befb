"""Transposed convolution: a dense tensor that holds every phase of the output, and a view that interleaves them.

Where all the phases take equally many taps, one convolution gives them. With 3 taps and a stride of 2 they do not:
the even outputs take two taps, and the odd ones one. Padding the kernel with zero weights would waste work and make
NaN of an infinity, so each phase then sums just its own products.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import checked_shape, compute, require, total
from tilewright.ir.expr import Expr, Shape, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.operators.convolution import add_channel_bias, check_weights, conv
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape
from tilewright.operators.windows import Window, tapped, taps


@dataclass(frozen=True)
class _Phases:
    """One axis. Tap `phase + t * count` takes input `step - t * dilation` to the same output for every t.

    So each phase is a convolution over t, and its result at `step` lands at `step * stride + phase * window.dilation`.
    """

    window: Window

    @property
    def spacing(self) -> int:
        """Only outputs at multiples of this receive anything."""
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def count(self) -> int:
        return self.window.stride // self.spacing

    @property
    def dilation(self) -> int:
        return self.window.dilation // self.spacing

    @property
    def first_step(self) -> Expr:
        return scalar.ceildiv(self.window.before - (self.count - 1) * self.window.dilation, self.window.stride)

    def dense_window(self, length: Size) -> Window:
        """The window over `length` inputs that gives just the steps that the output needs."""
        size = as_size(scalar.ceildiv(self.window.size, self.count))
        last_step = scalar.floordiv(self.window.before + self.window.covered(length) - 1, self.window.stride)
        before, after = (size - 1) * self.dilation - self.first_step, last_step - (length - 1)
        return Window(size, 1, self.dilation, as_size(before), as_size(after))

    def tap(self, phase: Expr, t: Expr) -> Expr:
        """The tap of the kernel that is tap `t` of a phase's dense window. It may lie past the end of the kernel."""
        return phase + (scalar.ceildiv(self.window.size, self.count) - 1 - t) * self.count

    def source(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        """The phase and the step of an output, and whether it has any."""
        unpadded = position + self.window.before
        slot = unpadded // self.spacing
        phase = slot * pow(self.dilation, -1, self.count) % self.count
        step = slot // self.count if self.dilation == 1 else (slot - phase * self.dilation) // self.count
        return phase, step - self.first_step, scalar.eq(unpadded % self.spacing, 0)


def conv_transpose(
    x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """Weights are [channels, filters / groups, ...]. Padding is cut from the output; negative padding lengthens it."""
    check_weights(x, weights, windows, groups)
    channels = same_size(x.shape[1], weights.shape[0], "the channels of the data and of the weights")
    require(scalar.eq(channels % groups, 0), "{} channels do not divide into {} groups", channels, groups)
    width = weights.shape[1]
    shape = checked_shape((x.shape[0], groups * width, *map(Window.covered, windows, x.shape[2:])))
    axes = [_Phases(window) for window in windows]
    filters = _filters(weights, axes, groups)

    def dense_bias(bias: Tensor) -> Tensor:
        require_rank(bias, "the bias", 1, 1)
        same_size(bias.shape[0], shape[1], "the bias and the number of filters")
        return reshape(compute(filters, lambda *i: bias[i[0] * width + i[-1]]), [scalar.product(filters)])

    is_even = all(axis.window.size % axis.count == 0 for axis in axes)
    # The convolution pads the data with zeros, which would make NaN of an infinite weight.
    is_finite = weights.array is not None and np.isfinite(weights.array).all()
    phases_of = _convolved_phases if is_even and is_finite else _summed_phases
    sums = phases_of(cast(x, x.dtype.working), cast(weights, weights.dtype.working), axes, groups)
    dense = cast(add_channel_bias(sums, None if bias is None else dense_bias(bias)), x.dtype)

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        phases, steps, reached = zip(*map(_Phases.source, axes, position), strict=True)
        group, m = unflatten(f, (groups, width)) if groups > 1 else (0, f)
        value = dense[[n, flatten([group, *phases, m], filters), *steps]]
        return scalar.where(scalar.all_of(reached), value, 0 if bias is None else bias[f])

    return compute(shape, element)


def _filters(weights: Tensor, axes: Sequence[_Phases], groups: int) -> Shape:
    """What the channels of the dense tensor run over: a group, a phase of each axis, and an output of the group."""
    return (groups, *(axis.count for axis in axes), weights.shape[1])


def _convolved_phases(x: Tensor, weights: Tensor, axes: Sequence[_Phases], groups: int) -> Tensor:
    """The phases as [batch, filter, step, ...]. Each must have equally many taps."""
    filters = _filters(weights, axes, groups)
    group_channels, windows = weights.shape[0] // groups, list(map(_Phases.dense_window, axes, x.shape[2:]))

    def dense_weight(f: Expr, c: Expr, *t: Expr) -> Expr:
        group, *phases, m = unflatten(f, filters)
        return weights[[group * group_channels + c, m, *map(_Phases.tap, axes, phases, t)]]

    kernel = compute((scalar.product(filters), group_channels, *(window.size for window in windows)), dense_weight)
    return conv(x, kernel, None, windows, groups)


def _summed_phases(x: Tensor, weights: Tensor, axes: Sequence[_Phases], groups: int) -> Tensor:
    """The same phases, from one matrix product that takes each input through every tap."""
    filters = _filters(weights, axes, groups)
    (channels, width, *sizes), lengths = weights.shape, x.shape[2:]
    group_channels, columns = channels // groups, (groups, *sizes, width)

    def column_weight(column: Expr, c: Expr, *_: Expr) -> Expr:
        group, *tap, m = unflatten(column, columns)
        return weights[[group * group_channels + c, m, *tap]]

    matrix = compute((scalar.product(columns), group_channels, *[1] * len(axes)), column_weight)
    products = conv(x, matrix, None, [Window(1)] * len(axes), groups)
    windows = list(map(_Phases.dense_window, axes, lengths))
    t = taps(windows)

    def element(n: Expr, *i: Expr) -> Expr:
        (group, *phases, m), steps = i[: len(filters)], i[len(filters) :]
        tap = list(map(_Phases.tap, axes, phases, t))
        source = [j - window.before for j, window in zip(tapped(windows, steps, t), windows, strict=True)]
        exists = scalar.all_of(map(scalar.within, [*tap, *source], [*sizes, *lengths]))
        return total(scalar.where(exists, products[[n, flatten([group, *tap, m], columns), *source]], 0), t)

    steps = list(map(Window.positions, windows, lengths))
    sums = compute((x.shape[0], *filters, *steps), element)
    return reshape(sums, (x.shape[0], scalar.product(filters), *steps))
