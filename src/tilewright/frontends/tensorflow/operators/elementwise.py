"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable

import numpy as np

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tensorflow.values import COMPLEX_PARTS, zeros
from tilewright.ir import scalar
from tilewright.ir.builder import compute, literal, rounding_as_written
from tilewright.ir.dtypes import BOOL, HALVES, STRING
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations, arithmetic, special, text
from tilewright.operators.complex_numbers import Complex
from tilewright.operators.conversion import reinterpret_parts
from tilewright.operators.elementwise import cast, elementwise, fold, onto, unless_zero, widened
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import unsqueeze


def _divide(a: Expr, b: Expr) -> Expr:
    return unless_zero(b, a / b)


def _shift_count(count: Expr) -> Expr:
    return scalar.clamp(count, 0, count.dtype.bits - 1)


def _rounding(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if x.dtype.is_float else x


_PRIMITIVES = (
    *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
# Each gives the type of its first operand.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(scalar.unary, name.lower()) for name in _PRIMITIVES},
    "Sub": scalar.sub,
    "Mul": scalar.mul,
    "Div": _divide,
    "RealDiv": _divide,
    "TruncateDiv": lambda a, b: arithmetic.truncate(a / b) if a.dtype.is_float else _divide(a, b),
    "Mod": arithmetic.remainder,
    "TruncateMod": arithmetic.remainder,
    "DivNoNan": lambda a, b: scalar.where(scalar.eq(b, 0), 0, a / b),
    "MulNoNan": lambda a, b: scalar.where(scalar.eq(b, 0), 0, a * b),
    "Xdivy": lambda a, b: scalar.where(scalar.eq(a, 0), 0, a / b),
    "Xlogy": lambda a, b: scalar.where(scalar.eq(a, 0), 0, a * scalar.log(b)),
    "Xlog1py": lambda a, b: scalar.where(scalar.eq(a, 0), 0, a * scalar.unary("log1p", b)),
    "Pow": arithmetic.power,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Reciprocal": lambda x: unless_zero(x, 1 / x),
    "Inv": lambda x: unless_zero(x, 1 / x),
    "Rsqrt": arithmetic.inverse_root,
    "Erfc": special.erfc,
    "Atan2": arithmetic.atan2,
    "Neg": scalar.neg,
    "Abs": scalar.absolute,
    "Sign": arithmetic.sign,
    "Floor": scalar.floor,
    "Ceil": scalar.ceil,
    "Round": _rounding(scalar.round_even),
    "Rint": scalar.round_even,
    "Minimum": scalar.minimum,
    "Maximum": scalar.maximum,
    "ClipByValue": lambda x, low, high: scalar.maximum(scalar.minimum(x, high), low),
    "Relu": activations.relu,
    "Relu6": lambda x: scalar.clamp(x, 0, 6),
    "Elu": activations.elu,
    "Selu": activations.selu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": scalar.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Invert": scalar.invert,
    "LeftShift": lambda x, count: x << _shift_count(count),
    "RightShift": lambda x, count: x >> _shift_count(count),
}
_TESTS: dict[str, Callable[..., Expr]] = {
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "IsNan": scalar.is_nan,
    "IsInf": arithmetic.is_infinite,
    "IsFinite": arithmetic.is_finite,
}


@handles(*_FORMULAS)
def formula(call: TfCall) -> Tensor:
    return widened(_FORMULAS[call.operator], *call.tensors)


@handles(*_TESTS)
def test(call: TfCall) -> Tensor:
    return elementwise(_TESTS[call.operator], *call.tensors)


@handles("Add", "AddV2")
def add(call: TfCall) -> Tensor:
    return text.concatenate(call[0], call[1]) if call[0].dtype is STRING else elementwise(scalar.add, call[0], call[1])


@handles("AddN")
def add_all(call: TfCall) -> Tensor:
    for x in call.tensors:
        require_shape(x, call[0].shape, "a term")
    return fold(scalar.add, call.tensors)


@handles("BiasAdd", "BiasAddV1")
def add_bias(call: TfCall) -> Tensor:
    x, bias = call.tensors
    require_rank(x, "the data", 2)
    axis = 1 if call.choice("data_format", ("NHWC", "NCHW"), "NHWC") == "NCHW" else x.rank - 1
    require_shape(bias, [x.shape[axis]], "the bias")
    return compute(x.shape, lambda *i: x[i] + bias[i[axis]])


@handles("FloorDiv", "FloorMod")
def floored(call: TfCall) -> Tensor:
    a, b = call.tensors
    is_quotient = call.operator == "FloorDiv"
    if (sizes := _on_sizes(scalar.floordiv if is_quotient else scalar.mod, a, b)) is not None:
        return sizes
    if is_quotient and a.dtype.is_float:
        return elementwise(lambda x, y: scalar.floor(x / y), a, b)
    return widened(arithmetic.floor_divide if is_quotient else arithmetic.modulo, a, b)


def _on_sizes(function: Callable[[Expr, Expr], Expr], a: Tensor, b: Tensor) -> Tensor | None:
    """Divides sizes by positive numbers as indices, which keeps their formulas simple."""
    if not (a.contents and b.contents and a.dtype.is_signed and all(e.is_const and e.value > 0 for e in b.contents)):
        return None
    positions = np.broadcast(*(np.arange(int(x.size)).reshape(x.shape) for x in (a, b)))  # type: ignore[arg-type]
    found = [function(exact(a.contents[i]), exact(b.contents[j])) for i, j in positions]
    return literal(found, positions.shape, a.dtype)


@handles("Equal", "NotEqual")
def equality(call: TfCall) -> Tensor:
    a, b = call.tensors
    pairs = zip(reversed(a.shape), reversed(b.shape), strict=False)
    clashes = any(isinstance(m, int) and isinstance(n, int) and m != n and 1 not in (m, n) for m, n in pairs)
    if not call.attribute("incompatible_shape_error") and clashes:
        return literal([call.operator == "NotEqual"], (), BOOL)
    return elementwise(scalar.eq if call.operator == "Equal" else scalar.ne, a, b)


@handles("ApproximateEqual")
def nearly_equal(call: TfCall) -> Tensor:
    tolerance = call.attribute("tolerance")
    return elementwise(lambda a, b: scalar.absolute(a - b) < tolerance, call[0], call[1])


@handles("LeakyRelu")
def leaky_relu(call: TfCall) -> Tensor:
    return widened(functools.partial(activations.leaky_relu, alpha=call.attribute("alpha")), call[0])


@handles("SelectV2")
def select(call: TfCall) -> Tensor:
    return elementwise(scalar.where, *call.tensors)


@handles("Select")
def select_rows(call: TfCall) -> Tensor:
    """A vector of conditions chooses along the first axis."""
    condition, a, b = call.tensors
    require_shape(b, a.shape, "the second choice")
    if condition.rank == 1:
        condition = unsqueeze(condition, range(1, a.rank))
    return onto(lambda x, y, holds: scalar.where(holds, x, y), a, b, condition, what="the condition")


@handles("CheckNumerics")
def check_numerics(call: TfCall) -> Tensor:
    message = f"{call.attribute('message')}: a value is NaN or infinite"
    return elementwise(lambda x: scalar.where(arithmetic.is_finite(x), x, scalar.fail(message, x.dtype)), call[0])


@handles("Cast")
def convert(call: TfCall) -> Tensor | Complex:
    call.choice("Truncate", [False])
    if (part_type := COMPLEX_PARTS.get(call.attribute("DstT"))) is not None:
        return Complex(cast(call[0], part_type), zeros(call[0].shape, part_type))
    dtype = call.dtype("DstT")
    with rounding_as_written() if dtype in HALVES else contextlib.nullcontext():
        return cast(call[0], dtype)


@handles("Bitcast")
def reinterpret_bits(call: TfCall) -> Tensor:
    return reinterpret_parts(call[0], call.dtype("type"))
