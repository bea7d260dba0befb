"""Arithmetic, comparisons and casts. A comparison gives 0 or 1 in the type of its operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.dtypes import BOOL, FLOAT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations, arithmetic
from tilewright.operators.elementwise import as_real, cast, elementwise, fold, unless_zero
from tilewright.operators.sizes import require_shape
from tilewright.operators.views import unsqueeze

_Binary = Callable[[Expr, Expr], Expr]


def _test(holds: _Binary) -> _Binary:
    return lambda a, b: scalar.cast(holds(a, b), a.dtype)


def _logical(combine: _Binary) -> _Binary:
    return _test(lambda a, b: combine(scalar.cast(a, BOOL), scalar.cast(b, BOOL)))


def _rounded_away_from_zero(x: Expr) -> Expr:
    whole = arithmetic.truncate(x)
    return scalar.where(scalar.absolute(x - whole) >= 0.5, whole + arithmetic.sign(x), whole)


# By the name after "broadcast_": the function and its other names. The first of those is the stem for a scalar.
_FAMILIES: dict[str, tuple[_Binary, str]] = {
    "add": (scalar.add, "_plus _Plus _add elemwise_add broadcast_plus"),
    "sub": (scalar.sub, "_minus _Minus _sub elemwise_sub broadcast_minus"),
    "mul": (scalar.mul, "_mul _Mul elemwise_mul"),
    "div": (lambda a, b: unless_zero(b, a / b), "_div _Div elemwise_div"),
    "mod": (lambda a, b: scalar.where(scalar.eq(b, 0), 0, arithmetic.modulo(a, b)), "_mod _Mod"),
    "power": (arithmetic.power, "_power _Power"),
    "maximum": (scalar.maximum, "_maximum _Maximum"),
    "minimum": (scalar.minimum, "_minimum _Minimum"),
    "hypot": (lambda a, b: scalar.sqrt(a * a + b * b), "_hypot _Hypot"),
    "equal": (_test(scalar.eq), "_equal _Equal"),
    "not_equal": (_test(scalar.ne), "_not_equal _Not_Equal"),
    "greater": (_test(operator.gt), "_greater _Greater"),
    "greater_equal": (_test(operator.ge), "_greater_equal _Greater_Equal"),
    "lesser": (_test(operator.lt), "_lesser _Lesser"),
    "lesser_equal": (_test(operator.le), "_lesser_equal _Lesser_Equal"),
    "logical_and": (_logical(operator.and_), "_logical_and _Logical_And"),
    "logical_or": (_logical(operator.or_), "_logical_or _Logical_Or"),
    "logical_xor": (_logical(operator.xor), "_logical_xor _Logical_Xor"),
}


def _scalar_spellings(stem: str) -> tuple[str, str]:
    """As in _plus_scalar, and the older _PlusScalar."""
    reverse, rest = ("R", stem[2:]) if stem.startswith("_r") else ("", stem)
    return f"{stem}_scalar", f"_{reverse}{rest.title().replace('_', '')}Scalar"


_BINARY = {name: f for family, (f, others) in _FAMILIES.items() for name in (f"broadcast_{family}", *others.split())}
_SCALAR_LAST = {name: f for f, others in _FAMILIES.values() for name in _scalar_spellings(others.split()[0])}
_SCALAR_FIRST = {
    name: _BINARY[f"_{stem}"] for stem in ("minus", "div", "mod", "power") for name in _scalar_spellings(f"_r{stem}")
}
_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "negative": scalar.neg,
    "abs": scalar.absolute,
    "square": lambda x: x * x,
    "relu": activations.relu,
    "sign": arithmetic.sign_or_zero,
    "logical_not": lambda x: scalar.cast(scalar.eq(x, 0), x.dtype),
}
_PRIMITIVES = """
    exp expm1 log log1p sqrt erf floor ceil sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh
"""
_REAL: dict[str, Callable[[Expr], Expr]] = {
    **{name: functools.partial(scalar.unary, name.replace("arc", "a")) for name in _PRIMITIVES.split()},
    "log2": arithmetic.log2,
    "log10": arithmetic.log10,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": arithmetic.inverse_root,
    "cbrt": arithmetic.cube_root,
    "rcbrt": lambda x: 1 / arithmetic.cube_root(x),
    "degrees": lambda x: x * math.degrees(1),
    "radians": lambda x: x * math.radians(1),
    "trunc": arithmetic.truncate,
    "fix": arithmetic.truncate,
    "round": _rounded_away_from_zero,
    "rint": lambda x: scalar.where(x - scalar.floor(x) <= 0.5, scalar.floor(x), scalar.ceil(x)),  # halves go down
    "sigmoid": activations.sigmoid,
    "softsign": activations.softsign,
}


@handles(*_BINARY)
def binary(call: MxnetCall) -> Tensor:
    return elementwise(_BINARY[call.operator], call[0], call[1])


@handles(*_SCALAR_LAST, *_SCALAR_FIRST)
def with_scalar(call: MxnetCall) -> Tensor:
    number = scalar.const(call.real("scalar"), call[0].dtype)
    if call.operator in _SCALAR_FIRST:
        return elementwise(lambda v: _SCALAR_FIRST[call.operator](number, v), call[0])
    return elementwise(lambda v: _SCALAR_LAST[call.operator](v, number), call[0])


@handles(*_UNARY)
def unary(call: MxnetCall) -> Tensor:
    return elementwise(_UNARY[call.operator], call[0])


@handles(*_REAL)
def real_function(call: MxnetCall) -> Tensor:
    return as_real(lambda x: elementwise(_REAL[call.operator], x), call[0])


@handles("add_n", "ElementWiseSum")
def add_n(call: MxnetCall) -> Tensor:
    return fold(scalar.add, call.inputs)


@handles("clip")
def clip(call: MxnetCall) -> Tensor:
    lowest, highest = (scalar.const(call.real(name), call[0].dtype) for name in ("a_min", "a_max"))
    return elementwise(lambda v: scalar.clamp(v, lowest, highest), call[0])


@handles("where")
def where(call: MxnetCall) -> Tensor:
    condition, then = cast(call[0], BOOL), call[1]
    if condition.rank == 1:  # which picks whole rows
        require_shape(condition, then.shape[:1], "the condition")
        condition = unsqueeze(condition, range(1, then.rank))
    return elementwise(scalar.where, condition, then, call[2])


@handles("Cast", "cast")
def convert(call: MxnetCall) -> Tensor:
    return cast(call[0], call.dtype("dtype"))


@handles("amp_cast")
def mixed_precision_cast(call: MxnetCall) -> Tensor:
    dtype = call.dtype("dtype")
    return cast(call[0], dtype) if call[0].dtype.is_float else call[0]


@handles("amp_multicast")
def cast_to_common_type(call: MxnetCall) -> list[Tensor]:
    call.ignore("num_outputs")
    pick = min if call.flag("cast_narrow") else max
    common = pick((x.dtype for x in call.inputs if x.dtype.is_float), key=lambda dtype: dtype.bits, default=FLOAT32)
    return [cast(x, common) if x.dtype.is_float else x for x in call.inputs]
