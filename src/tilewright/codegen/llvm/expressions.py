"""Expressions as instructions. One that holds the lane of a vector loop becomes a vector, and any other a scalar."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from tilewright.codegen.llvm.arithmetic import ArithmeticWriter
from tilewright.codegen.llvm.code import Code, Value, constant, element_type, integer, integers
from tilewright.ir import polynomial, scalar
from tilewright.ir.conditions import conjuncts
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import ONE, Expr

MAX_LANE_STEP = 1 << 20  # so that all the lanes' steps fit in 32 bits


def lane_count(lane: Expr) -> int:
    """Returns the width of the vectors of a loop, which is its extent rounded up to a power of two."""
    return 1 << int(lane.hi).bit_length()


def _is_checked_load(select: Expr) -> bool:
    """Whether a select is of a load or else a failure. Where it fails, the guarded load gives the same zero."""
    condition, then, otherwise = select.args
    return then.op == otherwise.op == "guard" and otherwise.args[1].op == "fail" and then.args[0] is condition


def _is_padded_load(select: Expr) -> bool:
    """Whether a select is of a load or else zero, which the load's own guard gives wherever the condition fails."""
    condition, then, otherwise = select.args
    if select.dtype.working is not select.dtype or otherwise is not scalar.const(0, select.dtype):
        return False
    while then.op == "select" and then.args[2] is otherwise:
        then = then.args[1]
    return then.op == "guard" and then.args[1].op == "load" and {*conjuncts(condition)} <= {*conjuncts(then.args[0])}


def _range_test(e: Expr, lane: Expr | None) -> tuple[Expr, Expr] | None:
    """Returns the operands of `0 <= i < size`, where the size is not negative, unless `_lane_mask` suits better."""
    from_zero, below_size = e.args
    if from_zero.op != "not" or below_size.op != "lt":
        return None
    i, size = below_size.args
    is_range_test = i.dtype is INDEX and size.lo >= 0 and from_zero is (i >= 0)
    return (i, size) if is_range_test and (i.sources or lane not in e.variables) else None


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
        """Returns what the value of an expression that reads memory is remembered under."""
        return e

    def remember(self, e: Expr, value: Value) -> Value:
        return self.code.remember(e, value)

    def leaf(self, e: Expr) -> Value:
        """Returns the value of a symbol, a guard, a failure, or what reads memory."""
        raise NotImplementedError

    def terms_by_depth(self, e: Expr) -> tuple[list[Value], int]:
        """Returns a sum as one value for each scope that its terms come from, outermost first, and a constant."""
        terms = polynomial.terms(e)
        offset = terms.pop(ONE, 0)
        groups: dict[tuple[int, int], list[Value]] = {}
        for monomial, coefficient in terms.items():
            term = self.value(monomial)
            term = term if coefficient == 1 else self.instruction("mul", term, integer(coefficient))
            groups.setdefault((term.width, term.depth), []).append(term)
        return [self._fold("add", groups[key]) for key in sorted(groups)], offset

    def _fold(self, instruction: str, operands: list[Value]) -> Value:
        return functools.reduce(functools.partial(self.instruction, instruction), operands)

    def _value(self, e: Expr) -> Value:
        match e.op:
            case "var" if e is self.lane:
                return integers(range(lane_count(e)), "i64")
            case "var" | "symbol" | "load" | "guard" | "fail" | "word" | "dot":
                return self.leaf(e)
            case "sum":
                parts, offset = self.terms_by_depth(e)
                if offset:
                    parts.insert(1, integer(offset))  # beside the outermost terms, so that it is hoisted with them
                return self._fold("add", parts)
            case "add" | "sub" if (position := scalar.fused_product(e)) is not None:
                return self._multiply_add(e, position)
            case "lt" if (mask := self._lane_mask(*e.args)) is not None:
                return mask
            case "and" if (operands := _range_test(e, self.lane)) is not None:
                # A negative index is a huge unsigned one.
                return self.instruction("icmp ult", self.value(operands[0]), self.value(operands[1]), "i1")
            case "select" if _is_padded_load(e):  # LLVM would branch around the load
                return self.value(e.args[1])
            case "select" if self._is_uniform_on_data(e):
                return self._blend(e)
        args = [self.value(arg) for arg in e.args]
        dtype = e.args[0].dtype
        match e.op:
            case "product":
                return self._fold("mul", sorted(args, key=lambda factor: (factor.width, factor.depth)))
            case "floordiv" | "mod":
                return self.floor_division(e.op, args[0], args[1], is_nonnegative=e.args[0].lo >= 0)
            case "select" if _is_checked_load(e):
                return args[1]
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

    def _is_uniform_on_data(self, select: Expr) -> bool:
        """Whether a select of vectors compares floats that are the same in every lane."""
        condition = select.args[0]
        is_uniform = self.lane in select.variables and self.lane not in condition.variables
        return is_uniform and condition.op in ("lt", "le", "eq") and condition.args[0].dtype.is_float

    def _blend(self, select: Expr) -> Value:
        """Compares in every lane. Given one condition for them all, LLVM would branch, which data can mispredict."""
        condition, then, otherwise = select.args
        assert self.lane is not None
        left, right = (self.splat(self.value(side), lane_count(self.lane)) for side in condition.args)
        mask = self.binary(condition.op, condition.args[0].dtype, left, right)
        return self.select(mask, self.value(then), self.value(otherwise))

    def _lane_mask(self, left: Expr, right: Expr) -> Value | None:
        """Compares indices that rise or fall with the lane in 32 bits, as 64 would take two vectors and a shuffle."""
        if self.lane is None or left.dtype is not INDEX or left.sources or right.sources:
            return None
        margin = left - right
        step = polynomial.coefficient_of(margin, self.lane)
        if step is None or not step.is_const or not 0 < abs(step.value) <= MAX_LANE_STEP:
            return None
        steps = [step.value * n for n in range(lane_count(self.lane))]
        limit = step * self.lane - margin
        if max(-limit.lo, limit.hi) > INT32.highest:
            limit = scalar.minimum(scalar.maximum(limit, min(steps)), max(steps) + 1)
        return self.instruction(
            "icmp slt", integers(steps, "i32"), self.convert("trunc", self.value(limit), "i32"), "i1"
        )

    def _multiply_add(self, e: Expr, position: int) -> Value:
        """Writes an addition or subtraction as one FMA. Its operand at `position` is a multiplication."""
        addend = self.value(e.args[1 - position])
        a, b = map(self.value, e.args[position].args)
        if e.op == "sub" and position == 1:
            b = self.unary("neg", e.dtype, b)
        elif e.op == "sub":
            addend = self.unary("neg", e.dtype, addend)
        return self.intrinsic("fmuladd", a, b, addend)
