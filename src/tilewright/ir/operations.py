"""Every operation that an `Expr` can have. The verifier checks expressions against this list.

To add one, list it here, give it a constructor in `scalar.py`, and teach `rewrite.rebuild`, `evaluate.py`, `text.py`
and the back ends about it. `semantics.py` has the exact meaning of arithmetic, such as what dividing by zero gives.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from types import EllipsisType

from tilewright.ir.semantics import MATH


class MadeBy(enum.Enum):
    """The first stage of the compiler that makes an operation."""

    OPERATORS = enum.auto()  # and users' tensor expressions
    SIMPLIFIER = enum.auto()  # from any arithmetic on indices, at every stage
    PASSES = enum.auto()
    LOWERING = enum.auto()  # so it occurs in loops, and never in a graph


@dataclass(frozen=True)
class ExprOperation:
    name: str  # `Expr.op`
    operands: tuple[str | EllipsisType, ...]  # `Expr.args`; a final ... stands for any number more
    meaning: str
    value: str | None = None  # what `Expr.value` holds, if anything
    made_by: MadeBy = MadeBy.OPERATORS

    def takes(self, count: int) -> bool:
        """Says whether the operation may have this many operands."""
        if ... in self.operands:
            return count >= len(self.operands) - 1
        return count == len(self.operands)


_LEAVES = (
    ExprOperation("const", (), "A constant.", value="the number"),
    ExprOperation("var", (), "A loop variable, from 0 up to its extent.", value="(name, extent)"),
    ExprOperation("symbol", (), "A size that is bound at run time.", value="(name, typical size)"),
    ExprOperation("fail", (), "Stops the run with an error, if it is evaluated.", value="the message"),
    ExprOperation("parameter", (), "An operand of a reducer's formula, or the state of a scan.", value="its number"),
    ExprOperation("undefined", (), "A value that nothing depends on.", made_by=MadeBy.PASSES),
)
_INDEX_ARITHMETIC = (
    ExprOperation(
        "sum",
        ("monomial", ...),
        "A constant plus a multiple of each monomial.",
        value="(constant, coefficients)",
        made_by=MadeBy.SIMPLIFIER,
    ),
    ExprOperation("product", ("a", "b", ...), "The product of some indices.", made_by=MadeBy.SIMPLIFIER),
    ExprOperation("floordiv", ("a", "d"), "a / d rounded down, for a positive d.", made_by=MadeBy.SIMPLIFIER),
    ExprOperation("mod", ("a", "d"), "The remainder of floordiv, from 0 up to d.", made_by=MadeBy.SIMPLIFIER),
)
_ARITHMETIC = (
    ExprOperation("add", ("a", "b"), "a + b. Integers wrap around."),
    ExprOperation("sub", ("a", "b"), "a - b."),
    ExprOperation("mul", ("a", "b"), "a * b."),
    ExprOperation("div", ("a", "b"), "a / b, which for integers rounds toward zero."),
    ExprOperation("rem", ("a", "b"), "The remainder of div, with the sign of a."),
    ExprOperation("pow", ("a", "b"), "A float to the power of a float."),
    ExprOperation("min", ("a", "b", ...), "The least operand, or NaN if one is. Only indices have more than two."),
    ExprOperation("max", ("a", "b", ...), "The greatest operand, likewise."),
    ExprOperation("neg", ("x",), "-x."),
    ExprOperation("abs", ("x",), "The absolute value."),
    *(ExprOperation(name, ("x",), f"The function {name} of a float.") for name in MATH),
    ExprOperation("cast", ("x",), "x converted to the expression's type. A float saturates to an integer."),
    ExprOperation("bitcast", ("x",), "The bits of x, as the expression's type."),
)
_LOGIC = (
    ExprOperation("lt", ("a", "b"), "a < b."),
    ExprOperation("le", ("a", "b"), "a <= b. Between indices it is written as not b < a."),
    ExprOperation("eq", ("a", "b"), "a == b."),
    ExprOperation("and", ("a", "b"), "Logical or bitwise and."),
    ExprOperation("or", ("a", "b"), "Logical or bitwise or."),
    ExprOperation("xor", ("a", "b"), "Logical or bitwise exclusive or."),
    ExprOperation("not", ("x",), "Logical or bitwise complement."),
    ExprOperation("shl", ("x", "bits"), "A shift to the left."),
    ExprOperation("shr", ("x", "bits"), "A shift to the right, which keeps the sign of a signed type."),
)
_SELECTION = (
    ExprOperation("select", ("condition", "then", "otherwise"), "One of two values. The other is not evaluated."),
    ExprOperation("choose", ("position", "option", ...), "The option at a position. All may be evaluated."),
    ExprOperation("unlikely", ("condition",), "The condition, which seldom holds.", made_by=MadeBy.PASSES),
    ExprOperation("optional", ("condition",), "The condition, or true: either will do.", made_by=MadeBy.PASSES),
    ExprOperation(
        "guard",
        ("condition", "effect"),
        "A load or failure that happens only if the condition holds, and is zero otherwise.",
        made_by=MadeBy.LOWERING,
    ),
)
_TUPLES = (
    ExprOperation("tuple", ("value", ...), "Several values as one."),
    ExprOperation("field", ("tuple",), "One of the values of a tuple.", value="its position"),
)
_READS_AND_REDUCTIONS = (
    ExprOperation("load", (...,), "The element at some indices, one for each axis.", value="the tensor or buffer"),
    ExprOperation(
        "reduce",
        ("term",),
        "The terms combined over some axes. `builder.compute` turns each into the reduction of a `Compute`.",
        value="(reducer, axes)",
    ),
)
# Each of these is the whole body of a stage. `ordered.py` explains them.
_ORDERED = (
    ExprOperation(
        "scan",
        ("initial", "step", "output"),
        "The output of a state that takes a step for each index along an axis.",
        value="(axis, is_reversed)",
    ),
    ExprOperation(
        "update",
        ("base", "condition", "value", ...),
        "The base, with the value put at the remaining operands, as indices, in each step that has the condition.",
        value="(reducer,)",
    ),
)
_INSTRUCTIONS = (
    ExprOperation(
        "word",
        ("load",),
        "The bits of some neighbouring elements, from the one that the load reads, as one integer.",
        value="the number of elements",
        made_by=MadeBy.LOWERING,
    ),
    ExprOperation(
        "dot",
        ("total", "left", "right", ...),
        "The total plus the dot product of the elements of two words. For two rows at once, there are two left words.",
        value="the `Intrinsic`",
        made_by=MadeBy.PASSES,
    ),
    ExprOperation(
        "shuffle",
        ("x", "distance"),
        "On a GPU, x in the thread of the warp whose number is this one's xor the distance.",
        made_by=MadeBy.LOWERING,
    ),
)

_GROUPS = (
    *(_LEAVES, _INDEX_ARITHMETIC, _ARITHMETIC, _LOGIC, _SELECTION),
    *(_TUPLES, _READS_AND_REDUCTIONS, _ORDERED, _INSTRUCTIONS),
)
OPERATIONS = {operation.name: operation for group in _GROUPS for operation in group}
