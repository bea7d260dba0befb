"""Fourier transforms. The last axis of a signal holds its real part and, if it has one, its imaginary part."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, require, total
from tilewright.ir.dtypes import FLOAT64, DType
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators import bluestein
from tilewright.operators.sizes import normalize_axis, require_rank, same_size
from tilewright.operators.views import squeeze, unsqueeze

MAX_DENSE = 512  # up to this length, one matrix product is the fastest transform
MAX_RADIX = 16


def dft(x: Tensor, axis: int, length: Size | None = None, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The transform of `x`, cut or padded to `length`. With `onesided`, the signal is real and the spectrum is half.

    It takes n log n steps: by Stockham's method for a known length with small factors, and else by Bluestein's.
    """
    require_rank(x, "the signal", 2)
    axis = normalize_axis(axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the parts of a complex number, and cannot be transformed")
    given, parts, mirrored = x.shape[axis], x.shape[-1], inverse and onesided
    require(scalar.within(parts - 1, 2), "the last axis of a signal must have size 1 or 2, but has {}", parts)
    n = length if length is not None else 2 * (given - 1) if mirrored else given
    require(scalar.lt(0, n), "the length of a transform must be positive, but is {}", n)

    def sample(*i: Expr) -> Expr:
        *batch, j, part = i
        conjugate = scalar.lt(n // 2, j) & mirrored
        source = scalar.where(conjugate, n - j, j)
        value = scalar.cast(x[[*batch[:axis], source, *batch[axis:], part]], x.dtype.working)
        return scalar.where(source < given, scalar.where(conjugate & scalar.eq(part, 1), -value, value), 0)

    signal = compute((*x.shape[:axis], *x.shape[axis + 1 : -1], n, parts), sample)
    bins, result_parts = as_size(n // 2 + 1) if onesided and not inverse else n, 1 if mirrored else 2
    if radices := _radices(n):
        spectrum = _stockham(signal, radices, bins, result_parts, inverse)
    else:
        spectrum = bluestein.transform(signal, inverse)

    def element(*i: Expr) -> Expr:
        value = spectrum[[*i[:axis], *i[axis + 1 : -1], i[axis], i[-1]]]
        return scalar.cast(value / scalar.cast(n, value.dtype) if inverse else value, x.dtype)

    return compute((*x.shape[:axis], bins, *x.shape[axis + 1 : -1], result_parts), element)


def stft(x: Tensor, step: Size, window: Tensor | None, length: Size | None, onesided: bool) -> Tensor:
    """From [batch, time, part] to [batch, frame, frequency, part]."""
    require_rank(x, "the signal", 3, 3)
    batch, duration, parts = x.shape
    if window is not None:
        require_rank(window, "the window", 1, 1)
        length = window.size if length is None else same_size(length, window.size, "the frame and the window")
    length = duration if length is None else length
    require(scalar.lt(0, step), "the step between frames must be positive, but is {}", step)
    require(scalar.le(length, duration), "a frame of {} does not fit in a signal of {}", length, duration)

    def framed(n: Expr, frame: Expr, j: Expr, part: Expr) -> Expr:
        value = x[n, frame * step + j, part]
        return value if window is None else value * window[j]

    return dft(compute((batch, (duration - length) // step + 1, length, parts), framed), 2, onesided=onesided)


def mel_weights(bands: Size, length: Size, sample_rate: Expr, lowest: Expr, highest: Expr, dtype: DType) -> Tensor:
    """[frequency, band]: triangles, evenly spaced in mels between two frequencies, over half a spectrum of `length`."""

    def real(value: Size) -> Expr:
        return scalar.cast(value, FLOAT64)

    low, high = (scalar.unary("log1p", real(hertz) / 700) for hertz in (lowest, highest))

    def edge(i: Expr) -> Expr:
        hertz = 700 * scalar.unary("expm1", low + real(i) * (high - low) / real(bands + 2))
        return scalar.floor(real(length + 1) * hertz / real(sample_rate))

    edges = compute([bands + 2], edge)

    def weight(frequency: Expr, band: Expr) -> Expr:
        at, left, peak, right = real(frequency), edges[band], edges[band + 1], edges[band + 2]
        slope = scalar.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return scalar.cast(scalar.where(scalar.eq(at, peak), 1, scalar.maximum(slope, 0)), dtype)

    return compute((length // 2 + 1, bands), weight)


def _radices(n: Size) -> list[int] | None:
    """The factors of a length, if it is known and none is larger than `MAX_DENSE`."""
    if not isinstance(n, int):
        return None
    radices, limit = [], MAX_DENSE
    while n > limit:
        candidates = itertools.chain(range(MAX_RADIX, 1, -1), range(MAX_RADIX + 1, MAX_DENSE + 1))
        if (radix := next((r for r in candidates if n % r == 0 and r < n), None)) is None:
            break
        radices.append(radix)
        n, limit = n // radix, MAX_RADIX
    return [*radices, n] if n <= MAX_DENSE else None


def _stockham(signal: Tensor, radices: Sequence[int], bins: Size, parts: int, inverse: bool) -> Tensor:
    """From [..., time, part] to the first `bins` and `parts` of [..., frequency, part]."""
    state = unsqueeze(signal, [-3])
    for radix in radices[:-1]:
        state = _stage(state, radix, state.shape[-3] * radix, 2, inverse)
    return squeeze(_stage(state, radices[-1], bins, parts, inverse), [-2])


def _stage(state: Tensor, radix: int, bins: Size, parts: int, inverse: bool) -> Tensor:
    """One step of Stockham's algorithm: merges the transforms of `radix` interleaved subsequences into one.

    The state is [..., frequency, subsequence, part].
    """
    *batch, done, subsequences, given_parts = state.shape
    n, remaining = done * radix, subsequences // radix

    def rotation(k: Expr, source: Expr, target: Expr) -> Expr:
        """Multiplication by the k-th root of unity, as a real matrix."""
        angle = scalar.cast(k, FLOAT64) * (math.tau if inverse else -math.tau) / scalar.cast(n, FLOAT64)
        sine = scalar.unary("sin", angle) * scalar.cast(target - source, FLOAT64)
        return scalar.cast(scalar.where(scalar.eq(source, target), scalar.unary("cos", angle), sine), state.dtype)

    roots = compute((n, given_parts, parts), rotation)
    table = compute((radix, given_parts, bins, parts), lambda p, source, k, target: roots[p * k % n, source, target])
    p, source = reduce_axis(radix), reduce_axis(given_parts)

    def element(*i: Expr) -> Expr:
        *outer, k, j, target = i
        factor = table[p, source, k, target]
        return total(state[[*outer, k % done, p * remaining + j, source]] * factor, [p, source])

    return compute((*batch, bins, remaining, parts), element)
