"""Transposed convolution: one dense convolution that gives every phase of the output, and a view that interleaves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir import scalar
from tilewright.ir.builder import checked_shape, compute, require
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ops.convolution import check_weights, conv
from tilewright.ops.sizes import require_rank, same_size
from tilewright.ops.views import reshape
from tilewright.ops.windows import Window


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
    dense_windows = list(map(_Phases.dense_window, axes, x.shape[2:]))
    filters = (groups, *(axis.count for axis in axes), width)

    def dense_weight(f: Expr, c: Expr, *tap: Expr) -> Expr:
        group, *phases, m = unflatten(f, filters)
        at = [
            phase + (window.size - 1 - t) * axis.count
            for axis, window, phase, t in zip(axes, dense_windows, phases, tap, strict=True)
        ]
        inside = scalar.all_of(map(scalar.within, at, weights.shape[2:]))
        return scalar.where(inside, weights[[group * (channels // groups) + c, m, *at]], 0)

    def dense_bias(bias: Tensor) -> Tensor:
        require_rank(bias, "the bias", 1, 1)
        same_size(bias.shape[0], shape[1], "the bias and the number of filters")
        return reshape(compute(filters, lambda *i: bias[i[0] * width + i[-1]]), [scalar.product(filters)])

    kernel = compute((scalar.product(filters), channels // groups, *(w.size for w in dense_windows)), dense_weight)
    dense = conv(x, kernel, None if bias is None else dense_bias(bias), dense_windows, groups)

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        phases, steps, reached = zip(*map(_Phases.source, axes, position), strict=True)
        group, m = unflatten(f, (groups, width)) if groups > 1 else (0, f)
        value = dense[[n, flatten([group, *phases, m], filters), *steps]]
        return scalar.where(scalar.all_of(reached), value, 0 if bias is None else bias[f])

    return compute(shape, element)
