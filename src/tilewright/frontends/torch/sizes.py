"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import require
from tilewright.ir.expr import Expr, Size, as_size, index


def floor_quotient(a: Expr, b: Expr) -> Expr:
    """Python's `//` on indices, but for a divisor of zero."""
    if (exact := polynomial.exact_quotient(a, b)) is not None:
        return exact
    return scalar.where(b < 0, -a, a) // scalar.maximum(scalar.absolute(b), 1)


def floor_remainder(a: Expr, b: Expr) -> Expr:
    return a % b if b.lo > 0 else a - floor_quotient(a, b) * b


_FOLDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": scalar.add,
    "Mul": scalar.mul,
    "Min": scalar.minimum,
    "Max": scalar.maximum,
    "FloorDiv": floor_quotient,
    "CleanDiv": floor_quotient,
    "Mod": floor_remainder,
    "PythonMod": floor_remainder,
}


def formula(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size, strict=True)


class Sizes:
    """The values of those of PyTorch's symbols and formulas that have been met so far."""

    def __init__(self, outer: Sizes | None = None) -> None:
        self._known: dict[sympy.Expr, Expr] = dict(outer._known) if outer else {}

    def find(self, size: Any) -> Size | None:
        if isinstance(size, int):
            return size
        found = self._translated(formula(size))
        return None if found is None else as_size(found)

    def unify(self, theirs: Any, ours: Size, what: str) -> Size:
        """Learns or checks that two sizes are equal. PyTorch's form is returned, as its guards have simplified it."""
        if self.find(theirs) is None:
            self._learn(formula(theirs), index(ours))
        found = self.find(theirs)
        assert found is not None
        require(scalar.eq(found, ours), what + " must be {}, but is {}", found, ours)
        return found

    def _learn(self, e: sympy.Expr, value: Expr) -> None:
        offset, term = e.as_coeff_Add()
        factor, unknown = term.as_coeff_Mul()
        if unknown.is_Symbol and offset.is_Integer and factor.is_Integer and factor > 0:
            self._known[unknown] = (value - int(offset)) // int(factor)
        else:
            self._known[e] = value

    def _translated(self, e: sympy.Expr) -> Expr | None:
        if e in self._known:
            return self._known[e]
        if e.is_Integer:
            return index(int(e))
        fold, operands = _FOLDS.get(type(e).__name__), e.args
        if e.is_Pow and e.exp.is_Integer and e.exp > 0:
            fold, operands = scalar.mul, [e.base] * int(e.exp)
        parts = [part for part in map(self._translated, operands) if part is not None]
        return functools.reduce(fold, parts) if fold and len(parts) == len(operands) else None
