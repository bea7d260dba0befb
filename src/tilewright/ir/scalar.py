"""Constructors of expressions. Each simplifies, but never so as to change a NaN, an infinity or a wrapped integer.

A Python number takes the type of the expression beside it; a lone int is an index. Arithmetic on a low-precision type
is done in its working type and rounded back. `operations.py` lists the operations that these build.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilewright.ir import polynomial, semantics
from tilewright.ir.dtypes import BOOL, FLOAT32, INDEX, INT16, INT32, INT64, DType, tuple_of
from tilewright.ir.expr import FAILURE, FALSE, TRUE, ZERO, Expr, Size, Value, as_size, index, intern
from tilewright.ir.intrinsics import Intrinsic


def const(value: Any, dtype: DType) -> Expr:
    if dtype.fields:
        values = value.item() if isinstance(value, np.void) else [value] * len(dtype.fields)
        return packed(list(map(const, values, dtype.fields)))
    if dtype is INDEX:
        return index(int(value))
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return intern("const", dtype, (), float(dtype.numpy.type(float(value))))
    if dtype is BOOL:
        return TRUE if value else FALSE
    lowest = int(dtype.lowest)
    return intern("const", dtype, (), (int(value) - lowest) % (1 << dtype.bits) + lowest)


def expression(value: Value, dtype: DType | None = None) -> Expr:
    """Returns `value` as an expression, which is of `dtype` if it is a plain number."""
    if isinstance(value, Expr):
        return value
    if dtype is None:
        dtype = _default_type(value)
    elif not dtype.is_float and isinstance(value, float | np.floating) and not float(value).is_integer():
        raise TypeError(f"{value} is not a value of {dtype}")
    return const(value, dtype)


def load(source: Any, indices: Sequence[Expr]) -> Expr:
    """Reads an element of a tensor or buffer. It must be in range, unless a `where` around it discards it."""
    return intern("load", source.dtype, tuple(indices), source)


def fail(message: str, dtype: DType) -> Expr:
    """Stops the run with an error, if a `where` selects it."""
    return intern("fail", dtype, (), message)


def parameter(number: int, dtype: DType) -> Expr:
    """Stands for an operand in a reducer's formula, or for the state in a scan's."""
    return intern("parameter", dtype, (), number)


def packed(values: Sequence[Expr]) -> Expr:
    """Returns several values as one, of a tuple type."""
    whole = values[0].args[0] if values[0].op == "field" else None
    if whole is not None and fields(whole) == list(values):
        return whole
    return intern("tuple", tuple_of(*(value.dtype for value in values)), tuple(values))


def field(x: Expr, position: int) -> Expr:
    """Returns one of the values of a tuple."""
    dtype = x.dtype.fields[position]
    match x.op:
        case "tuple":
            return x.args[position]
        case "select":
            return where(x.args[0], *(field(branch, position) for branch in x.args[1:]))
        case "choose":
            return choose(x.args[0], [field(option, position) for option in x.args[1:]])
        case "fail":
            return fail(x.value, dtype)
    return intern("field", dtype, (x,), position)


def fields(x: Expr) -> list[Expr]:
    return [field(x, position) for position in range(len(x.dtype.fields))]


def add(a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    if a.dtype is INDEX:
        return polynomial.add(a, b)
    if _adds_nothing(b):
        return a
    return b if _adds_nothing(a) else binary("add", a, b)


def sub(a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    if a.dtype is INDEX:
        return polynomial.add(a, b, -1)
    return a if _is(b, 0) and math.copysign(1, b.value) > 0 else binary("sub", a, b)


def mul(a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    if a.dtype is INDEX:
        return polynomial.multiply(a, b)
    if _is(b, 1):
        return a
    return b if _is(a, 1) else binary("mul", a, b)


def div(a: Value, b: Value) -> Expr:
    """Divides. A quotient of integers rounds toward zero."""
    a, b = _pair(a, b)
    if _is(b, 1):
        return a
    if a.dtype is INDEX and a.lo >= 0 and b.lo >= 0 and (b.lo > 0 or polynomial.exact_quotient(a, b) is not None):
        return polynomial.floordiv(a, b)
    if a.dtype.is_float and a.dtype.bits >= 32 and _has_exact_reciprocal(b):
        return mul(a, 1 / b.value)
    return binary("div", a, b)


def rem(a: Value, b: Value) -> Expr:
    """Returns the remainder of `div`, which has the sign of `a`."""
    a, b = _pair(a, b)
    return polynomial.mod(a, b) if a.dtype is INDEX and a.lo >= 0 and b.lo > 0 else binary("rem", a, b)


def floordiv(a: Size, d: Size) -> Expr:
    """Returns the quotient of two indices, rounded down. The divisor must be positive."""
    return polynomial.floordiv(_index_only(a), _index_only(d))


def ceildiv(a: Size, d: Size) -> Expr:
    return floordiv(index(a) + d - 1, d)


def mod(a: Size, d: Size) -> Expr:
    return polynomial.mod(_index_only(a), _index_only(d))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return as_size(total)


def power(a: Value, b: Value) -> Expr:
    """Raises a float to the power of a float."""
    a, b = _pair(a, b)
    if b.is_const and b.value in (1, 2, 3, 4):
        wide = cast(a, a.dtype.working)
        return cast(functools.reduce(mul, [wide] * int(b.value)), a.dtype)
    return binary("pow", a, b)


def minimum(a: Value, b: Value) -> Expr:
    return _extremum("min", *_pair(a, b))


def maximum(a: Value, b: Value) -> Expr:
    return _extremum("max", *_pair(a, b))


def clamp(x: Value, lowest: Value, highest: Value) -> Expr:
    return minimum(maximum(x, lowest), highest)


def neg(x: Expr) -> Expr:
    return polynomial.add(ZERO, x, -1) if x.dtype is INDEX else unary("neg", x)


def absolute(x: Expr) -> Expr:
    if x.dtype is INDEX:
        return maximum(x, -x)
    return x if x.dtype.kind in ("uint", "bool") else unary("abs", x)


def lt(a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    if a.dtype is INDEX:
        if polynomial.at_most(a, b, margin=1):
            return TRUE
        if polynomial.at_most(b, a):
            return FALSE
    return binary("lt", a, b)


def le(a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    return invert(lt(b, a)) if a.dtype is INDEX else binary("le", a, b)


def eq(a: Value, b: Value) -> Expr:
    """Compares two values. Python's `==` asks whether two expressions are the same."""
    a, b = _pair(a, b)
    if a is b and not a.dtype.is_float and FAILURE not in a.sources:
        return TRUE
    if a.dtype is INDEX and (polynomial.at_most(a, b, margin=1) or polynomial.at_most(b, a, margin=1)):
        return FALSE
    return binary("eq", a, b)


def ne(a: Value, b: Value) -> Expr:
    return invert(eq(a, b))


def is_nan(x: Expr) -> Expr:
    return ne(x, x)


def within(i: Size, size: Size) -> Expr:
    """Returns the condition 0 <= i < size."""
    return le(0, i) & lt(i, size)


def bitwise(op: str, a: Value, b: Value) -> Expr:
    a, b = _pair(a, b)
    if a.dtype is BOOL and op != "xor":
        neutral = TRUE if op == "and" else FALSE
        if a is b or b is neutral:
            return a
        if a is neutral or b.is_const:
            return b
        if a.is_const:
            return a
    return binary(op, a, b)


def invert(x: Expr) -> Expr:
    return x.args[0] if x.op == "not" else unary("not", x)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: a & b, conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: a | b, conditions, FALSE)


def where(condition: Value, then: Value, otherwise: Value) -> Expr:
    """Selects one of two values. The other is not evaluated, so it may read out of range or `fail`."""
    condition = expression(condition, BOOL)
    if condition.dtype is not BOOL:
        raise TypeError(f"a condition must be bool, not {condition.dtype}")
    a, b = _pair(then, otherwise)
    if condition.is_const or a is b:
        return b if condition is FALSE else a
    if condition.op == "not":
        condition, a, b = condition.args[0], b, a
    if (sizes := _as_sizes(a, b)) is not None:
        return cast(where(condition, *sizes), INT64)
    return intern("select", a.dtype, (condition, a, b), lo=min(a.lo, b.lo), hi=max(a.hi, b.hi))


def choose(position: Size, options: Sequence[Expr]) -> Expr:
    """Returns options[position]. All the options may be evaluated; unrolling the position leaves just one."""
    position = index(position)
    if position.is_const:
        return options[min(max(position.value, 0), len(options) - 1)]
    if all(option is options[0] for option in options):
        return options[0]
    return intern(
        "choose",
        options[0].dtype,
        (position, *options),
        lo=min(option.lo for option in options),
        hi=max(option.hi for option in options),
    )


def unlikely(condition: Expr) -> Expr:
    """Marks a condition as one that seldom holds. Lowering moves the code for that case out of the way."""
    return condition if condition.is_const else intern("unlikely", BOOL, (condition,))


def optional(condition: Expr) -> Expr:
    """Marks a bound beyond which a reduction's terms change nothing anyway. Loops may use it, but never test it."""
    return condition if condition.is_const else intern("optional", BOOL, (condition,))


def undefined(dtype: DType) -> Expr:
    """Returns a value that nothing depends on, so that it need be neither computed nor stored."""
    return intern("undefined", dtype)


def guard(condition: Expr, effect: Expr) -> Expr:
    """Makes a load or failure happen only if `condition` holds, and give zero otherwise. Lowering puts these in."""
    if condition.is_const:
        return effect if condition is TRUE else const(0, effect.dtype)
    return intern("guard", effect.dtype, (condition, effect))


def word(first: Expr, count: int) -> Expr:
    """Reads the bits of `count` neighbouring elements, from the one that a load reads. It is an operand of `dot`."""
    return intern("word", {2: INT16, 4: INT32, 8: INT64}[count * first.dtype.bytes], (first,), count)


def dot(instruction: Intrinsic, total: Expr, *words: Expr) -> Expr:
    """Returns `total` plus the products of the elements of a left word, for each row, and a right word."""
    return intern("dot", total.dtype, (total, *words), instruction)


def shuffle(x: Expr, distance: int) -> Expr:
    """Reads `x` from the thread of a warp whose number differs by this bit. Lowering makes these for a GPU."""
    return intern("shuffle", x.dtype, (x, index(distance)))


def cast(x: Value, dtype: DType) -> Expr:
    x = expression(x)
    source = x.dtype
    if source is dtype:
        return x
    _refuse_strings("a cast", x)
    if dtype.kind == "string":
        raise TypeError("a cast gives numbers, not strings")
    if x.is_const:
        return _fold("cast", dtype, (x,))
    if x.op == "cast" and _is_lossless(source, x.args[0]) and x.args[0].dtype in (dtype, x.args[0].dtype.working):
        return cast(x.args[0], dtype)
    if dtype is BOOL:
        return ne(x, 0)
    if x.op == "fail":
        return fail(x.value, dtype)
    if source.working not in (source, dtype):
        return cast(cast(x, source.working), dtype)
    if dtype.working not in (dtype, source):
        return intern("cast", dtype, (cast(x, dtype.working),))
    if dtype is INDEX and not source.is_float and source.bits < 64:
        return intern("cast", dtype, (x,), lo=source.lowest, hi=source.highest)
    return intern("cast", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    """Reads the same bits as another type of the same width."""
    if x.dtype.bytes != dtype.bytes:
        raise TypeError(f"{x.dtype} and {dtype} differ in width")
    if x.op == "bitcast":
        x = x.args[0]
    if x.dtype is dtype:
        return x
    if x.is_const and not math.isnan((folded := _fold("bitcast", dtype, (x,))).value):  # a NaN would lose its bits
        return folded
    return intern("bitcast", dtype, (x,))


def unary(op: str, x: Expr) -> Expr:
    """Applies a function of one value: "neg", "abs", "not", or one of `semantics.MATH` on a float."""
    if op in semantics.MATH and not x.dtype.is_float:
        raise TypeError(f"{op} takes a float, not {x.dtype}")
    if op == "not" and x.dtype.is_float:
        raise TypeError(f"{op} takes an integer or bool, not {x.dtype}")
    _refuse_strings(op, x)
    if x.dtype.working is not x.dtype:
        return cast(unary(op, cast(x, x.dtype.working)), x.dtype)
    return _fold(op, x.dtype, (x,)) if x.is_const else intern(op, x.dtype, (x,))


def binary(op: str, a: Value, b: Value) -> Expr:
    """Applies any operation to two values, with only the simplifications that all of them share."""
    a, b = _pair(a, b)
    compares = op in ("lt", "le", "eq")
    if op != "eq":
        _refuse_strings(op, a)
    if op in ("and", "or", "xor", "shl", "shr") and a.dtype.is_float:
        raise TypeError(f"{op} takes integers, not {a.dtype}")
    if op in ("add", "sub", "mul", "div", "rem", "pow", "shl", "shr") and a.dtype is BOOL:
        raise TypeError(f"{op} takes numbers, not bool")
    if a.dtype.working is not a.dtype:
        wide = BINARY.get(op, functools.partial(binary, op))(cast(a, a.dtype.working), cast(b, a.dtype.working))
        return wide if compares else cast(wide, a.dtype)
    if a.is_const and b.is_const:
        return _fold(op, BOOL if compares else a.dtype, (a, b))
    if op in BINARY and (sizes := _as_sizes(a, b)) is not None:
        return BINARY[op](*sizes) if compares else cast(BINARY[op](*sizes), INT64)
    return intern(op, BOOL if compares else a.dtype, (a, b))


def exp(x: Expr) -> Expr:
    return unary("exp", x)


def log(x: Expr) -> Expr:
    return unary("log", x)


def sqrt(x: Expr) -> Expr:
    return unary("sqrt", x)


def tanh(x: Expr) -> Expr:
    return unary("tanh", x)


def erf(x: Expr) -> Expr:
    return unary("erf", x)


def floor(x: Expr) -> Expr:
    return unary("floor", x)


def ceil(x: Expr) -> Expr:
    return unary("ceil", x)


def round_even(x: Expr) -> Expr:
    return unary("round", x)


def fused_product(e: Expr) -> int | None:
    """Returns the position of the operand of a float addition or subtraction that fuses with it into one FMA.

    The form alone decides, so that equal expressions round alike in every kernel. A multiplication that reads no data
    is left alone, to agree with constant folding.
    """
    if e.op not in ("add", "sub") or not e.dtype.is_float:
        return None
    return next((at for at in (1, 0) if e.args[at].op == "mul" and e.args[at].sources), None)


BINARY = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "rem": rem,
    "min": minimum,
    "max": maximum,
    "lt": lt,
    "le": le,
    "eq": eq,
}


def _default_type(number: Value) -> DType:
    if isinstance(number, bool | np.bool_):
        return BOOL
    return INDEX if isinstance(number, int | np.integer) else FLOAT32


def _pair(a: Value, b: Value) -> tuple[Expr, Expr]:
    """Returns two operands as expressions of one type."""
    if not isinstance(a, Expr):
        if isinstance(b, Expr):
            a = expression(a, b.dtype)
        elif isinstance(b, float):
            a = expression(a, FLOAT32)
        else:
            a = expression(a)
    if not isinstance(b, Expr):
        b = expression(b, a.dtype)
    if a.dtype is not b.dtype:
        raise TypeError(f"the operands must have one type, but are {a.dtype} and {b.dtype}")
    return a, b


def _is(e: Expr, number: int) -> bool:
    return e.op == "const" and e.value == number


def _adds_nothing(e: Expr) -> bool:
    return _is(e, 0) and (not e.dtype.is_float or math.copysign(1, e.value) < 0)  # -0.0 + 0.0 is 0.0


def _has_exact_reciprocal(e: Expr) -> bool:
    """Says whether a float is a constant power of two, and not so small that its reciprocal might overflow."""
    return e.is_const and math.frexp(e.value)[0] == 0.5 and e.value > 2**-64


def _index_only(value: Size) -> Expr:
    e = index(value)
    if e.dtype is not INDEX:
        raise TypeError(f"// and % take indices, not {e.dtype}")
    return e


def _refuse_strings(op: str, x: Expr) -> None:
    if x.dtype.kind == "string":
        raise TypeError(f"{op} takes numbers, not strings")


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    if a.dtype is INDEX:
        return polynomial.extremum(op, a, b)
    if a.dtype is BOOL:
        return a & b if op == "min" else a | b
    if a.is_const:
        a, b = b, a
    neutral = const(a.dtype.highest if op == "min" else a.dtype.lowest, a.dtype)
    return a if a is b or b is neutral else binary(op, a, b)


def _fold(op: str, dtype: DType, args: tuple[Expr, ...]) -> Expr:
    operands = [
        np.asarray(np.int64(_wrapped(arg.value)) if arg.dtype is INDEX else arg.dtype.numpy.type(arg.value))
        for arg in args
    ]
    return const(semantics.apply(op, dtype, args[0].dtype, operands), dtype)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _is_lossless(wide: DType, x: Expr) -> bool:
    """Says whether a cast of `x` to `wide` loses nothing."""
    source = x.dtype
    if source is BOOL:
        return wide.working is wide
    if source.is_float or wide.is_float:
        return source.is_float and wide.is_float and wide.bits >= max(32, source.bits)
    if source is INDEX and wide.lowest <= x.lo and x.hi <= wide.highest:
        return True
    return wide.lowest <= source.lowest and source.highest <= wide.highest


def _as_sizes(a: Expr, b: Expr) -> tuple[Expr, Expr] | None:
    """Returns two int64 values as indices if they come from sizes alone, to keep shape arithmetic canonical."""
    if a.dtype is not INT64 or a.sources or b.sources:
        return None
    if all(e.is_const or (e.op == "cast" and e.args[0].dtype is INDEX) for e in (a, b)):
        return cast(a, INDEX), cast(b, INDEX)
    return None
