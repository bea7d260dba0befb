"""Expressions as instructions. One that holds the lane of a vector loop becomes a vector, and any other a scalar."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from tilewright.codegen.llvm.arithmetic import ArithmeticWriter
from tilewright.codegen.llvm.code import Code, Value, constant, element_type, integer, integers
from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import ONE, Expr


def lane_count(lane: Expr) -> int:
    return 1 << int(lane.hi).bit_length()


class ExpressionWriter(ArithmeticWriter):
    """Subclasses say what loads and symbols are."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.lane: Expr | None = None

    def value(self, e: Expr) -> Value:
        if e.op == "const":
            return constant(e.value, e.dtype)
        found = self.code.known.get(e) or (self.code.known.get(self.key(e)) if e.sources else None)
        return found or self.remember(e, self._value(e))

    def key(self, e: Expr) -> Hashable:
        """What the value of an expression that reads memory is remembered under."""
        return e

    def remember(self, e: Expr, value: Value) -> Value:
        return self.code.remember(e, value)

    def leaf(self, e: Expr) -> Value:
        """The value of a symbol, a guard, a failure, or what reads memory."""
        raise NotImplementedError

    def terms_by_depth(self, e: Expr) -> tuple[list[Value], int]:
        """A sum as one value for each scope that its terms come from, outermost first, and a constant."""
        terms = polynomial.terms(e)
        offset = terms.pop(ONE, 0)
        groups: dict[tuple[int, int], list[Value]] = {}
        for monomial, coefficient in terms.items():
            term = self.value(monomial)
            term = term if coefficient == 1 else self.instruction("mul", term, integer(coefficient))
            groups.setdefault((term.width, term.depth), []).append(term)
        return [
            functools.reduce(functools.partial(self.instruction, "add"), groups[key]) for key in sorted(groups)
        ], offset

    def _value(self, e: Expr) -> Value:
        match e.op:
            case "var" if e is self.lane:
                return integers(range(lane_count(e)), "i64")
            case "var" | "symbol" | "load" | "guard" | "fail" | "word" | "dot":
                return self.leaf(e)
            case "sum":
                parts, offset = self.terms_by_depth(e)
                parts[1:1] = [integer(offset)] if offset else []
                return functools.reduce(functools.partial(self.instruction, "add"), parts)
            case "add" | "sub" if (at := scalar.fused_product(e)) is not None:
                return self._fused(e, at)
        args = [self.value(arg) for arg in e.args]
        dtype = e.args[0].dtype
        match e.op:
            case "product":
                return functools.reduce(
                    functools.partial(self.instruction, "mul"), sorted(args, key=lambda v: (v.width, v.depth))
                )
            case "floordiv" | "mod":
                return self.floor_division(e.op, args[0], args[1], e.args[0].lo >= 0)
            case "select":
                return self.select(*args)
            case "choose":
                chosen = args[1]
                for n, option in enumerate(args[2:]):
                    chosen = self.select(self.binary("lt", INDEX, integer(n), args[0]), option, chosen)
                return chosen
            case "cast":
                return self.cast(args[0], dtype, e.dtype)
            case "bitcast":
                return self.convert("bitcast", args[0], element_type(e.dtype))
        if len(args) == 1:
            return self.unary(e.op, dtype, args[0])
        return functools.reduce(functools.partial(self.binary, e.op, dtype), args)

    def _fused(self, e: Expr, at: int) -> Value:
        c, a, b = map(self.value, (e.args[1 - at], *e.args[at].args))
        if e.op == "sub":
            b, c = (self.unary("neg", e.dtype, b), c) if at else (b, self.unary("neg", e.dtype, c))
        return self.intrinsic("fmuladd", a, b, c)
