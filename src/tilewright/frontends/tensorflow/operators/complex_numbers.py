"""Complex numbers, as a tensor of real parts and one of imaginary parts."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.tensorflow.call import TfCall, handles, handles_complex
from tilewright.frontends.tensorflow.values import COMPLEX_PARTS, TfValue, flattened
from tilewright.ir.graph import Tensor
from tilewright.operators import complex_numbers
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.elementwise import cast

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
    return complex_numbers.from_parts(call[0], call[1])


@handles_complex("Real", "Imag", "Angle", "ComplexAbs")
def to_real(call: TfCall) -> Tensor:
    z, dtype = complex_input(call, 0), call.dtype("Tout")
    if call.operator in ("Real", "Imag"):
        return cast(z.real if call.operator == "Real" else z.imaginary, dtype)
    return cast(complex_numbers.phase(z) if call.operator == "Angle" else complex_numbers.magnitude(z), dtype)


@handles_complex("Conj")
def conjugate(call: TfCall) -> Complex:
    return complex_numbers.conjugate(complex_input(call, 0))


@handles_complex("Cast")
def convert(call: TfCall) -> TfValue:
    call.choice("Truncate", [False])
    z = complex_input(call, 0)
    if (part_type := COMPLEX_PARTS.get(call.attribute("DstT"))) is not None:
        return Complex(cast(z.real, part_type), cast(z.imaginary, part_type))
    return cast(z.real, call.dtype("DstT"))


@handles_complex("Mul")
def multiply(call: TfCall) -> Complex:
    return complex_numbers.multiply(complex_input(call, 0), complex_input(call, 1))


@handles_complex("RealDiv")
def divide(call: TfCall) -> Complex:
    return complex_numbers.divide(complex_input(call, 0), complex_input(call, 1))


@handles_complex("Exp")
def exponential(call: TfCall) -> Complex:
    return complex_numbers.exponential(complex_input(call, 0))
