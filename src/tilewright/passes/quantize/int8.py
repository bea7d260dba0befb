"""Quantises a layer to bytes.

Weights get a step for each column. Data gets one for each row or pixel, found as the model runs, except under a window
of taps, which spans several pixels: there the one step comes from calibration. Calibration also lets a loud channel
give some of its range to its weights, and tells the mean error that rounding the weights leaves in each column.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, constant, emit
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT32, SMALL_INT8, UINT8
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Graph, Node, Tensor
from tilewright.ir.interpret import constant_value
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.reduction import mean, reduce, reduce_over
from tilewright.passes.quantize.layers import Layer, Rounded
from tilewright.target import Target

QUIETEST = 0.03  # of the loudest channel: one that calibration finds quieter may just have been missed
HEADROOM = 1.5  # over the range that calibration finds


class Statistics(NamedTuple):
    """Of each channel of a layer's data."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    @staticmethod
    def over(runs: Sequence[Sequence[np.ndarray]]) -> Statistics:
        """From the three that `with_statistics` gives on each run."""
        lows, highs, means = np.stack([np.stack(run) for run in runs], 1)
        return Statistics(lows.min(0, initial=0), highs.max(0, initial=0), means.mean(0))

    @property
    def balance(self) -> np.ndarray:
        """What to divide each channel by, and multiply its weights by."""
        spans = self.high - self.low
        return _nonzero(np.sqrt(np.maximum(spans, QUIETEST * spans.max())))


def with_statistics(graph: Graph, layers: Sequence[Layer]) -> Graph:
    """The graph that gives the `Statistics` of each layer instead of its own outputs."""
    outputs = []
    with builder.scope():
        for layer in layers:
            x = layer.node.inputs[layer.data]
            others = [axis for axis in range(x.rank) if axis != layer.channels]
            outputs += [reduce(MINIMUM, x, others), reduce(MAXIMUM, x, others), mean(x, others)]
    return Graph(graph.inputs, tuple(outputs), graph.effects)


class Quantizer:
    def __init__(self, target: Target, statistics: Mapping[Node, Statistics]) -> None:
        self._statistics = statistics
        fastest = select_intrinsic(target.intrinsics, [UINT8, INT8], [INT8, SMALL_INT8])
        self._has_small_weights = fastest is not None and fastest.right is SMALL_INT8
        self._data: dict[tuple[Tensor, int, bool], Tensor] = {}  # several layers may share theirs

    def __call__(self, layer: Layer, x: Tensor, w: Tensor) -> Rounded | None:
        weights, seen = constant_value(w), self._statistics.get(layer.node)
        if weights is None or not np.isfinite(weights).all() or (layer.has_taps and seen is None):
            return None
        if (key := (x, layer.channels, layer.has_taps)) not in self._data:
            quantize = _by_calibration if layer.has_taps else _by_rows
            self._data[key] = _inside_padding(x, layer.channels, functools.partial(quantize, seen, layer.channels))
        others = [axis for axis in range(weights.ndim) if axis != layer.weights_channels]
        balance = np.float32(1) if seen is None else np.expand_dims(seen.balance, others)
        # Where that is what makes the instruction safe, products give up a bit. Convolutions are more sensitive.
        is_small = self._has_small_weights and layer.channels == x.rank - 1 and not layer.has_taps
        balanced, largest = weights * balance, SMALL_INT8.highest if is_small else INT8.highest
        steps = _nonzero(np.abs(balanced).max(layer.summed, keepdims=True) / np.float32(largest))
        codes, correction = np.rint(balanced / steps), None
        if seen is not None:
            errors = (weights - codes * steps / balance) * np.expand_dims(seen.mean, others)
            correction = constant(errors.sum(layer.summed, keepdims=True), FLOAT32)
        return Rounded(self._data[key], _by_columns(constant(codes, INT8), constant(steps), layer.summed), correction)


def _by_columns(codes: Tensor, steps: Tensor, summed: Sequence[int]) -> Tensor:
    return compute(codes.shape, lambda *i: _value(codes[i], 0, steps[[j * (n not in summed) for n, j in enumerate(i)]]))


def _by_rows(seen: Statistics | None, axis: int, x: Tensor) -> Tensor:
    """For a row of zeros the factor is infinite, and the codes NaN, which casts to 0."""
    factors = None if seen is None else constant(1 / seen.balance)

    def balanced(at: Sequence[Expr]) -> Expr:
        return x[at] if factors is None else x[at] * factors[at[axis]]

    def row(at: Sequence[Expr]) -> list[Expr]:
        return [*at[:axis], *at[axis + 1 :]]

    highs = reduce_over(MAXIMUM, x.shape, [axis], False, balanced)
    lows = None if _is_rectified(x) else reduce_over(MINIMUM, x.shape, [axis], False, balanced)

    def below(at: Sequence[Expr]) -> Expr:
        return scalar.const(0, FLOAT32) if lows is None else scalar.minimum(lows[at], 0)

    steps = compute(highs.shape, lambda *i: (scalar.maximum(highs[i], 0) - below(i)) / UINT8.highest)
    inverses = compute(steps.shape, lambda *i: 1 / steps[i])
    zeros = lows and compute(steps.shape, lambda *i: _code(-below(i) * inverses[i], 0))

    def zero(at: Sequence[Expr]) -> Expr | int:
        return 0 if zeros is None else zeros[row(at)]

    codes = compute(x.shape, lambda *i: _code(balanced(i) * inverses[row(i)], zero(i)))
    return compute(x.shape, lambda *i: _value(codes[i], zero(i), steps[row(i)]))


def _by_calibration(seen: Statistics | None, axis: int, x: Tensor) -> Tensor:
    assert seen is not None
    low, high = float((seen.low / seen.balance).min()), float((seen.high / seen.balance).max())
    step = HEADROOM * (high - low) / UINT8.highest or 1.0
    zero, factors = round(HEADROOM * -low / step), constant(1 / (seen.balance * step), FLOAT32)
    codes = compute(x.shape, lambda *i: _code(x[i] * factors[i[axis]], zero))
    return compute(x.shape, lambda *i: _value(codes[i], zero, step))


def _inside_padding(x: Tensor, axis: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Changes the data before it is padded with zeros, so that the kernel that makes it can."""
    made = x.node.definition
    if isinstance(made, Compute) and made.is_padding and made.body.args[2] is scalar.const(0, x.dtype):
        (load,) = made.loads
        if len(load.args) == x.rank and load.args[axis] is made.axes[axis] and load.value.shape[axis] == x.shape[axis]:
            return emit(made, [change(x.node.inputs[0])]).output
    return change(x)


def _is_rectified(x: Tensor) -> bool:
    made = x.node.definition
    if not isinstance(made, Compute) or made.reducer:
        return False
    return made.body.op == "max" and made.body.args[1] is scalar.const(0, x.dtype)


def _code(steps: Expr, zero: Expr | int) -> Expr:
    rounded = scalar.round_even(steps)
    return scalar.cast(rounded + scalar.cast(zero, FLOAT32) if isinstance(zero, Expr) or zero else rounded, UINT8)


def _value(code: Expr, zero: Expr | int, step: Expr | float) -> Expr:
    return scalar.cast(scalar.cast(code, INT32) - scalar.cast(zero, INT32), FLOAT32) * step


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 1).astype(np.float32)
