"""Prints expressions as C, with the meaning that `ir.semantics` gives them.

The text has no undefined behaviour. An int32 `a + b`, for example, must wrap around, so it is `(i32)((u32)a + b)`.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import BOOL, FLOAT16, FLOAT32, INDEX, DType
from tilewright.ir.expr import ONE, Expr
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Buffer

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_FLOAT_BITS = {"float": "uint", "double": "ulong"}  # as in `as_uint`, which gives the bits of a float
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"}
_MAX_INLINE_CHARACTERS = 100


def type_of(dtype: DType) -> str:
    """Returns the C type that stores a value. One of a low-precision type is stored as its bits."""
    if dtype.is_float and dtype.bits >= 32:
        return "float" if dtype is FLOAT32 else "double"
    is_signed = dtype.kind == "string" or (dtype.is_signed and dtype.working is dtype)
    return f"{'i' if is_signed else 'u'}{8 * dtype.bytes}"


class Identifiers(dict[Buffer | Expr, str]):
    """Gives each buffer and variable of a kernel a distinct C identifier, even if a user gave two the same name."""

    def __missing__(self, named: Buffer | Expr) -> str:
        plain = re.sub(r"\W", "_", named.name, flags=re.ASCII)
        # Users' names end in an underscore, as no keyword and no name of a prelude does.
        is_generated = re.match(r"[ast]\d", plain)
        identifier = plain if is_generated else f"{plain}_"
        taken = set(self.values())
        suffixes = itertools.count(2)
        while identifier in taken:
            identifier = f"{plain}_{next(suffixes)}_"
        self[named] = identifier
        return identifier


@functools.lru_cache(maxsize=4096)
def fits_int32(e: Expr) -> bool:
    """Whether an index can be worked out in 32 bits, which a GPU does far faster."""
    terms = polynomial.terms(e).items()
    return sum(abs(factor) * max(abs(term.lo), abs(term.hi), 1) for term, factor in terms) < 2**31


def value_type(e: Expr) -> str:
    """Returns the C type that an expression is computed in."""
    return "i32" if e.dtype is INDEX and fits_int32(e) else type_of(e.dtype)


class ExpressionPrinter:
    """Prints the expressions of one statement. Those that are long or used again go into temporaries."""

    def __init__(
        self, roots: Iterable[Expr], names: Identifiers, define: Callable[[str, str], str], report: Callable[[str], str]
    ) -> None:
        """`define` declares a temporary of a C type and returns its name. `report` gives the call that fails."""
        self._names = names
        self._define = define
        self._report = report
        self._texts: dict[Expr, str] = {}
        self._uses = Counter[Expr]()
        pending = list(roots)
        while pending:
            e = pending.pop()
            self._uses[e] += 1
            if self._uses[e] == 1:
                pending += _printed_operands(e)

    def text(self, e: Expr) -> str:
        """Returns text that binds as tightly as a cast, so it can be the operand of any operator."""
        if e not in self._texts:
            text = self._texts[e] = self._text(e)
            if e.args and (self._uses[e] > 1 or len(text) > _MAX_INLINE_CHARACTERS or e.op == "shuffle"):
                self._atom(e)
        return self._texts[e]

    def element(self, load: Expr) -> str:
        return f"{self._names[load.value]}[{unbracketed(self.text(offset_of(load)))}]"

    def _atom(self, e: Expr) -> str:
        """Returns a name or a constant for `e`, which may be repeated at no cost."""
        text = self.text(e)
        if e.args and not self._texts[e].isidentifier():
            self._texts[e] = self._define(value_type(e), unbracketed(text))
        return self._texts[e]

    def _text(self, e: Expr) -> str:
        text = self.text
        match e.op:
            case "const":
                return _constant(e)
            case "var" | "symbol":
                return self._names[e]
            case "load" | "fail":
                return self._load_or_failure(e)
            case "guard":
                return self._guard(e)
            case "word":
                return f"(*(SHARED const i32 *)&{self.element(e.args[0])})"
            case "select":
                return f"({text(e.args[0])} ? {text(e.args[1])} : {text(e.args[2])})"
            case "choose":
                return self._choose(e)
            case "sum" | "product":
                return self._polynomial(e)
            case "floordiv" | "mod":
                return self._floor_division(e)
            case "cast":
                return self._cast(e.args[0], e.dtype)
            case "bitcast":
                return _bitcast(text(e.args[0]), type_of(e.args[0].dtype), value_type(e))
            case "shuffle":
                return f"shuffle({', '.join(unbracketed(text(arg)) for arg in e.args)})"
            case "lt" | "le" | "eq":
                return f"({text(e.args[0])} {_COMPARISONS[e.op]} {text(e.args[1])})"
            case "min" | "max":
                return self._extremum(e)
        return self._float(e) if e.dtype.is_float else self._integer(e)

    def _guard(self, e: Expr) -> str:
        condition, value = e.args
        # A guarded load or failure must not go into a temporary, which would be evaluated whatever the condition.
        guarded = self._load_or_failure(value) if value.op in ("load", "fail") else self.text(value)
        return f"({self.text(condition)} ? {guarded} : ({value_type(e)})0)"

    def _choose(self, e: Expr) -> str:
        position = self._atom(e.args[0])
        *options, last = map(self.text, e.args[1:])
        tests = "".join(f"{position} <= {n} ? {option} : " for n, option in enumerate(options))
        return f"({tests}{last})"

    def _load_or_failure(self, e: Expr) -> str:
        if e.op == "fail":
            return f"({type_of(e.dtype)}){self._report(e.value)}"
        return f"({self.element(e)} != 0)" if e.dtype is BOOL else self.element(e)

    def _polynomial(self, e: Expr) -> str:
        if fits_int32(e):
            return f"({self._terms(e, widening='')})"
        if e.sources:  # an index that comes from data may overflow, which only unsigned arithmetic allows
            return f"(i64)({self._terms(e, widening='(u64)')})"
        return f"({self._terms(e, widening='(i64)')})"

    def _terms(self, e: Expr, widening: str) -> str:
        """Prints a sum or a product of indices, with the cast `widening` at the start of each term."""
        if e.op == "product":
            return widening + " * ".join(map(self.text, e.args))
        terms = polynomial.terms(e)
        total = ""
        for term in sorted(terms, key=lambda term: (term is ONE, -terms[term])):  # the constant goes last
            factor = terms[term]
            if term is ONE:
                magnitude = _integer(abs(factor))
            elif abs(factor) == 1:
                magnitude = widening + self.text(term)
            else:
                magnitude = f"{widening}{self.text(term)} * {_integer(abs(factor))}"
            total += f" - {magnitude}" if factor < 0 else f" + {magnitude}"
        return total.removeprefix(" + ").strip()

    def _floor_division(self, e: Expr) -> str:
        """Prints the quotient or remainder of indices. It rounds down, where C's signed division rounds to zero."""
        dividend, divisor = e.args
        if divisor.is_const and divisor.value.bit_count() == 1 and (fits_int32(divisor) or not fits_int32(dividend)):
            return self._division_by_power_of_two(e)
        bits = 32 if fits_int32(dividend) and fits_int32(divisor) else 64
        signed, unsigned = f"(i{bits})", f"(u{bits})"
        b = self._atom(divisor)
        if divisor.lo <= 0:
            b = f"({b} > 0 ? {b} : 1)"
        if dividend.lo >= 0:
            operator = "%" if e.op == "mod" else "/"
            return f"({value_type(e)})({unsigned}{self.text(dividend)} {operator} {b})"
        # For a negative a, floor(a / b) = ~(~a / b), and ~a is not negative.
        a = self._atom(dividend)
        result = f"({a} < 0 ? ~{signed}({unsigned}~{a} / {b}) : {signed}({unsigned}{a} / {b}))"
        if e.op == "mod":
            result = f"{unsigned}{a} - {unsigned}{result} * {b}"
        return f"({value_type(e)})({result})"

    def _division_by_power_of_two(self, e: Expr) -> str:
        dividend, divisor = e.args
        if e.op == "mod":
            result = f"({self.text(dividend)} & {_integer(divisor.value - 1)})"
        else:
            result = f"({self.text(dividend)} >> {divisor.value.bit_length() - 1})"
        return result if fits_int32(dividend) == fits_int32(e) else f"({value_type(e)}){result}"

    def _cast(self, x: Expr, dtype: DType) -> str:
        if dtype is FLOAT16:
            return f"to_half({unbracketed(self.text(x))})"
        if x.dtype is FLOAT16:
            return f"from_half({unbracketed(self.text(x))})"
        if x.dtype.is_float and dtype.is_integer:
            return self._saturating_cast(x, dtype)
        return f"({type_of(dtype)}){self.text(x)}"

    def _saturating_cast(self, x: Expr, dtype: DType) -> str:
        """Prints a float as an integer. A value out of range becomes the nearest end, and NaN becomes 0."""
        cast = f"({type_of(dtype)})"
        value = self._atom(x)
        ends = (int(dtype.lowest), int(dtype.highest))
        float_low, float_high = (_constant(scalar.const(end, x.dtype)) for end in ends)
        low, high = (cast + _integer(end) for end in ends)
        saturated = f"{value} <= {float_low} ? {low} : {value} >= {float_high} ? {high} : {cast}{value}"
        return f"({value} != {value} ? {cast}0 : {saturated})"

    def _extremum(self, e: Expr) -> str:
        """Prints a minimum or a maximum that keeps NaN. A comparison with NaN fails, which keeps the first operand."""
        comparison = "<" if e.op == "min" else ">"
        best = self._atom(e.args[0])
        for n, arg in enumerate(e.args[1:]):
            if n > 0:  # only an extremum of indices has more than two operands
                best = self._define("i64", unbracketed(best))
            other = self._atom(arg)
            is_better = f"{other} {comparison} {best}"
            if e.dtype.is_float and (not arg.is_const or math.isnan(arg.value)):
                is_better += f" || {other} != {other}"
            best = f"({is_better} ? {other} : {best})"
        return f"({value_type(e)}){best}" if e.dtype is INDEX else best

    def _float(self, e: Expr) -> str:
        product_position = scalar.fused_product(e)
        if product_position is not None:
            a, b, c = map(self.text, _printed_operands(e))
            if e.op == "add":
                return f"fma({a}, {b}, {c})"
            return f"fma({a}, {b}, -{c})" if product_position == 0 else f"fma(-{a}, {b}, {c})"
        args = list(map(self.text, e.args))
        if e.op == "neg":
            return f"(-{args[0]})"
        if e.op in _OPERATORS and e.op != "rem":
            return f"({args[0]} {_OPERATORS[e.op]} {args[1]})"
        return f"{_FUNCTIONS.get(e.op, e.op)}({', '.join(map(unbracketed, args))})"

    def _integer(self, e: Expr) -> str:
        cast, unsigned = _integer_casts(e.dtype)
        match e.op:
            case "not":
                a = self.text(e.args[0])
                return f"!{a}" if e.dtype is BOOL else f"{cast}~{a}"
            case "neg" | "abs":
                a = self._atom(e.args[0])
                negated = f"{cast}(0 - {unsigned}{a})"
                return negated if e.op == "neg" else f"({a} < 0 ? {negated} : {a})"
            case "and" | "or" | "xor":
                a, b = map(self.text, e.args)
                result = f"({a} {_OPERATORS[e.op]} {b})"
                return result if e.dtype is BOOL else cast + result
            case "add" | "sub" | "mul":
                a, b = map(self.text, e.args)
                return f"{cast}({unsigned}{a} {_OPERATORS[e.op]} {b})"
        a, b = map(self._atom, e.args)
        if e.dtype is INDEX:  # either may have been computed in 32 bits
            a, b = cast + a, cast + b
        return _integer_division(e, a, b) if e.op in ("div", "rem") else _shift(e, a, b)


def _integer_casts(dtype: DType) -> tuple[str, str]:
    """Returns the cast to an integer type, and the cast to the unsigned type in which its arithmetic wraps around."""
    return f"({type_of(dtype)})", "(u64)" if dtype.bits == 64 else "(u32)"


def _integer_division(e: Expr, a: str, b: str) -> str:
    """Avoids the divisors 0 and -1, which may trap. For both, the quotient is `a * b` and the remainder is 0."""
    cast, unsigned = _integer_casts(e.dtype)
    is_special = f"{b} == 0 || {b} == -1" if e.dtype.is_signed else f"{b} == 0"
    special = f"{cast}({unsigned}{a} * {b})" if e.op == "div" else "0"
    return f"{cast}({is_special} ? {special} : {a} {_OPERATORS[e.op]} {b})"


def _shift(e: Expr, a: str, b: str) -> str:
    """Prints a shift, in which a distance that is out of range shifts every bit out."""
    dtype, distance = e.dtype, e.args[1]
    cast, unsigned = _integer_casts(dtype)
    shifted = f"{cast}({unsigned}{a} << {b})" if e.op == "shl" else f"{cast}({a} >> {b})"
    if distance.is_const and 0 <= distance.value < dtype.bits:
        return shifted
    shifted_out = f"{cast}({a} >> {dtype.bits - 1})" if e.op == "shr" and dtype.is_signed else f"{cast}0"
    return f"({unsigned}{b} < {dtype.bits} ? {shifted} : {shifted_out})"


def unbracketed(text: str) -> str:
    """Drops a pair of brackets around the whole text: `(a + b)` loses them, and `(i32)(a + b)` does not."""
    if not text.startswith("("):
        return text
    nesting = 0
    for position, letter in enumerate(text):
        if letter == "(":
            nesting += 1
        elif letter == ")":
            nesting -= 1
        if nesting == 0:
            return text[1:-1] if position == len(text) - 1 else text
    return text


def _printed_operands(e: Expr) -> tuple[Expr, ...]:
    """Returns the expressions whose text appears in that of `e`."""
    if e.op == "load":
        return (offset_of(e),)
    if e.op == "word" or (e.op == "guard" and e.args[1].op == "load"):
        return (*e.args[:-1], offset_of(e.args[-1]))
    product_position = scalar.fused_product(e)
    if product_position is None:
        return e.args
    return (*e.args[product_position].args, e.args[1 - product_position])


def _bitcast(text: str, source_type: str, target_type: str) -> str:
    if source_type in _FLOAT_BITS:
        text = f"as_{_FLOAT_BITS[source_type]}({unbracketed(text)})"
    return f"as_{target_type}({unbracketed(text)})" if target_type in _FLOAT_BITS else f"({target_type}){text}"


def _constant(e: Expr) -> str:
    if e.dtype in (INDEX, BOOL):
        return _integer(int(e.value))
    c_type = type_of(e.dtype)
    bits = np.asarray(e.value, e.dtype.numpy).view(f"u{e.dtype.bytes}").item()
    if c_type not in _FLOAT_BITS:
        is_stored_as_bits = e.dtype.working is not e.dtype
        return f"({c_type}){_integer(bits if is_stored_as_bits else int(e.value))}"
    if not math.isfinite(e.value):
        return f"as_{c_type}((u{e.dtype.bits}){bits:#x})"
    digits = f"{np.float32(e.value)!s}f" if c_type == "float" else repr(e.value)
    return f"({digits})" if digits.startswith("-") else digits


def _integer(number: int) -> str:
    """Prints a number, wrapped around to int64. One that needs over 32 bits is cast from its bits."""
    number = (number + 2**63) % 2**64 - 2**63
    if abs(number) < 2**31:
        return f"({number})" if number < 0 else str(number)
    return f"(i64){number % 2**64:#x}"
