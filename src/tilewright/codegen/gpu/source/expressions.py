"""Expressions as C, with the meaning that `ir.semantics` gives them. None has undefined behaviour."""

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

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"}
_MAX_INLINE = 100  # characters


def type_of(dtype: DType) -> str:
    """A narrow type is held as its bits."""
    if dtype.is_float and dtype.bits >= 32:
        return "float" if dtype is FLOAT32 else "double"
    is_signed = dtype.kind == "string" or (dtype.is_signed and dtype.working is dtype)
    return f"{'i' if is_signed else 'u'}{8 * dtype.bytes}"


class Identifiers(dict[Buffer | Expr, str]):
    """A distinct one for each buffer and variable of a kernel, though a user may have named it like another."""

    def __missing__(self, named: Buffer | Expr) -> str:
        plain, taken = re.sub(r"\W", "_", named.name, flags=re.ASCII), set(self.values())
        # Users' names end in an underscore, as no keyword and no name of a prelude does.
        first = plain if re.match(r"[ast]\d", plain) else f"{plain}_"
        options = itertools.chain([first], (f"{plain}_{n}_" for n in itertools.count(2)))
        return self.setdefault(named, next(option for option in options if option not in taken))


@functools.lru_cache(maxsize=4096)
def is_short(e: Expr) -> bool:
    """Whether an index can be worked out in 32 bits, which a GPU does far faster."""
    terms = polynomial.terms(e).items()
    return sum(abs(c) * max(abs(m.lo), abs(m.hi), 1) for m, c in terms) < 2**31


def value_type(e: Expr) -> str:
    return "i32" if e.dtype is INDEX and is_short(e) else type_of(e.dtype)


class ExpressionPrinter:
    """The text of the expressions of one statement. Those that are long or used again get a line of their own."""

    def __init__(
        self, roots: Iterable[Expr], names: Identifiers, define: Callable[[str, str], str], report: Callable[[str], str]
    ) -> None:
        """`define` names a value of some type, and `report` gives the call that fails with a message."""
        self._names, self._define, self._report = names, define, report
        self._texts: dict[Expr, str] = {}
        self._uses = Counter[Expr]()
        waiting = list(roots)
        while waiting:
            self._uses[e := waiting.pop()] += 1
            waiting += _operands(e) if self._uses[e] == 1 else ()

    def text(self, e: Expr) -> str:
        """It binds as tightly as a cast."""
        if e not in self._texts:
            text = self._texts[e] = self._text(e)
            if e.args and (self._uses[e] > 1 or len(text) > _MAX_INLINE or e.op == "shuffle"):
                self._atom(e)
        return self._texts[e]

    def element(self, load: Expr) -> str:
        return f"{self._names[load.value]}[{bare(self.text(offset_of(load)))}]"

    def _atom(self, e: Expr) -> str:
        """Text that may be repeated."""
        text = self.text(e)
        if e.args and not self._texts[e].isidentifier():
            self._texts[e] = self._define(value_type(e), bare(text))
        return self._texts[e]

    def _text(self, e: Expr) -> str:
        text, kind = self.text, value_type(e)
        match e.op:
            case "const":
                return _constant(e)
            case "var" | "symbol":
                return self._names[e]
            case "load" | "fail":
                return self._effect(e)
            case "guard":  # what it guards is not evaluated apart from it
                effect = self._effect(e.args[1]) if e.args[1].op in ("load", "fail") else text(e.args[1])
                return f"({text(e.args[0])} ? {effect} : ({kind})0)"
            case "word":
                return f"(*(SHARED const i32 *)&{self.element(e.args[0])})"
            case "select":
                return f"({text(e.args[0])} ? {text(e.args[1])} : {text(e.args[2])})"
            case "choose":
                position, *options = self._atom(e.args[0]), *map(text, e.args[1:])
                tests = (f"{position} <= {n} ? {option} : " for n, option in enumerate(options[:-1]))
                return f"({''.join(tests)}{options[-1]})"
            case "sum" | "product":
                return self._polynomial(e)
            case "floordiv" | "mod":
                return self._floor_division(e)
            case "cast":
                return self._cast(e.args[0], e.dtype)
            case "bitcast":
                return _bitcast(text(e.args[0]), type_of(e.args[0].dtype), kind)
            case "shuffle":
                return f"shuffle({', '.join(bare(text(arg)) for arg in e.args)})"
            case "lt" | "le" | "eq":
                return f"({text(e.args[0])} {_COMPARISONS[e.op]} {text(e.args[1])})"
            case "min" | "max":
                return self._extremum(e)
        return self._float(e) if e.dtype.is_float else self._integer(e)

    def _effect(self, e: Expr) -> str:
        if e.op == "fail":
            return f"({type_of(e.dtype)}){self._report(e.value)}"
        return f"({self.element(e)} != 0)" if e.dtype is BOOL else self.element(e)

    def _polynomial(self, e: Expr) -> str:
        """What data decides may wrap around."""
        widened = "" if is_short(e) else "(u64)" if e.sources else "(i64)"
        if e.op == "product":
            total = widened + " * ".join(map(self.text, e.args))
        else:
            terms = sorted(polynomial.terms(e).items(), key=lambda term: (term[0] is ONE, -term[1]))
            parts = (
                (c, _integer(abs(c)) if m is ONE else widened + self.text(m) + f" * {_integer(abs(c))}" * (abs(c) != 1))
                for m, c in terms
            )
            total = "".join(f" {'-' if c < 0 else '+'} {part}" for c, part in parts).removeprefix(" + ").strip()
        return f"(i64)({total})" if widened == "(u64)" else f"({total})"

    def _floor_division(self, e: Expr) -> str:
        (a, d), is_mod = e.args, e.op == "mod"
        if d.is_const and d.value.bit_count() == 1 and (is_short(d) or not is_short(a)):
            result = (
                f"{self.text(a)} & {_integer(d.value - 1)}"
                if is_mod
                else f"{self.text(a)} >> {d.value.bit_length() - 1}"
            )
            return f"({result})" if is_short(a) == is_short(e) else f"({value_type(e)})({result})"
        unsigned = "u32" if is_short(a) and is_short(d) else "u64"
        divisor = self._atom(d) if d.lo > 0 else f"({self._atom(d)} > 0 ? {self._atom(d)} : 1)"
        if a.lo >= 0:
            return f"({value_type(e)})(({unsigned}){self.text(a)} {'%' if is_mod else '/'} {divisor})"
        x, signed = self._atom(a), "i" + unsigned[1:]
        quotient = f"({x} < 0 ? ~({signed})(({unsigned})~{x} / {divisor}) : ({signed})(({unsigned}){x} / {divisor}))"
        return f"({value_type(e)})({f'({unsigned}){x} - ({unsigned}){quotient} * {divisor}' if is_mod else quotient})"

    def _cast(self, x: Expr, dtype: DType) -> str:
        kind = type_of(dtype)
        if FLOAT16 in (x.dtype, dtype):
            return f"{'to' if dtype is FLOAT16 else 'from'}_half({bare(self.text(x))})"
        if not (x.dtype.is_float and dtype.is_integer):
            return f"({kind}){self.text(x)}"
        value, ends = self._atom(x), (int(dtype.lowest), int(dtype.highest))
        low, high = (_constant(scalar.const(end, x.dtype)) for end in ends)
        least, most = (f"({kind}){_integer(end)}" for end in ends)
        saturated = f"{value} <= {low} ? {least} : {value} >= {high} ? {most} : ({kind}){value}"
        return f"({value} != {value} ? ({kind})0 : {saturated})"

    def _extremum(self, e: Expr) -> str:
        """A failed comparison keeps the first, which is right if that is NaN."""
        sign, best = "<" if e.op == "min" else ">", self._atom(e.args[0])
        for n, arg in enumerate(e.args[1:]):
            best, other = self._define("i64", bare(best)) if n else best, self._atom(arg)
            may_be_nan = e.dtype.is_float and not (arg.is_const and arg.value == arg.value)
            best = f"({other} {sign} {best}{f' || {other} != {other}' * may_be_nan} ? {other} : {best})"
        return best if e.dtype is not INDEX else f"({value_type(e)}){best}"

    def _float(self, e: Expr) -> str:
        if (at := scalar.fused_product(e)) is not None:
            a, b, c = map(self.text, _operands(e))
            a, c = (a, c) if e.op == "add" else (f"-{a}", c) if at else (a, f"-{c}")
            return f"fma({a}, {b}, {c})"
        args = list(map(self.text, e.args))
        if e.op == "neg":
            return f"(-{args[0]})"
        if e.op in _SIGNS and e.op != "rem":
            return f"({args[0]} {_SIGNS[e.op]} {args[1]})"
        return f"{_FUNCTIONS.get(e.op, e.op)}({', '.join(map(bare, args))})"

    def _integer(self, e: Expr) -> str:
        dtype, op = e.dtype, e.op
        kind, unsigned = type_of(dtype), "u64" if dtype.bits == 64 else "u32"
        if op == "not":
            return f"!{self.text(e.args[0])}" if dtype is BOOL else f"({kind})~{self.text(e.args[0])}"
        if op in ("neg", "abs"):
            negated = f"({kind})(0 - ({unsigned}){(x := self._atom(e.args[0]))})"
            return negated if op == "neg" else f"({x} < 0 ? {negated} : {x})"
        if op in ("and", "or", "xor"):
            return f"{f'({kind})' * (dtype is not BOOL)}({self.text(e.args[0])} {_SIGNS[op]} {self.text(e.args[1])})"
        if op in ("add", "sub", "mul"):
            return f"({kind})(({unsigned}){self.text(e.args[0])} {_SIGNS[op]} {self.text(e.args[1])})"
        a, b = (f"({kind})" * (dtype is INDEX) + self._atom(arg) for arg in e.args)
        if op in ("div", "rem"):
            is_special = f"{b} == 0 || {b} == -1" if dtype.is_signed else f"{b} == 0"
            special = f"({kind})(({unsigned}){a} * {b})" if op == "div" else 0  # the quotient by either
            return f"({kind})({is_special} ? {special} : {a} {_SIGNS[op]} {b})"
        shifted = f"({kind})(({unsigned}){a} << {b})" if op == "shl" else f"({kind})({a} >> {b})"
        if e.args[1].is_const and 0 <= e.args[1].value < dtype.bits:
            return shifted
        beyond = f"({kind})({a} >> {dtype.bits - 1})" if op == "shr" and dtype.is_signed else f"({kind})0"
        return f"(({unsigned}){b} < {dtype.bits} ? {shifted} : {beyond})"


def bare(text: str) -> str:
    """Without brackets around the whole."""
    depth = 0
    for n, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if not depth:
            return text[1:-1] if 0 < n == len(text) - 1 else text
    return text


def _operands(e: Expr) -> tuple[Expr, ...]:
    """Those that its text holds."""
    if e.op == "load":
        return (offset_of(e),)
    if e.op == "word" or (e.op == "guard" and e.args[1].op == "load"):
        return (*e.args[:-1], offset_of(e.args[-1]))
    return e.args if (at := scalar.fused_product(e)) is None else (*e.args[at].args, e.args[1 - at])


def _bitcast(text: str, source: str, target: str) -> str:
    if source in ("float", "double"):
        text = f"as_{'uint' if source == 'float' else 'ulong'}({bare(text)})"
    return f"as_{target}({bare(text)})" if target in ("float", "double") else f"({target}){text}"


def _constant(e: Expr) -> str:
    kind = type_of(e.dtype)
    if e.dtype in (INDEX, BOOL):
        return _integer(int(e.value))
    bits = np.asarray(e.value, e.dtype.numpy).view(f"u{e.dtype.bytes}").item()
    if kind not in ("float", "double"):
        return f"({kind}){_integer(bits if e.dtype.working is not e.dtype else int(e.value))}"
    if not math.isfinite(e.value):
        return f"as_{kind}(({'u32' if kind == 'float' else 'u64'}){bits:#x})"
    digits = f"{np.float32(e.value)!s}f" if kind == "float" else repr(e.value)
    return f"({digits})" if digits.startswith("-") else digits


def _integer(number: int) -> str:
    number = (number + 2**63) % 2**64 - 2**63
    if abs(number) < 2**31:
        return f"({number})" if number < 0 else str(number)
    return f"(i64){number % 2**64:#x}"
