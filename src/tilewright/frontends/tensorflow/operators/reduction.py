"""Reductions along axes, and running ones."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.operators import cumulative, reduction
from tilewright.operators.elementwise import cast, elementwise

_REDUCERS = {"Sum": SUM, "Prod": PRODUCT, "Max": MAXIMUM, "Min": MINIMUM, "Any": MAXIMUM, "All": MINIMUM}


@handles(*_REDUCERS)
def reduce(call: TfCall) -> Tensor:
    return reduction.reduce(_REDUCERS[call.operator], call[0], call.integers(1), call.attribute("keep_dims"))


@handles("Mean")
def mean(call: TfCall) -> Tensor:
    return reduction.mean(call[0], call.integers(1), call.attribute("keep_dims"))


@handles("EuclideanNorm")
def norm(call: TfCall) -> Tensor:
    return reduction.l2_norm(call[0], call.integers(1), call.attribute("keep_dims"))


@handles("ArgMax", "ArgMin")
def position_of_extremum(call: TfCall) -> Tensor:
    reducer = MAXIMUM if call.operator == "ArgMax" else MINIMUM
    return cast(first_extremum(reducer, call[0], call.integer(1)), call.dtype("output_type"))


def first_extremum(reducer: Reducer, x: Tensor, axis: int) -> Tensor:
    """In TensorFlow, NaN loses to every number."""
    if x.dtype.is_float:
        x = elementwise(lambda v: scalar.where(scalar.is_nan(v), reducer.identity(v.dtype), v), x)
    return reduction.arg_extremum(reducer, x, axis)


@handles("Cumsum", "Cumprod")
def running(call: TfCall) -> Tensor:
    reducer = SUM if call.operator == "Cumsum" else PRODUCT
    return cumulative.cumulative(
        reducer, call[0], call.integer(1), call.attribute("exclusive"), call.attribute("reverse")
    )
