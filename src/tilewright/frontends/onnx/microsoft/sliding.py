"""The cache of GroupQueryAttention that holds only the latest positions, as `sliding_window_cache` asks."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor


class SlidingWindow:
    """The cache's first rows hold the latest positions, in order. When it overflows, it keeps just one window.

    An empty cache, as a new state has, becomes as long as the window.
    """

    def __init__(self, call: OnnxCall, rows: Size, before: Tensor) -> None:
        """The cache has so many `rows`, and each example has had the number of positions in `before`."""
        window = call.attribute("local_window_size", -1)
        if window < 1:
            raise ModelError(f"a sliding cache needs a window, but local_window_size is {window}")
        require(scalar.eq(rows, 0) | scalar.le(window, rows), f"a cache of {{}} cannot hold a window of {window}", rows)
        self._capacity = as_size(scalar.maximum(rows, window))
        self._dropped_at_once = self._capacity - window + 1

        def first(b: Expr) -> Expr:
            count = scalar.cast(before[b], INDEX)
            failure = scalar.fail("seqlens_k counts earlier positions, but the cache is empty", INDEX)
            return scalar.where(scalar.eq(count, 0) | scalar.lt(0, rows), self._dropped(count), failure)

        self._first = compute(before.shape, first)  # the position in the first row

    def in_cache(self, positions: Tensor) -> Tensor:
        """Counts each example's position from the cache's first row."""
        return compute(positions.shape, lambda b: positions[b] - self._first[b])

    def position(self, b: Expr, row: Expr) -> Expr:
        """The position that a row of an example's cache holds."""
        return scalar.cast(self._first[b], INDEX) + row

    def evicted(self, extended: Tensor, lengths: Tensor) -> Tensor:
        """Returns what stays of the cache once the new steps follow it, given the positions so far in all."""
        batch, heads, _, features = extended.shape

        def element(b: Expr, h: Expr, row: Expr, f: Expr) -> Expr:
            length = scalar.cast(lengths[b], INDEX)
            position = self._dropped(length) + row
            return scalar.where(position < length, extended[b, h, position - scalar.cast(self._first[b], INDEX), f], 0)

        return compute((batch, heads, self._capacity, features), element)

    def _dropped(self, count: Expr) -> Expr:
        """How many of `count` positions have left the cache."""
        overflow = scalar.maximum(count - self._capacity, 0)
        return scalar.mul(scalar.ceildiv(overflow, self._dropped_at_once), self._dropped_at_once)
