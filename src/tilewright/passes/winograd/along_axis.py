"""Applies Winograd's method along just one axis, F(4, r), to any convolution of floats whose stride there is one.

This serves what the two-dimensional method does not: 1-D and 3-D convolutions, dilated ones, and windows other than
3 x 3. The other axes of the window stay in the sum, beside the channels. For `y[t] = sum of x[t + k, c] * w[k, c, f]`:

    patches[a, tile, c] = the input transform of x[4 * tile + j, c]
    sums[a, tile, f]    = sum of patches[a, tile + piece, c] * transformed_w[a, piece, c, f]
    y[t, f]             = the output transform of sums[a, t // 4, f]

More points would round too coarsely, so a window of over 5 taps is taken in pieces of 4. Each piece then starts at a
later tile's patch, and needs no transform of its own. With a dilation of d, every d-th position forms a *phase*, and
each phase is such a convolution.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.contraction import Contraction
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, Shape, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.integers import ceil_div
from tilewright.ir.rewrite import substitute
from tilewright.passes.winograd.transforms import ToomCook, combination, toom_cook

TILE = 4  # outputs
MAX_WHOLE_TAPS = 5
MAX_ENERGY_RATIO = 2.0**11  # of all that a tile mixes to its weakest window; the error then stays under 1e-4
MIN_TAP_GAIN = 1 / 64  # of the largest weight at a tap, to the largest of all


@dataclass(frozen=True)
class SlidingAxis:
    """One axis of a convolution, along which the data's index is `position + dilation * tap`, plus a constant."""

    definition: Compute
    contraction: Contraction
    dimension: int  # of the data
    position: Expr
    tap: Expr
    dilation: int
    taps: int

    @property
    def method(self) -> ToomCook:
        return toom_cook(TILE, self.taps if self.taps <= MAX_WHOLE_TAPS else TILE)

    @property
    def pieces(self) -> int:
        return ceil_div(self.taps, self.method.taps)

    @property
    def tiles(self) -> Size:
        """How many there are in each phase."""
        return as_size(scalar.ceildiv(self.position.extent, TILE * self.dilation))

    @property
    def other_rows(self) -> list[Expr]:
        return [axis for axis in self.contraction.rows if axis is not self.position]

    @property
    def other_sums(self) -> list[Expr]:
        """The channels, and the taps along the other axes."""
        return [axis for axis in self.definition.reduce_axes if axis is not self.tap and not axis.is_const]

    @property
    def filter_axis(self) -> Expr:
        return self.contraction.columns[0]


def uses_every_tap(weights: np.ndarray, sliding: SlidingAxis) -> bool:
    """Whether no tap is masked. What lies under one would count towards a window's energy, and yet add nothing."""
    position = sliding.contraction.right.args.index(sliding.tap)
    largest = np.abs(np.moveaxis(weights, position, 0)).reshape(sliding.taps, -1).max(axis=1)
    return bool(largest.min() >= MIN_TAP_GAIN * largest.max())


def convolve_along(x: Tensor, weights: np.ndarray, sliding: SlidingAxis) -> Tensor:
    builder = _Builder(x, weights, sliding)
    sums, unsafe = builder.sums(builder.patches()), builder.unsafe_tiles()
    direct, dilation = builder.direct_tiles(unsafe), sliding.dilation
    matrix = sliding.method.output_matrix
    table = constant(matrix, FLOAT32)

    def output(*indices: Expr) -> Expr:
        value_of = dict(zip(sliding.definition.axes, indices, strict=True))
        t, f = value_of[sliding.position], value_of[sliding.filter_axis]
        tile = (*(value_of[axis] for axis in sliding.other_rows), t // (TILE * dilation), t % dilation)
        step = t // dilation % TILE
        points = [sums[(a, *tile, f)] for a in range(sliding.method.points)]
        if dilation == 1:  # a tile's outputs are neighbours, and share their loads once they are unrolled
            value = scalar.choose(step, [combination(row, points) for row in matrix])
        else:
            value = functools.reduce(scalar.add, [point * table[step, a] for a, point in enumerate(points)])
        return scalar.where(scalar.unlikely(unsafe[tile]), direct[(*tile, step, f)], value)

    return compute(sliding.definition.shape, output)


class _Builder:
    """Builds the steps. A tile's indices are those of the other rows, its number in its phase, and that phase."""

    def __init__(self, x: Tensor, weights: np.ndarray, sliding: SlidingAxis) -> None:
        self._x, self._sliding = x, sliding
        self._tile_shape: Shape = (*(axis.extent for axis in sliding.other_rows), sliding.tiles, sliding.dilation)
        self._filter_count = sliding.filter_axis.extent
        self._sums = [reduce_axis(axis.extent) for axis in sliding.other_sums]
        # The weights as [tap, the other axes of the sum..., filter].
        axes = [i for i in sliding.contraction.right.args if not i.is_const]
        order = [axes.index(axis) for axis in (sliding.tap, *sliding.other_sums, sliding.filter_axis)]
        self._weights = weights.reshape([size for size in weights.shape if size != 1]).transpose(order)

    def patches(self) -> Tensor:
        """Transforms all the data, into [point, the data's other axes..., tile, phase]."""
        sliding, method = self._sliding, self._sliding.method
        others = [size for n, size in enumerate(self._x.shape) if n != sliding.dimension]

        def patch(a: Expr, *indices: Expr) -> Expr:
            *at, tile, phase = indices
            pixels = [self._pixel(at, self._position(tile, j, phase)) for j in range(method.points)]
            return scalar.choose(a, [combination(row, pixels) for row in method.input_matrix])

        return compute((method.points, *others, sliding.tiles + sliding.pieces - 1, sliding.dilation), patch)

    def sums(self, patches: Tensor) -> Tensor:
        """Multiplies the patches by the transformed filters, into [point, tile..., filter]."""
        sliding, method = self._sliding, self._sliding.method
        missing_taps = sliding.pieces * method.taps - sliding.taps
        whole = np.pad(self._weights, [(0, missing_taps)] + [(0, 0)] * (self._weights.ndim - 1))
        pieces = whole.reshape(sliding.pieces, method.taps, *whole.shape[1:])
        filters = constant(np.tensordot(method.filter_matrix, pieces, axes=(1, 1)).astype(np.float32))
        piece = reduce_axis(sliding.pieces)

        def point_sum(a: Expr, *indices: Expr) -> Expr:
            *rows, tile, phase, f = indices
            patch = patches[(a, *self._other_indices(rows), tile + piece, phase)]
            return total(patch * filters[(a, piece, *self._sums, f)], [piece, *self._sums])

        return compute((method.points, *self._tile_shape, self._filter_count), point_sum)

    def unsafe_tiles(self) -> Tensor:
        """Marks each tile that holds an infinity or a NaN, or a window that is far weaker than all that it mixes."""
        sliding = self._sliding
        span = (sliding.pieces - 1) * TILE + sliding.method.points  # the positions that a tile mixes
        energies = self._energies(as_size(scalar.maximum(((sliding.tiles - 1) * TILE + span) * sliding.dilation, 0)))

        def is_unsafe(*indices: Expr) -> Expr:
            *rows, tile, phase = indices
            mixed = [energies[(*rows, self._position(tile, j, phase))] for j in range(span)]
            patch_energy = functools.reduce(scalar.add, mixed)
            is_safe = patch_energy < math.inf
            for step in range(TILE):
                window = mixed[step : step + sliding.taps]
                window_energy = functools.reduce(scalar.add, window)
                if sliding.taps >= TILE:  # one outlier may be in every window, and yet under a weight of nearly zero
                    window_energy -= functools.reduce(scalar.maximum, window)
                is_an_output = self._position(tile, step, phase) < sliding.position.extent
                is_safe &= ~is_an_output | (patch_energy <= window_energy * MAX_ENERGY_RATIO)
            return ~is_safe

        return compute(self._tile_shape, is_unsafe)

    def direct_tiles(self, unsafe: Tensor) -> Tensor:
        """Convolves the unsafe tiles directly, into [tile..., step, filter]."""
        weights, tap = constant(np.ascontiguousarray(self._weights)), reduce_axis(self._sliding.taps)

        def element(*indices: Expr) -> Expr:
            *rows, tile, phase, step, f = indices
            pixel = self._pixel(self._other_indices(rows), self._position(tile, step + tap, phase))
            is_needed = scalar.unlikely(unsafe[(*rows, tile, phase)])
            term = scalar.where(is_needed, pixel * weights[(tap, *self._sums, f)], scalar.undefined(FLOAT32))
            return total(term, [tap, *self._sums])

        return compute((*self._tile_shape, TILE, self._filter_count), element)

    def _energies(self, positions: Size) -> Tensor:
        """Sums the squares of all that a tap reads at each position, into [the other rows..., position].

        As in `fallback.py`, each channel counts by its largest weight. The channels are summed first, since the windows
        along any other axes overlap.
        """
        sliding = self._sliding
        indices = [i for n, i in enumerate(sliding.contraction.left.args) if n != sliding.dimension]
        sizes = [size for n, size in enumerate(self._x.shape) if n != sliding.dimension]
        channels = {old: new for old, new in zip(sliding.other_sums, self._sums, strict=True) if old in indices}
        other_taps = [new for old, new in zip(sliding.other_sums, self._sums, strict=True) if old not in channels]
        kept = [n for n, i in enumerate(indices) if i not in channels]
        largest = np.abs(self._weights).max(axis=(0, -1, *(1 + self._sums.index(tap) for tap in other_taps)))
        squared_gains = constant(np.square(largest / largest.max()), FLOAT32)

        def of_pixel(*at: Expr) -> Expr:
            given = dict(zip(kept, at, strict=False))
            pixel = self._pixel([given[n] if n in given else channels[i] for n, i in enumerate(indices)], at[-1])
            return total(pixel * pixel * squared_gains[list(channels.values())], list(channels.values()))

        pixels = compute((*(sizes[n] for n in kept), positions), of_pixel)

        def of_other_taps(*at: Expr) -> Expr:
            others = self._other_indices(at[:-1])
            return total(pixels[(*(others[n] for n in kept), at[-1])], other_taps)

        return compute((*self._tile_shape[:-2], positions), of_other_taps)

    def _position(self, tile: Expr, step: Size, phase: Expr) -> Expr:
        return (tile * TILE + step) * self._sliding.dilation + phase

    def _other_indices(self, rows: Sequence[Expr]) -> list[Expr]:
        """Returns the data's indices along its other axes, for some rows and this builder's axes of the sum."""
        sliding = self._sliding
        new = dict(zip([*sliding.other_rows, *sliding.other_sums], [*rows, *self._sums], strict=True))
        return [substitute(i, new) for n, i in enumerate(sliding.contraction.left.args) if n != sliding.dimension]

    def _pixel(self, other_indices: Sequence[Expr], position: Expr) -> Expr:
        """Reads the data, or zero past the last position that a window reaches."""
        sliding = self._sliding
        first = sliding.contraction.left.args[sliding.dimension] - sliding.position - sliding.tap * sliding.dilation
        indices = list(other_indices)
        indices.insert(sliding.dimension, first + position)
        end = sliding.position.extent + (sliding.taps - 1) * sliding.dilation
        return scalar.where(position < end, self._x[indices], 0)
