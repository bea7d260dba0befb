"""Constants, shapes, and tensors made from a few numbers."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tensorflow.values import COMPLEX_PARTS, flattened, zeros
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute, constant, literal
from tilewright.ir.dtypes import INDEX, INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import creation
from tilewright.operators.arithmetic import unfused
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.views import reshape


@handles("Const")
def const(call: TfCall) -> Tensor | Complex:
    value = call.attribute("value")
    if call.attribute("dtype") in COMPLEX_PARTS:
        return Complex(constant(value.real.copy()), constant(value.imag.copy()))
    call.dtype("dtype")
    return call.context.stored(value)


@handles("Shape", "ShapeN")
def shape(call: TfCall) -> list[Tensor]:
    return [literal(flattened([value])[0].shape, dtype=call.dtype("out_type")) for value in call.inputs]


@handles("Size")
def size(call: TfCall) -> Tensor:
    return literal([flattened(call.inputs)[0].size], (), call.dtype("out_type"))


@handles("Rank")
def rank(call: TfCall) -> Tensor:
    return literal([flattened(call.inputs)[0].rank], (), INT32)


@handles("BroadcastArgs")
def broadcast_shape(call: TfCall) -> Tensor:
    return literal(broadcast_shapes(call.sizes(0), call.sizes(1)), dtype=call[0].dtype)


@handles("Fill")
def fill(call: TfCall) -> Tensor:
    value = reshape(call[1], ())
    return compute(call.sizes(0), lambda *_: value[()])


@handles("Empty")
def empty(call: TfCall) -> Tensor:
    call.ignore("init")  # zeros serve either way
    return zeros(call.sizes(0), call.dtype("dtype"))


@handles("ZerosLike", "OnesLike")
def filled_like(call: TfCall) -> Tensor:
    return creation.full(call[0].shape, scalar.const(call.operator == "OnesLike", call[0].dtype))


@handles("Range")
def range_(call: TfCall) -> Tensor:
    start, stop, step = (call.scalar(position) for position in range(3))
    if start.dtype.is_integer:
        start, stop, step = (scalar.cast(exact(e), INT64) for e in (start, stop, step))
        return cast(creation.arange(start, stop, step), call[0].dtype)
    count = range_length(start, stop, step)
    return compute([bind_size(count)], lambda i: start + unfused(scalar.cast(i, step.dtype) * step))


def range_length(start: Expr, stop: Expr, step: Expr) -> Expr:
    """Floats are divided in their own type, so that there are three values from 0 up to 0.3 in steps of 0.1."""
    if start.dtype.is_float:
        count = scalar.cast(scalar.clamp(scalar.ceil((stop - start) / step), 0, float(MAX_ELEMENTS)), INDEX)
    else:
        start, stop, step = (scalar.cast(e, INDEX) for e in (start, stop, step))
        distance = scalar.maximum(scalar.where(step > 0, stop - start, start - stop), 0)
        count = scalar.ceildiv(distance, scalar.maximum(scalar.absolute(step), 1))
    return scalar.where(scalar.eq(step, 0), scalar.fail("the step of a range cannot be 0", INDEX), count)


@handles("LinSpace")
def evenly_spaced(call: TfCall) -> Tensor:
    start, stop, count = call.scalar(0), call.scalar(1), call.size(2)
    step = (stop - start) / scalar.cast(scalar.maximum(count - 1, 1), start.dtype)

    def element(i: Expr) -> Expr:
        return scalar.where(scalar.eq(i, count - 1) & (i > 0), stop, start + scalar.cast(i, step.dtype) * step)

    return compute([count], element)


@handles("OneHot")
def one_hot(call: TfCall) -> Tensor:
    depth = call.size(1)
    # A negative index marks nothing, as does one past the end.
    indices = elementwise(lambda i: scalar.where(i < 0, scalar.cast(depth, INT64), i), cast(call[0], INT64))
    return creation.one_hot(indices, depth, call.attribute("axis"), off=call.scalar(3), on=call.scalar(2))
