"""Tensors made from attributes and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, literal, require
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.operators import creation
from tilewright.operators.sizes import normalize_axis

_FILLS = {"_zeros": 0, "_zeros_without_dtype": 0, "_ones": 1, "zeros_like": 0, "ones_like": 1}


@handles("_zeros", "_zeros_without_dtype", "_ones", "_full")
def full(call: MxnetCall) -> Tensor:
    """A size left to be inferred, such as the batch of a recurrent layer's first state, is 1 and so broadcasts."""
    unknown = -1 if call.numpy_shapes else 0
    shape = [1 if size == unknown else size for size in call.integers("shape", ())]
    value = call.real("value") if call.operator == "_full" else _FILLS[call.operator]
    return creation.full(shape, scalar.const(value, call.dtype("dtype", FLOAT32)))


@handles("zeros_like", "ones_like")
def full_like(call: MxnetCall) -> Tensor:
    return creation.full(call[0].shape, scalar.const(_FILLS[call.operator], call[0].dtype))


@handles("_eye")
def eye(call: MxnetCall) -> Tensor:
    rows = call.integer("N")
    return creation.eye(rows, call.integer("M", 0) or rows, call.integer("k", 0), call.dtype("dtype", FLOAT32))


@handles("_arange")
def arange(call: MxnetCall) -> Tensor:
    call.refuse("infer_range")
    start, stop = call.real("start"), call.real("stop", math.nan)
    start, stop = (0, start) if math.isnan(stop) else (start, stop)
    count = max(math.ceil((stop - start) / call.real("step", 1)), 0)
    return _counted(call, start, [count * call.integer("repeat", 1)], call.dtype("dtype", FLOAT32))


@handles("_contrib_arange_like")
def arange_like(call: MxnetCall) -> Tensor:
    x, axis = call[0], call.optional_integer("axis")
    shape = x.shape if axis is None else [x.shape[normalize_axis(axis, x.rank)]]
    return _counted(call, call.real("start", 0), shape, x.dtype)


@handles("shape_array")
def shape_array(call: MxnetCall) -> Tensor:
    return literal(call[0].shape)


@handles("size_array")
def size_array(call: MxnetCall) -> Tensor:
    return literal([call[0].size])


def _counted(call: MxnetCall, start: float, shape: Sequence[Size], dtype: DType) -> Tensor:
    repeat = call.integer("repeat", 1)
    require(repeat > 0, "repeat must be positive, but is {}", repeat)
    first, step = (
        scalar.cast(scalar.const(number, FLOAT64), dtype.working) for number in (start, call.real("step", 1))
    )

    def element(*i: Expr) -> Expr:
        return scalar.cast(first + scalar.cast(flatten(i, shape) // repeat, dtype.working) * step, dtype)

    return compute(shape, element)
