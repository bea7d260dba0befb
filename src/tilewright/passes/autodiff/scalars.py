"""Reverse mode within one expression.

Given the adjoint g of `where(c, x[i] * y[i], 0)`, the load x[i] gets `g * y[i]` and y[i] gets `g * x[i]`, both under
the condition c. The condition stays apart from the value, as it may be what keeps those loads in range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import FALSE, TRUE, Expr, walk


class Adjoint(NamedTuple):
    """A `value` that counts, and is safe to evaluate, only where `condition` holds."""

    value: Expr
    condition: Expr = TRUE

    def only(self, condition: Expr) -> Adjoint:
        """Returns the adjoint under one more condition."""
        if condition.sources and self.condition is not TRUE:  # `&` would evaluate the condition's loads everywhere.
            return Adjoint(self.value, scalar.where(self.condition, condition, FALSE))
        return Adjoint(self.value, self.condition & condition)

    @property
    def or_zero(self) -> Expr:
        return scalar.where(self.condition, self.value, 0)


def pull_back(root: Expr, seed: Adjoint, active: Collection[object]) -> dict[Expr, Adjoint]:
    """Returns the adjoint of each load of an active source, given that of the root."""
    pending = {root: [seed]}
    of_loads = {}
    for e in reversed(list(walk(root))):
        if e in pending and e.dtype.is_float and not e.sources.isdisjoint(active):
            adjoint = _sum(pending.pop(e))
            if e.op == "load":
                of_loads[e] = adjoint
            for operand, part in _operand_adjoints(e, adjoint):
                pending.setdefault(operand, []).append(part)
    return of_loads


def _sum(parts: Sequence[Adjoint]) -> Adjoint:
    by_condition: dict[Expr, Expr] = {}
    for value, condition in parts:
        by_condition[condition] = by_condition[condition] + value if condition in by_condition else value
    first, *rest = (Adjoint(value, condition) for condition, value in by_condition.items())
    if not rest:
        return first
    is_certain = TRUE in by_condition or any(~condition in by_condition for condition in by_condition)
    total = sum((part.or_zero for part in rest), first.or_zero)
    return Adjoint(total, TRUE if is_certain else scalar.any_of(by_condition))


def _operand_adjoints(e: Expr, adjoint: Adjoint) -> Iterator[tuple[Expr, Adjoint]]:
    """Yields each operand with its adjoint. The rules use `e` where they can, as it may be stored already."""
    g, condition = adjoint
    match e.op, e.args:
        case "select", (test, then, otherwise):
            if otherwise.op == "fail":  # a bad index stays an error, even where only the gradient is wanted
                yield then, adjoint.only(scalar.where(test, TRUE, scalar.fail(otherwise.value, BOOL)))
            else:
                yield from ((then, adjoint.only(test)), (otherwise, adjoint.only(~test)))
        case "choose", (position, *options):
            last = len(options) - 1
            for n, option in enumerate(options):
                yield option, adjoint.only(scalar.eq(scalar.clamp(position, 0, last), n))
        case "min" | "max", (a, b) if b.is_const:  # as PyTorch's ReLU: nothing at the bound
            yield a, adjoint.only(scalar.ne(e, b))
        case "min" | "max", (a, b):
            shared = Adjoint(scalar.where(scalar.eq(a, b), g * 0.5, g), condition)
            a_loses, b_loses = (a < b, b < a) if e.op == "max" else (b < a, a < b)
            yield from ((a, shared.only(~a_loses)), (b, shared.only(~b_loses)))
        case "div", _ if (exponent := _logistic_exponent(e)) is not None:  # step by step, an overflow would make it NaN
            yield exponent, Adjoint(g * e * (e - 1), condition)
        case "cast", (x,):
            if x.dtype.is_float:
                yield x, Adjoint(scalar.cast(g, x.dtype), condition)
        case "load" | "bitcast" | "floor" | "ceil" | "round", _:
            pass
        case _:
            for operand, value in zip(e.args, _RULES[e.op](g, e, *e.args), strict=True):
                yield operand, Adjoint(value, condition)


def _logistic_exponent(e: Expr) -> Expr | None:
    """Returns the x of a division that is 1 / (exp(x) + 1)."""
    numerator, denominator = e.args
    one = scalar.const(1, e.dtype)
    terms = [term for term in denominator.args if term is not one]
    is_match = numerator is one and denominator.op == "add" and len(terms) == 1 and terms[0].op == "exp"
    return terms[0].args[0] if is_match else None


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    by_base = scalar.where(scalar.eq(b, 0), 0, g * b * scalar.power(a, b - 1))
    return by_base, scalar.where(scalar.eq(a, 0) & (b >= 0), 0, g * y * scalar.log(a))


# Each rule takes the adjoint g, the result y and the operands, and returns the adjoints of the operands.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "rem": lambda g, y, a, b: (g, -g * scalar.round_even((a - y) / b)),
    "pow": _power,
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (scalar.where(x < 0, -g, scalar.where(scalar.eq(x, 0), 0, g)),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "erf": lambda g, y, x: (g * scalar.exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, x: (g * scalar.unary("cos", x),),
    "cos": lambda g, y, x: (-g * scalar.unary("sin", x),),
    "tan": lambda g, y, x: (g * (y * y + 1),),
    "asin": lambda g, y, x: (g / scalar.sqrt(1 - x * x),),
    "acos": lambda g, y, x: (-g / scalar.sqrt(1 - x * x),),
    "atan": lambda g, y, x: (g / (x * x + 1),),
    "sinh": lambda g, y, x: (g * scalar.unary("cosh", x),),
    "cosh": lambda g, y, x: (g * scalar.unary("sinh", x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g / scalar.sqrt(x * x + 1),),
    "acosh": lambda g, y, x: (g / scalar.sqrt(x * x - 1),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
}
