"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, require
from tilewright.ir.expr import Expr, Size, Value, as_size
from tilewright.ir.graph import Tensor


@dataclass(frozen=True)
class Window:
    """A window along one axis, with the padding before and after the data."""

    size: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    def __post_init__(self) -> None:
        if self.stride < 1 or self.dilation < 1 or (isinstance(self.size, int) and self.size < 1):
            raise ModelError(
                f"a window's size, stride and dilation must be positive, but are "
                f"{self.size}, {self.stride} and {self.dilation}"
            )

    @property
    def span(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Size) -> Size:
        """How many times the window fits along `length` elements and the padding."""
        padded = length + self.before + self.after
        require(
            scalar.le(self.span, padded + self.stride), "a window of {} does not fit in {} elements", self.span, padded
        )
        return as_size(scalar.floordiv(padded - self.span, self.stride) + 1)

    def same(self, length: Size, more_before: bool = False) -> Window:
        """The window with SAME padding, which gives it a position for each stride that starts in `length` elements."""
        padding = scalar.maximum((scalar.ceildiv(length, self.stride) - 1) * self.stride + self.span - length, 0)
        before = (padding + int(more_before)) // 2
        return Window(self.size, self.stride, self.dilation, as_size(before), as_size(padding - before))

    def covered(self, positions: Size) -> Size:
        """The inverse of `positions`: the least length, without the padding, that holds so many."""
        return as_size((positions - 1) * self.stride + self.span - self.before - self.after)


def padded(x: Tensor, windows: Sequence[Window], fill: Value) -> Tensor:
    """`x` with its last axes padded for the windows."""
    if all(window.before == 0 and window.after == 0 for window in windows):
        return x
    kept = x.rank - len(windows)

    def element(*i: Expr) -> Expr:
        inner = [j - window.before for j, window in zip(i[kept:], windows, strict=True)]
        inside = scalar.all_of(map(scalar.within, inner, x.shape[kept:]))
        return scalar.where(inside, x[[*i[:kept], *inner]], fill)

    lengths = [length + window.before + window.after for length, window in zip(x.shape[kept:], windows, strict=True)]
    return compute((*x.shape[:kept], *lengths), element)


def taps(windows: Sequence[Window]) -> list[Expr]:
    """The axes of a reduction over the windows."""
    return [reduce_axis(window.size) for window in windows]


def tapped(windows: Sequence[Window], position: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
    """Where a tap of the window at `position` falls in the padded data."""
    return [i * window.stride + k * window.dilation for window, i, k in zip(windows, position, tap, strict=True)]
