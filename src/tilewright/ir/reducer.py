"""How a reduction, a scan or a scatter combines values."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.ir import scalar
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr


class Reducer:
    """A way to combine two values. It is associative and commutative, so a schedule may take the terms in any order.

    Reducers are compared with `is`. So this is not a dataclass, which `instantiate` would copy with its definition.
    """

    def __init__(self, name: str, operation: str, neutral: Callable[[DType], int | float]) -> None:
        self.name = name  # of the constant below that holds it
        self.operation = operation  # the `Expr` operation that combines two values
        self.neutral = neutral  # gives the number that changes nothing when it is combined with another

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Pickles as a reference to the constant, and so stays the same object."""
        return self.name

    def identity(self, dtype: DType) -> Expr:
        """What a reduction starts from."""
        return scalar.const(self.neutral(dtype), dtype)

    def combine(self, a: Expr, b: Expr) -> Expr:
        return scalar.BINARY[self.operation](a, b)


SUM = Reducer("SUM", "add", neutral=lambda dtype: 0)
PRODUCT = Reducer("PRODUCT", "mul", neutral=lambda dtype: 1)
MINIMUM = Reducer("MINIMUM", "min", neutral=lambda dtype: dtype.highest)
MAXIMUM = Reducer("MAXIMUM", "max", neutral=lambda dtype: dtype.lowest)
