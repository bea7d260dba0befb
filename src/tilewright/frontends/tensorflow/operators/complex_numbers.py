"""Complex numbers, as a tensor of real parts and one of imaginary parts."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.tensorflow.call import TfCall, handles, handles_complex
from tilewright.frontends.tensorflow.values import COMPLEX_PARTS, Complex, TfValue, flattened
from tilewright.ir import scalar
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import atan2, is_finite
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.views import expand

# These only move elements or add them, so they treat the two parts alike.
_LINEAR = (
    *("Reshape", "Squeeze", "ExpandDims", "Transpose", "BroadcastTo", "ConcatV2", "Pack", "Unpack", "Split", "SplitV"),
    *("Slice", "StridedSlice", "ReverseV2", "Pad", "PadV2", "Tile", "Roll", "GatherV2", "Fill", "ZerosLike"),
    *("SelectV2", "EnsureShape", "AddV2", "Sub", "Neg", "Sum", "Mean"),
)


def complex_input(call: TfCall, position: int) -> Complex:
    if not isinstance(value := call.value(position), Complex):
        raise ModelError(f"input {position} must be complex")
    return value


@handles_complex(*_LINEAR)
def on_each_part(call: TfCall) -> list[TfValue]:
    call.ignore(*call.node.attributes)  # as the operator's own handler refuses those that it does not know
    reals = [value.real if isinstance(value, Complex) else value for value in call.inputs]
    imaginaries = [value.imaginary if isinstance(value, Complex) else value for value in call.inputs]
    parts = (flattened(call.context.translate(call.node, inputs)) for inputs in (reals, imaginaries))
    return list(map(Complex, *parts))


@handles("Complex")
def from_parts(call: TfCall) -> Complex:
    call.choice("Tout", COMPLEX_PARTS)
    shape = broadcast_shapes(call[0].shape, call[1].shape)
    return Complex(expand(call[0], shape), expand(call[1], shape))


@handles_complex("Real", "Imag", "Angle", "ComplexAbs")
def to_real(call: TfCall) -> Tensor:
    z, dtype = complex_input(call, 0), call.dtype("Tout")
    if call.operator in ("Real", "Imag"):
        return cast(z.real if call.operator == "Real" else z.imaginary, dtype)
    return cast(elementwise(atan2 if call.operator == "Angle" else _hypotenuse, z.imaginary, z.real), dtype)


def _hypotenuse(a: Expr, b: Expr) -> Expr:
    """The sides are scaled by the longer, so that no square leaves the range."""
    longer = scalar.maximum(scalar.absolute(a), scalar.absolute(b))
    scale = scalar.where((longer > 0) & is_finite(longer), longer, 1)
    return scalar.sqrt((a / scale) * (a / scale) + (b / scale) * (b / scale)) * scale


@handles_complex("Conj")
def conjugate(call: TfCall) -> Complex:
    z = complex_input(call, 0)
    return Complex(z.real, elementwise(scalar.neg, z.imaginary))


@handles_complex("Cast")
def convert(call: TfCall) -> TfValue:
    call.choice("Truncate", [False])
    z = complex_input(call, 0)
    if (part_type := COMPLEX_PARTS.get(call.attribute("DstT"))) is not None:
        return Complex(cast(z.real, part_type), cast(z.imaginary, part_type))
    return cast(z.real, call.dtype("DstT"))


@handles_complex("Mul")
def multiply(call: TfCall) -> Complex:
    parts = flattened(complex_input(call, position) for position in range(2))
    return Complex(
        elementwise(lambda a, b, c, d: a * c - b * d, *parts), elementwise(lambda a, b, c, d: a * d + b * c, *parts)
    )


@handles_complex("RealDiv")
def divide(call: TfCall) -> Complex:
    def part_along(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
        """Returns the real part of (a + bi) / (c + di)."""
        length = _hypotenuse(c, d)
        return (a * (c / length) + b * (d / length)) / length

    parts = flattened(complex_input(call, position) for position in range(2))
    return Complex(elementwise(part_along, *parts), elementwise(lambda a, b, c, d: part_along(b, -a, c, d), *parts))


@handles_complex("Exp")
def exponential(call: TfCall) -> Complex:
    z = complex_input(call, 0)
    return Complex(
        elementwise(lambda a, b: scalar.exp(a) * scalar.unary("cos", b), z.real, z.imaginary),
        elementwise(lambda a, b: scalar.exp(a) * scalar.unary("sin", b), z.real, z.imaginary),
    )
