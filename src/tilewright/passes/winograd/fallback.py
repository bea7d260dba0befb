"""Keeps Winograd's method away from the values that it would get wrong.

The method mixes all the pixels of a patch, and counts on those outside an output's window to cancel. They cancel only
to within the rounding of the largest, and an infinity does not cancel at all. So each run measures the energy (the sum
of squares) of every 2x2 block of pixels:

    a a b b c c      The 6x6 patch of a 4x4 tile is nine blocks, and each 3x3 window holds one of them whole.
    a a b b c c      If no block is far weaker than the patch, no output is far smaller than the tile's rounding error.
    d d e e f f      Any other tile, and any that holds an infinity or a NaN, is computed by the direct method.
    ...
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Expr, Shape, as_size
from tilewright.ir.graph import Tensor
from tilewright.passes.winograd.transforms import TAPS

BLOCK = 2  # pixels on a side
MAX_ENERGY_RATIO = 2.0**13  # of a patch to its weakest block; the error then stays near 1e-4 of a typical output
MAX_WEIGHT = 2.0**48  # times the largest pixel whose square is finite, this leaves the transforms room
INTEGER_BITS = 12  # filters of whole numbers up to this long, times a power of two, count as small integers

Filter = Callable[[Expr, Expr, Expr, Expr], Expr]  # the weight for a row and a column of taps, a channel and a filter


def suits_winograd(weights: np.ndarray) -> bool:
    """Whether stored float weights may be transformed. Small integers may not, as their direct sums are exact."""
    largest = float(np.abs(weights).max(initial=0))
    if not 0 < largest < MAX_WEIGHT:
        return False
    scaled = np.ldexp(weights, INTEGER_BITS - math.frexp(largest)[1])
    return not np.array_equal(scaled, np.rint(scaled))


def unsuitable_at_run_time(weights: Tensor) -> Expr:
    """Whether weights that are known only at run time are all whole numbers, or hold one that is huge or not finite."""
    axes = [reduce_axis(size) for size in weights.shape]
    weight = weights[axes]
    fraction = scalar.absolute(weight - scalar.round_even(weight))
    is_moderate = scalar.absolute(weight) < MAX_WEIGHT
    fractions = compute((), lambda: total(scalar.where(is_moderate, fraction, math.nan), axes))
    return ~(fractions[()] > 0)  # Unlike `<= 0`, this holds for a NaN.


def channel_gains(filters: np.ndarray) -> Tensor:
    """Returns the largest weight of each input channel, relative to the largest of all. `filters` is [3, 3, in, out].

    Without them, a channel of large numbers and small weights would hide an outlier in another channel.
    """
    gains = np.abs(filters).max(axis=(0, 1, 3))
    return constant(gains / gains.max(), FLOAT32)


def unsafe_tiles(x: Tensor, gains: Tensor | None, shape: Shape, tile: int, always: Expr) -> Tensor:
    """Returns whether each tile needs the direct method, as [image, tile row, tile column].

    `shape` is that of the convolution's result. Every tile needs it on a run where `always` holds.
    """
    batch, _, height, width = shape
    padded_height, padded_width = height + TAPS - 1, width + TAPS - 1
    rows, columns = (as_size(scalar.ceildiv(size, tile)) for size in (height, width))
    blocks_per_tile = tile // BLOCK
    blocks_per_patch = (tile + TAPS - 1) // BLOCK

    def block_energy(n: Expr, y: Expr, z: Expr) -> Expr:
        c = reduce_axis(x.shape[1])
        squares = []
        for i, j in itertools.product(range(BLOCK), repeat=2):
            h, w = y * BLOCK + i, z * BLOCK + j
            pixel = scalar.where((h < padded_height) & (w < padded_width), x[n, c, h, w], 0)
            squares.append(pixel * pixel)
        energy = functools.reduce(scalar.add, squares)
        return total(energy if gains is None else energy * (gains[c] * gains[c]), [c])

    energies = compute((batch, rows * blocks_per_tile + 1, columns * blocks_per_tile + 1), block_energy)

    def is_unsafe(n: Expr, row: Expr, column: Expr) -> Expr:
        offsets = itertools.product(range(blocks_per_patch), repeat=2)
        blocks = [(row * blocks_per_tile + i, column * blocks_per_tile + j) for i, j in offsets]
        patch_energy = functools.reduce(scalar.add, [energies[n, y, z] for y, z in blocks])
        is_safe = patch_energy < math.inf
        if blocks_per_tile > 1:  # in a 2x2 tile, each output is made from its own window alone
            for y, z in blocks:
                is_in_a_window = ((y + 1) * BLOCK <= padded_height) & ((z + 1) * BLOCK <= padded_width)
                is_safe &= ~is_in_a_window | (patch_energy <= energies[n, y, z] * MAX_ENERGY_RATIO)
        return ~is_safe | always

    return compute((batch, rows, columns), is_unsafe)


def direct_tiles(x: Tensor, weight: Filter, unsafe: Tensor, shape: Shape, tile: int) -> Tensor:
    """Convolves the unsafe tiles directly, into [image, tile row, row, tile column, column, filter]."""
    batch, rows, columns = unsafe.shape
    _, filters, height, width = shape
    i, j, c = reduce_axis(TAPS), reduce_axis(TAPS), reduce_axis(x.shape[1])

    def element(n: Expr, row: Expr, y: Expr, column: Expr, z: Expr, f: Expr) -> Expr:
        h, w = row * tile + y + i, column * tile + z + j
        pixel = scalar.where((h < height + TAPS - 1) & (w < width + TAPS - 1), x[n, c, h, w], 0)
        is_needed = scalar.unlikely(unsafe[n, row, column])
        return total(scalar.where(is_needed, pixel * weight(i, j, c, f), scalar.undefined(FLOAT32)), [i, j, c])

    return compute((batch, rows, tile, columns, tile, filters), element)
