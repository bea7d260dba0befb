"""Reductions along axes, running sums, and sums of segments."""

from __future__ import annotations

import ml_dtypes

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.fixed_point import MANTISSA_BITS, Multiplier, bit_length, rescaled
from tilewright.frontends.tflite.quantized import centered, dequantized, from_steps, quantized
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import reduction, segments
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import normalize_axis

_EXTREMA = {"REDUCE_ALL": MINIMUM, "REDUCE_ANY": MAXIMUM, "REDUCE_MAX": MAXIMUM, "REDUCE_MIN": MINIMUM}
_SEGMENT_REDUCERS = {
    "UNSORTED_SEGMENT_MAX": MAXIMUM,
    "UNSORTED_SEGMENT_MIN": MINIMUM,
    "UNSORTED_SEGMENT_PROD": PRODUCT,
    "UNSORTED_SEGMENT_SUM": SUM,
}


def _axes(call: TfliteCall) -> list[int]:
    """An axis may be named twice, and a scalar takes any."""
    rank = call[0].rank
    return sorted({normalize_axis(axis, rank) for axis in call.integers(1)}) if rank else []


@handles(*_EXTREMA)
def extremum(call: TfliteCall) -> Tensor:
    return reduction.reduce(_EXTREMA[call.kind], call[0], _axes(call), call.option("keep_dims", False))


@handles("REDUCE_PROD")
def product(call: TfliteCall) -> Tensor:
    products = reduction.reduce(PRODUCT, dequantized(call.operand(0)), _axes(call), call.option("keep_dims", False))
    return quantized(products, call.result) if call.result.is_quantized else products


@handles("SUM", "MEAN")
def sum_or_mean(call: TfliteCall) -> Tensor:
    x, axes, keep = call.operand(0), _axes(call), call.option("keep_dims", False)
    if not x.info.is_quantized:
        return (
            reduction.mean(x.tensor, axes, keep) if call.kind == "MEAN" else reduction.reduce(SUM, x.tensor, axes, keep)
        )
    factor = Multiplier.of(float(x.info.scale) / float(call.result.scale))
    if call.kind == "MEAN":
        factor = _divided(factor, scalar.product(x.tensor.shape[axis] for axis in axes))
    sums = reduction.reduce(SUM, centered(x), axes, keep)
    return elementwise(lambda total: from_steps(rescaled(total, factor), call.result), sums)


def _divided(factor: Multiplier, count: Size) -> Multiplier:
    """The mantissa is first raised by as many bits as the division will take from it."""
    divisor = scalar.maximum(scalar.cast(count, INT32), 1)
    bits = scalar.minimum(bit_length(divisor) - 1, MANTISSA_BITS + factor.exponent)
    mantissa = (scalar.cast(factor.mantissa, INT64) << scalar.cast(bits, INT64)) / scalar.cast(divisor, INT64)
    return Multiplier(scalar.cast(mantissa, INT32), factor.exponent - bits)


@handles("ARG_MAX", "ARG_MIN")
def arg_extremum(call: TfliteCall) -> Tensor:
    call.redundant("output_type")
    reducer = MAXIMUM if call.kind == "ARG_MAX" else MINIMUM
    return cast(reduction.arg_extremum(reducer, call[0], call.integer(1)), call.result.dtype)


@handles("CUMSUM")
def running_sum(call: TfliteCall) -> Tensor:
    return cumulative(SUM, call[0], call.integer(1), call.option("exclusive", False), call.option("reverse", False))


@handles("SEGMENT_SUM")
def segment_sum(call: TfliteCall) -> Tensor:
    return segments.reduce_segments(SUM, call[0], call[1], segments.sorted_segment_count(call[1]))


@handles(*_SEGMENT_REDUCERS)
def unsorted_segments(call: TfliteCall) -> Tensor:
    x, reducer = call[0], _SEGMENT_REDUCERS[call.kind]
    initial: Expr | None = None
    if x.dtype.is_float and reducer in (MINIMUM, MAXIMUM):  # an empty segment is finite
        largest = float(ml_dtypes.finfo(x.dtype.numpy).max)  # type: ignore[no-untyped-call]
        initial = scalar.const(largest if reducer is MINIMUM else -largest, x.dtype)
    return segments.reduce_segments(reducer, x, call[1], call.size(2), initial)
