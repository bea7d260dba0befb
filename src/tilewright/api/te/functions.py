"""Functions of single values."""

from __future__ import annotations

import functools
from collections.abc import Callable

from numpy.typing import DTypeLike

from tilewright.api.symbolic.ranges import only_if
from tilewright.api.symbolic.values import SymbolicExpr, Value, combine, contexts_of, element_type, lifted
from tilewright.errors import ModelError
from tilewright.ir import expr, scalar
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX
from tilewright.operators import activations


def where(condition: Value, then: Value, otherwise: Value) -> SymbolicExpr:
    """One of two values. The other is not evaluated, so it may read out of range."""
    test = lifted(condition)
    if test.dtype is not BOOL:
        raise ModelError(f"the condition of te.where must be bool, not {test.dtype}")
    chosen = combine(lambda a, b: scalar.where(test, only_if(test, a), only_if(~test, b)), then, otherwise)
    return SymbolicExpr(lifted(chosen), contexts_of([condition, chosen]))


def cast(x: Value, dtype: DTypeLike) -> SymbolicExpr:
    """`x` as another type. A float becomes an integer by dropping its fraction."""
    wanted = element_type(dtype)
    return SymbolicExpr(scalar.cast(lifted(x, wanted if wanted.is_float else None), wanted), contexts_of([x]))


def equal(a: Value, b: Value) -> SymbolicExpr:
    return combine(scalar.eq, a, b)


def isnan(x: Value) -> SymbolicExpr:
    return combine(scalar.is_nan, x)


def maximum(a: Value, b: Value) -> SymbolicExpr:
    return combine(scalar.maximum, a, b)


def minimum(a: Value, b: Value) -> SymbolicExpr:
    return combine(scalar.minimum, a, b)


def abs(x: Value) -> SymbolicExpr:
    return combine(scalar.absolute, x)


def power(base: Value, exponent: Value) -> SymbolicExpr:
    return combine(lambda a, b: lifted(SymbolicExpr(a) ** SymbolicExpr(b)), base, exponent)


def _of_a_float(function: Callable[[expr.Expr], expr.Expr]) -> Callable[[Value], SymbolicExpr]:
    return lambda x: combine(lambda v: function(scalar.cast(v, FLOAT32) if v.dtype is INDEX else v), x)


exp = _of_a_float(scalar.exp)
log = _of_a_float(scalar.log)
sqrt = _of_a_float(scalar.sqrt)
tanh = _of_a_float(scalar.tanh)
erf = _of_a_float(scalar.erf)
sigmoid = _of_a_float(activations.sigmoid)
sin = _of_a_float(functools.partial(scalar.unary, "sin"))
cos = _of_a_float(functools.partial(scalar.unary, "cos"))
floor = _of_a_float(scalar.floor)
ceil = _of_a_float(scalar.ceil)
round = _of_a_float(scalar.round_even)
