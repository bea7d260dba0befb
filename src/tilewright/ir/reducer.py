"""How a reduction or a scatter combines values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.ir import scalar
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr
from tilewright.ir.rewrite import Rewriter


class Reducer:
    """A way to combine two values. It is associative and commutative, so a schedule may take the terms in any order.

    The built-in ones are compared with `is`. So this is not a dataclass, which `instantiate` would copy.
    """

    def __init__(self, name: str, operation: str) -> None:
        self.name = name
        self.operation = operation  # what prints before "=". For a built-in one, it is the `Expr` operation.

    def __repr__(self) -> str:
        return self.name

    def identity(self, dtype: DType) -> Expr:
        """What a reduction starts from."""
        raise NotImplementedError

    def combine(self, a: Expr, b: Expr) -> Expr:
        raise NotImplementedError


class _BuiltIn(Reducer):
    """One operation, on values of any type."""

    def __init__(self, name: str, operation: str, neutral: Callable[[DType], int | float]) -> None:
        super().__init__(name, operation)
        self._neutral = neutral

    def __reduce__(self) -> str:
        """Pickles as a reference to the constant of its name, and so stays the same object."""
        return self.name

    def identity(self, dtype: DType) -> Expr:
        return scalar.const(self._neutral(dtype), dtype)

    def combine(self, a: Expr, b: Expr) -> Expr:
        return scalar.BINARY[self.operation](a, b)


class CustomReducer(Reducer):
    """A formula of the parameters 0 and 1, for values of one type. That is a tuple if it carries several."""

    def __init__(self, name: str, initial: Expr, formula: Expr) -> None:
        super().__init__(name, operation="combine")
        self.initial = initial
        self.formula = formula

    @staticmethod
    def of(name: str, initial: Expr, combine: Callable[[Expr, Expr], Expr]) -> CustomReducer:
        return CustomReducer(name, initial, combine(*(scalar.parameter(n, initial.dtype) for n in range(2))))

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomReducer, self._parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomReducer) and self._parts == other._parts

    def __hash__(self) -> int:
        return hash(self._parts)

    def identity(self, dtype: DType) -> Expr:
        return self.initial

    def combine(self, a: Expr, b: Expr) -> Expr:
        return Rewriter({scalar.parameter(0, a.dtype): a, scalar.parameter(1, a.dtype): b})(self.formula)

    @property
    def _parts(self) -> tuple[str, Expr, Expr]:
        return self.name, self.initial, self.formula


SUM: Reducer = _BuiltIn("SUM", "add", neutral=lambda dtype: 0)
PRODUCT: Reducer = _BuiltIn("PRODUCT", "mul", neutral=lambda dtype: 1)
MINIMUM: Reducer = _BuiltIn("MINIMUM", "min", neutral=lambda dtype: dtype.highest)
MAXIMUM: Reducer = _BuiltIn("MAXIMUM", "max", neutral=lambda dtype: dtype.lowest)
