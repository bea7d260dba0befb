"""Operations on values, scalar or vector alike, with the meaning that `ir.semantics` gives them. None can trap."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.codegen.llvm.code import Code, Value, constant, element_type, integer, integers, mangled, vector_type
from tilewright.ir.dtypes import BOOL, FLOAT32, DType

_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint", "abs": "fabs"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_COMPARISONS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_SIGNED_COMPARISONS = {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
_UNSIGNED_COMPARISONS = {"lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq"}
_NAN_PREFIXES = ("0x7ff8", "0xfff8")  # of a constant, which LLVM writes as the bits of a double


class ArithmeticWriter:
    def __init__(self, code: Code) -> None:
        self.code = code

    def splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if value.is_constant:
            return Value(f"splat ({value})", value.element, width)
        kind = vector_type(value.element, width)
        first = self.code.pure(f"insertelement {kind} poison, {value}, i64 0", value.element, width, value)
        text = f"shufflevector {first}, {kind} poison, <{width} x i32> zeroinitializer"
        return self.code.pure(text, value.element, width, value)

    def instruction(self, name: str, a: Value, b: Value, element: str | None = None) -> Value:
        a, b = self._at_one_width(a, b)
        return self.code.pure(f"{name} {a}, {b.name}", element or a.element, a.width, a, b)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        operands = self._at_one_width(*operands)
        first = operands[0]
        return self.code.pure(
            self.code.call(f"llvm.{name}.{mangled(first)}", first.type, *operands),
            first.element,
            first.width,
            *operands,
        )

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        width = max(condition.width, a.width, b.width)
        a, b = self.splat(a, width), self.splat(b, width)
        return self.code.pure(f"select {condition}, {a}, {b}", a.element, width, condition, a, b)

    def convert(self, name: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        return self.code.pure(f"{name} {x} to {vector_type(element, x.width)}", element, x.width, x)

    def cast(self, x: Value, source: DType, target: DType) -> Value:
        element = element_type(target)
        if source.is_float and target.is_float:
            return self.convert("fpext" if target.bits > source.bits else "fptrunc", x, element)
        if target.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", x, element)
        if source.is_float and target.bits < 32:  # which LLVM's saturating conversion does a lane at a time
            low, high = constant(target.lowest, source), constant(target.highest, source)
            bounded = self.select(self.instruction("fcmp ogt", x, low, "i1"), x, low)
            bounded = self.select(self.instruction("fcmp olt", bounded, high, "i1"), bounded, high)
            if target.is_signed:
                bounded = self.select(self.instruction("fcmp ord", x, x, "i1"), bounded, constant(0, source))
            return self.convert("trunc", self.convert("fptosi", bounded, "i32"), element)
        if source.is_float:
            result = x._replace(element=element)
            name = f"llvm.fpto{'s' if target.is_signed else 'u'}i.sat.{mangled(result)}.{mangled(x)}"
            return self.code.pure(self.code.call(name, result.type, x), element, x.width, x)
        if target.bits < source.bits:
            return self.convert("trunc", x, element)
        return self.convert("sext" if source.is_signed else "zext", x, element)

    def unary(self, op: str, dtype: DType, x: Value) -> Value:
        if op == "not":
            return self.instruction("xor", x, integer(1 if dtype is BOOL else -1, x.element))
        if not dtype.is_float:
            negated = self.instruction("sub", integer(0, x.element), x)
            return negated if op == "neg" else self.intrinsic("smax", x, negated)
        if op == "neg":
            return self.code.pure(f"fneg {x}", x.element, x.width, x)
        return self.intrinsic(_INTRINSICS[op], x) if op in _INTRINSICS else self._library(op, dtype, x)

    def binary(self, op: str, dtype: DType, a: Value, b: Value) -> Value:
        if dtype.is_float:
            if op in _FLOAT_COMPARISONS:
                return self.instruction(_FLOAT_COMPARISONS[op], a, b, "i1")
            if op in ("min", "max"):
                return self._float_extremum(op, a, b)
            if op in _FLOAT_INSTRUCTIONS:
                return self.instruction(_FLOAT_INSTRUCTIONS[op], a, b)
            return self._library("fmod" if op == "rem" else op, dtype, a, b)
        comparisons = _SIGNED_COMPARISONS if dtype.is_signed else _UNSIGNED_COMPARISONS
        if op in comparisons:
            return self.instruction(comparisons[op], a, b, "i1")
        if op in ("min", "max"):
            return self.intrinsic(f"{'s' if dtype.is_signed else 'u'}{op}", a, b)
        if op in ("div", "rem"):
            return self._integer_division(op, dtype, a, b)
        return self._shift(op, dtype, a, b) if op in ("shl", "shr") else self.instruction(op, a, b)

    def floor_division(self, op: str, a: Value, d: Value, *, is_nonnegative: bool) -> Value:
        """Returns the "floordiv" or "mod" of indices. `is_nonnegative` says that `a` is not negative."""
        if not d.is_constant:
            d = self.intrinsic("smax", d, integer(1))
        elif int(d.name).bit_count() == 1:
            if op == "mod":
                return self.instruction("and", a, integer(int(d.name) - 1))
            return self.instruction("ashr", a, integer(int(d.name).bit_length() - 1))
        if is_nonnegative:
            return self.instruction("urem" if op == "mod" else "udiv", a, d)
        sign = self.instruction("ashr", a, integer(63))  # for a negative a, a // d is ~(~a // d)
        quotient = self.instruction("xor", self.instruction("udiv", self.instruction("xor", a, sign), d), sign)
        return self.instruction("sub", a, self.instruction("mul", quotient, d)) if op == "mod" else quotient

    def across(self, op: str, dtype: DType, x: Value) -> Value:
        """Combines the lanes of a vector, by halves."""
        while x.width > 1:
            half = x.width // 2
            x = self.binary(op, dtype, self.lanes(x, range(half)), self.lanes(x, range(half, x.width)))
        return x

    def shuffle(self, a: Value, b: Value, lanes: Collection[int]) -> Value:
        return self.code.pure(f"shufflevector {a}, {b}, {integers(lanes, 'i32')}", a.element, len(lanes), a, b)

    def any_lane(self, condition: Value) -> Value:
        if condition.width == 1:
            return condition
        return self.code.pure(
            self.code.call(f"llvm.vector.reduce.or.{mangled(condition)}", "i1", condition), "i1", 1, condition
        )

    def lanes(self, x: Value, lanes: range) -> Value:
        if len(lanes) > 1:
            return self.shuffle(x, x, lanes)
        return x if x.width == 1 else self.code.pure(f"extractelement {x}, i64 {lanes[0]}", x.element, 1, x)

    def _at_one_width(self, *operands: Value) -> tuple[Value, ...]:
        width = max(operand.width for operand in operands)
        return tuple([self.splat(operand, width) for operand in operands])

    def _float_extremum(self, op: str, a: Value, b: Value) -> Value:
        """A failed comparison keeps `a`, so a NaN in `b` alone needs more than the one instruction that x86 has."""
        best = self.select(self.instruction(f"fcmp {'olt' if op == 'min' else 'ogt'}", b, a, "i1"), b, a)
        if b.is_constant and not b.name.startswith(_NAN_PREFIXES):
            return best
        return self.select(self.instruction("fcmp uno", b, b, "i1"), b, best)

    def _integer_division(self, op: str, dtype: DType, a: Value, b: Value) -> Value:
        zero, one = constant(0, dtype), constant(1, dtype)
        is_zero = self.instruction("icmp eq", b, zero, "i1")
        if not dtype.is_signed:
            return self.select(is_zero, zero, self.instruction(f"u{op}", a, self.select(is_zero, one, b)))
        # Dividing by 0 or -1 may trap, but a * b is their quotient.
        is_special = self.instruction("icmp ule", self.instruction("add", b, one), one, "i1")
        usual = self.instruction(f"s{op}", a, self.select(is_special, one, b))
        return usual if op == "rem" else self.select(is_special, self.instruction("mul", a, b), usual)

    def _shift(self, op: str, dtype: DType, a: Value, b: Value) -> Value:
        most = constant(dtype.bits - 1, dtype)
        if op == "shr" and dtype.is_signed:
            return self.instruction("ashr", a, self.intrinsic("umin", b, most))
        shifted = self.instruction("shl" if op == "shl" else "lshr", a, b)
        return self.select(self.instruction("icmp ule", b, most, "i1"), shifted, constant(0, dtype))

    def _library(self, name: str, dtype: DType, *operands: Value) -> Value:
        """Calls the C library, a lane at a time."""
        operands = self._at_one_width(*operands)
        first = operands[0]
        function = f"{name}f" if dtype is FLOAT32 else name
        result = Value("poison", first.element, first.width)
        for lane in range(first.width):
            scalars = [self.lanes(operand, range(lane, lane + 1)) for operand in operands]
            call = self.code.call(function, first.element, *scalars)
            one = self.code.pure(f"{call} nounwind memory(none)", first.element, 1, *operands)
            if first.width == 1:
                return one
            result = self.code.pure(f"insertelement {result}, {one}, i64 {lane}", first.element, first.width, one)
        return result
