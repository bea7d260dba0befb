"""Quantises the data and weights of a layer to 8 bits.

Weights get a scale for each output channel. Data gets one for each row or pixel, found as the model runs. A window of
taps sums over several pixels, so there the data has a single scale, from calibration.

Calibration serves twice more. It moves some of an outlier channel's range from the data into the weights (smoothing),
and it tells the mean error that rounding the weights leaves in each output channel (bias correction).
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
from tilewright.ir.quantized import QuantizedOperand, real_value
from tilewright.ir.reducer import MAXIMUM, MINIMUM
from tilewright.operators.reduction import mean, reduce, reduce_over
from tilewright.passes.quantize.layers import Layer, RoundedOperands
from tilewright.target import Target

MIN_RELATIVE_RANGE = 0.03  # of the widest channel's; calibration may just have missed a narrower one's large values
HEADROOM = 1.5  # times the calibrated range, for data that goes beyond it


class ChannelStatistics(NamedTuple):
    """The least, greatest and mean value that calibration finds in each channel of a layer's data."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    @staticmethod
    def over(runs: Sequence[Sequence[np.ndarray]]) -> ChannelStatistics:
        """Combines the three arrays that `with_statistics` gives for a layer on each run. The range includes zero."""
        lows, highs, means = np.stack([np.stack(run) for run in runs], axis=1)
        return ChannelStatistics(lows.min(axis=0, initial=0), highs.max(axis=0, initial=0), means.mean(axis=0))

    @property
    def smoothing(self) -> np.ndarray:
        """The factor by which each channel of the data is divided, and its weights multiplied."""
        ranges = self.high - self.low
        return _positive_or_one(np.sqrt(np.maximum(ranges, MIN_RELATIVE_RANGE * ranges.max())))


def with_statistics(graph: Graph, layers: Sequence[Layer]) -> Graph:
    """Returns a graph whose outputs are the three `ChannelStatistics` of each layer in turn."""
    outputs = []
    with builder.scope():
        for layer in layers:
            x = layer.node.inputs[layer.data_position]
            others = [axis for axis in range(x.rank) if axis != layer.data_channel_axis]
            outputs += [reduce(MINIMUM, x, others), reduce(MAXIMUM, x, others), mean(x, others)]
    return Graph(graph.inputs, tuple(outputs), graph.effects)


class Quantizer:
    """The `Rounding` to int8. It leaves alone weights that are not finite, and a convolution without statistics."""

    def __init__(self, target: Target, statistics: Mapping[Node, ChannelStatistics]) -> None:
        self._statistics = statistics
        fastest = select_intrinsic(target.fast_intrinsics, [UINT8, INT8], [INT8, SMALL_INT8])
        self._prefers_7_bit_weights = fastest is not None and fastest.right is SMALL_INT8
        self._quantized_data: dict[tuple[Tensor, int, bool], Tensor] = {}  # Several layers may read the same data.

    def __call__(self, layer: Layer, x: Tensor, w: Tensor) -> RoundedOperands | None:
        weights = constant_value(w)
        statistics = self._statistics.get(layer.node)
        if weights is None or not np.isfinite(weights).all() or (layer.has_taps and statistics is None):
            return None
        data = self._data(layer, x, statistics)
        # A matmul gives up a bit where that keeps the instruction from saturating. Convolutions are too sensitive.
        is_matmul = layer.data_channel_axis == x.rank - 1 and not layer.has_taps
        largest = SMALL_INT8.highest if self._prefers_7_bit_weights and is_matmul else INT8.highest
        quantized, bias_correction = _quantize_weights(layer, weights, statistics, largest)
        return RoundedOperands(data, quantized, bias_correction)

    def _data(self, layer: Layer, x: Tensor, statistics: ChannelStatistics | None) -> Tensor:
        axis = layer.data_channel_axis
        key = (x, axis, layer.has_taps)
        if key not in self._quantized_data:
            method = _quantize_statically if layer.has_taps else _quantize_dynamically
            quantize = functools.partial(method, channel_axis=axis, statistics=statistics)
            self._quantized_data[key] = _before_padding(quantize, x, axis)
        return self._quantized_data[key]


def _quantize_weights(
    layer: Layer, weights: np.ndarray, statistics: ChannelStatistics | None, largest: float
) -> tuple[Tensor, Tensor | None]:
    """Returns the weights, rounded symmetrically to at most `largest`, and the bias correction if there is one."""
    reduced = layer.weights_reduce_axes
    others = [axis for axis in range(weights.ndim) if axis != layer.weights_channel_axis]
    smoothing = np.float32(1) if statistics is None else np.expand_dims(statistics.smoothing, others)
    smoothed = weights * smoothing
    scales = _positive_or_one(np.abs(smoothed).max(reduced, keepdims=True) / np.float32(largest))
    values = np.rint(smoothed / scales)
    bias_correction = None
    if statistics is not None:
        mean_errors = (weights - values * scales / smoothing) * np.expand_dims(statistics.mean, others)
        bias_correction = constant(mean_errors.sum(reduced, keepdims=True), FLOAT32)
    stored_values, stored_scales = constant(values, INT8), constant(scales)

    def element(*indices: Expr) -> Expr:
        channel = [0 if axis in reduced else i for axis, i in enumerate(indices)]
        return real_value(QuantizedOperand(stored_values[indices], scale=stored_scales[channel]), FLOAT32)

    return compute(stored_values.shape, element), bias_correction


def _quantize_dynamically(x: Tensor, channel_axis: int, statistics: ChannelStatistics | None) -> Tensor:
    """Gives each row a scale and a zero point from its own range, on every run.

    A row of zeros has a scale of zero. Its values then come out as NaN, which casts to 0.
    """
    inverse_smoothing = None if statistics is None else constant(1 / statistics.smoothing)

    def smoothed(indices: Sequence[Expr]) -> Expr:
        return x[indices] if inverse_smoothing is None else x[indices] * inverse_smoothing[indices[channel_axis]]

    def row_of(indices: Sequence[Expr]) -> list[Expr]:
        return [*indices[:channel_axis], *indices[channel_axis + 1 :]]

    highs = reduce_over(MAXIMUM, x.shape, [channel_axis], keep=False, value=smoothed)
    lows = None if _is_relu(x) else reduce_over(MINIMUM, x.shape, [channel_axis], keep=False, value=smoothed)

    def low(row: Sequence[Expr]) -> Expr:
        return scalar.const(0, FLOAT32) if lows is None else scalar.minimum(lows[row], 0)

    scales = compute(highs.shape, lambda *row: (scalar.maximum(highs[row], 0) - low(row)) / UINT8.highest)
    inverse_scales = compute(scales.shape, lambda *row: 1 / scales[row])
    zero_points = None
    if lows is not None:
        zero_points = compute(scales.shape, lambda *row: _to_uint8(-low(row) * inverse_scales[row]))

    def zero_point(indices: Sequence[Expr]) -> Expr | None:
        return None if zero_points is None else zero_points[row_of(indices)]

    values = compute(x.shape, lambda *i: _to_uint8(smoothed(i) * inverse_scales[row_of(i)], zero_point(i)))
    return compute(
        x.shape, lambda *i: real_value(QuantizedOperand(values[i], zero_point(i), scales[row_of(i)]), FLOAT32)
    )


def _quantize_statically(x: Tensor, channel_axis: int, statistics: ChannelStatistics | None) -> Tensor:
    """Gives the whole tensor one scale and zero point, from the calibrated range."""
    assert statistics is not None
    low = float((statistics.low / statistics.smoothing).min())
    high = float((statistics.high / statistics.smoothing).max())
    scale = HEADROOM * (high - low) / UINT8.highest
    if scale == 0:
        scale = 1.0
    offset = round(HEADROOM * -low / scale)
    zero_point = None if offset == 0 else scalar.const(offset, INT32)
    inverse_scales = constant(1 / (statistics.smoothing * scale), FLOAT32)
    values = compute(x.shape, lambda *i: _to_uint8(x[i] * inverse_scales[i[channel_axis]], zero_point))

    def element(*indices: Expr) -> Expr:
        return real_value(QuantizedOperand(values[indices], zero_point, scalar.const(scale, FLOAT32)), FLOAT32)

    return compute(x.shape, element)


def _before_padding(quantize: Callable[[Tensor], Tensor], x: Tensor, channel_axis: int) -> Tensor:
    """Quantises zero-padded data before its padding, so that the kernel that produces the data can do it."""
    padding = x.node.definition
    if not isinstance(padding, Compute) or not padding.is_padding:
        return quantize(x)
    if padding.body.args[2] is not scalar.const(0, x.dtype):
        return quantize(x)
    (load,) = padding.loads
    keeps_channels = (
        len(load.args) == x.rank
        and load.args[channel_axis] is padding.axes[channel_axis]
        and load.value.shape[channel_axis] == x.shape[channel_axis]
    )
    return emit(padding, [quantize(x.node.inputs[0])]).output if keeps_channels else quantize(x)


def _is_relu(x: Tensor) -> bool:
    producer = x.node.definition
    if not isinstance(producer, Compute) or producer.reducer:
        return False
    return producer.body.op == "max" and producer.body.args[1] is scalar.const(0, x.dtype)


def _to_uint8(scaled: Expr, zero_point: Expr | None = None) -> Expr:
    rounded = scalar.round_even(scaled)
    if zero_point is not None:
        rounded = rounded + scalar.cast(zero_point, FLOAT32)
    return scalar.cast(rounded, UINT8)


def _positive_or_one(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 1).astype(np.float32)
