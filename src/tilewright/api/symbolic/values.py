"""Users' expressions.

An index or size behaves as a Python int does: it takes the type of the value beside it. Other types never mix.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewright.api.public_names import known_as
from tilewright.api.symbolic.build_context import BuildContext, building
from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import builder, expr, graph, scalar
from tilewright.ir.dtypes import BOOL, BY_NAME, FLOAT32, INDEX, INT64, DType

MAX_DEPTH = 128  # the compiler recurses on expressions


def _operator(
    function: Callable[..., expr.Expr], reflected: bool = False
) -> Callable[[SymbolicExpr, Value], SymbolicExpr]:
    def apply(a: SymbolicExpr, b: Value) -> SymbolicExpr:
        if isinstance(b, Symbolic) and not isinstance(b, SymbolicExpr) and is_size(a._ir):
            return NotImplemented  # a tensor knows how to combine with a size
        return combine(function, b, a) if reflected else combine(function, a, b)

    return apply


def _divide(a: expr.Expr, b: expr.Expr) -> expr.Expr:
    if INDEX in (a.dtype, b.dtype):
        return scalar.cast(a, FLOAT32) / scalar.cast(b, FLOAT32)
    if not a.dtype.is_float:
        raise TypeError(f"/ takes floats, not {a.dtype}: use // or te.cast")
    return a / b


def _power(a: expr.Expr, b: expr.Expr) -> expr.Expr:
    if a.dtype.is_float:
        return scalar.power(a, b)
    if not (b.is_const and 0 <= b.value < 64):
        raise TypeError(f"the power of an integer must be a number from 0 to 63, but is {b}")
    return math.prod([a] * b.value, start=scalar.const(1, a.dtype))


def _floored(a: expr.Expr, b: expr.Expr, *, remainder: bool) -> expr.Expr:
    """Returns `a // b` or `a % b` as Python has them. The IR's own division of integers rounds toward zero."""
    if not a.dtype.is_integer:
        raise TypeError(f"// and % take integers, not {a.dtype}")
    if a.dtype is INDEX and (b.lo > 0 or (is_size(b) and not b.is_const)):
        builder.require(b > 0, "a size that divides must be positive, but is {}", b)
        return a % b if remainder else a // b
    if a.dtype is INDEX:
        a, b = scalar.cast(a, INT64), scalar.cast(b, INT64)
    rest = scalar.rem(a, b)
    was_rounded_up = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    result = scalar.where(was_rounded_up, rest + b, rest) if remainder else a / b - scalar.cast(was_rounded_up, a.dtype)
    return scalar.where(scalar.eq(b, 0), scalar.fail("integer division by zero", a.dtype), result)


def _shift(op: str, a: expr.Expr, b: expr.Expr) -> expr.Expr:
    if a.dtype is INDEX:
        a, b = scalar.cast(a, INT64), scalar.cast(b, INT64)
    return scalar.binary(op, a, b)


_left_shift, _right_shift = (functools.partial(_shift, op) for op in ("shl", "shr"))
_quotient = functools.partial(_floored, remainder=False)
_remainder = functools.partial(_floored, remainder=True)
_and, _or, _xor = (functools.partial(scalar.bitwise, op) for op in ("and", "or", "xor"))


class Symbolic:
    """What a user builds a graph from: an expression or a tensor."""

    __slots__ = ("_contexts",)
    __array_ufunc__ = None  # makes `array * symbolic` come here

    _contexts: frozenset[BuildContext]


@known_as("Expr")
class SymbolicExpr(Symbolic):
    """A formula for one value: an element, an index or a size.

    Python's arithmetic, ordering, bitwise and shift operators build larger formulas. Use `te.equal` for `==`, and
    `te.where` for `if`.

    Example:
        >>> x = te.placeholder((4,), name="x")
        >>> (x[0] * 2 > x[1]).dtype
        dtype('bool')
    """

    __slots__ = ("_ir",)

    def __init__(self, ir: expr.Expr, contexts: Iterable[BuildContext] = ()) -> None:
        if ir.depth > MAX_DEPTH:
            raise UnsupportedError(
                f"an expression is more than {MAX_DEPTH} operations deep: use a reduction, or several computes"
            )
        if any(2**63 <= abs(bound) < math.inf for bound in (ir.lo, ir.hi)):
            raise ModelError(f"the index {ir} overflows 64 bits")
        self._ir, self._contexts = ir, frozenset(contexts)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the value, as NumPy has it."""
        return self._ir.dtype.numpy

    def __repr__(self) -> str:
        return repr(self._ir)

    def __bool__(self) -> bool:
        if not self._ir.is_const:
            raise ModelError(
                f"the truth of {self} is known only at run time: use te.where for `if`, "
                "& | ~ for `and`, `or` and `not`, and te.maximum and te.minimum for `max` and `min`"
            )
        return bool(self._ir.value)

    def __eq__(self, other: object) -> bool:
        """Only for sizes that are surely equal or surely not, so that shapes compare."""
        if not isinstance(other, SymbolicExpr | int | float | np.number):
            return NotImplemented
        a, b = _unified([self, other])
        if not (is_size(a) and is_size(b) and scalar.eq(a, b).is_const):
            raise ModelError("== and != do not compare values: use te.equal(a, b), or ~te.equal(a, b)")
        return a is b

    def __hash__(self) -> int:
        return hash(self._ir)

    __add__, __radd__ = _operator(scalar.add), _operator(scalar.add, reflected=True)
    __sub__, __rsub__ = _operator(scalar.sub), _operator(scalar.sub, reflected=True)
    __mul__, __rmul__ = _operator(scalar.mul), _operator(scalar.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(_divide), _operator(_divide, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(_quotient), _operator(_quotient, reflected=True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, reflected=True)
    __pow__, __rpow__ = _operator(_power), _operator(_power, reflected=True)
    __lshift__, __rlshift__ = _operator(_left_shift), _operator(_left_shift, reflected=True)
    __rshift__, __rrshift__ = _operator(_right_shift), _operator(_right_shift, reflected=True)
    __lt__, __gt__ = _operator(scalar.lt), _operator(scalar.lt, reflected=True)
    __le__, __ge__ = _operator(scalar.le), _operator(scalar.le, reflected=True)
    __and__ = __rand__ = _operator(_and)
    __or__ = __ror__ = _operator(_or)
    __xor__ = __rxor__ = _operator(_xor)

    def __neg__(self) -> SymbolicExpr:
        return combine(scalar.neg, self)

    def __abs__(self) -> SymbolicExpr:
        return combine(scalar.absolute, self)

    def __invert__(self) -> SymbolicExpr:
        return combine(scalar.invert, self)


Value: TypeAlias = SymbolicExpr | int | float | bool | np.number[Any] | np.bool_
Size: TypeAlias = int | str | SymbolicExpr


def combine(function: Callable[..., expr.Expr], *values: Value) -> SymbolicExpr:
    """Brings some values to one type, and applies a function of the IR's expressions to them."""
    try:
        with building(graph.Origin("", "expression"), contexts_of(values)) as context:
            result = function(*_unified(values))
    except TypeError as error:
        raise ModelError(str(error)) from None
    return SymbolicExpr(result, [context] if context.effects else context.parents)


def lifted(value: object, dtype: DType | None = None) -> expr.Expr:
    """Returns a user's value as an expression of the IR. A plain number takes `dtype`, if there is one."""
    if isinstance(value, SymbolicExpr):
        return value._ir
    if isinstance(value, Symbolic):
        raise ModelError(f"{value} is a whole tensor: index it for an element, or use tilewright.ops")
    if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
        raise ModelError(f"a number or an expression is expected, not {type(value).__name__}")
    number = value.item() if isinstance(value, np.generic) else value
    dtype = dtype or (BOOL if isinstance(number, bool) else INDEX if isinstance(number, int) else FLOAT32)
    if not dtype.is_float and not (dtype.lowest <= number <= dtype.highest and number == int(number)):
        raise ModelError(f"{number} is not a value of {dtype}")
    return scalar.const(number, dtype)


def contexts_of(values: Iterable[object]) -> set[BuildContext]:
    return {context for value in values if isinstance(value, Symbolic) for context in value._contexts}


def is_size(e: expr.Expr) -> bool:
    return e.dtype is INDEX and not any(part.op in ("var", "load", "fail", "reduce") for part in expr.walk(e))


def size_of(size: object) -> expr.Size:
    if isinstance(size, str) and size and not size.startswith("?"):  # which starts the compiler's own names
        return expr.symbol(size)
    if isinstance(size, int | np.integer) or (isinstance(size, SymbolicExpr) and is_size(size._ir)):
        return expr.as_size(lifted(size, INDEX))
    raise ModelError(f"a size must be a whole number, a name or a formula of sizes, but is {size!r}")


def listed(values: Any) -> list[Any]:
    """Returns the items of a tuple, a list or a range, or else a list of the one value."""
    return list(values) if isinstance(values, tuple | list | range) else [values]


def element_type(dtype: DTypeLike) -> DType:
    try:
        found = BY_NAME.get(np.dtype(dtype).name)
    except (TypeError, ValueError):
        found = None
    if found is None or dtype is None:
        raise ModelError(f"{dtype!r} is not an element type, such as 'float32', 'int64' or 'bool'")
    return found


def _unified(values: Sequence[Value]) -> list[expr.Expr]:
    types = list(dict.fromkeys(v._ir.dtype for v in values if isinstance(v, SymbolicExpr)))
    firm = [dtype for dtype in types if dtype is not INDEX]
    if len(firm) > 1 or (firm and INDEX in types and not firm[0].is_float and firm[0].bits < 32):
        raise ModelError(f"the operands must have one type, but are {types[0]} and {types[1]}: use te.cast")
    is_real = any(isinstance(value, float | np.floating) for value in values)
    dtype = firm[0] if firm else FLOAT32 if is_real else INDEX if types else lifted(values[0]).dtype
    return [scalar.cast(lifted(value, dtype), dtype) for value in values]
