"""Operators on each element alone."""

from __future__ import annotations

import operator
from collections.abc import Callable

from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply, for_each_element
from tilewright.api.symbolic.values import Value, lifted
from tilewright.api.te import functions
from tilewright.errors import ModelError
from tilewright.ir.expr import FAILURE
from tilewright.operators import (
    activations,
    elementwise,
)


def add(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns `a + b`, with shapes broadcast as in NumPy.

    Args:
        a: A tensor or a number.
        b: A tensor of the same type, or a number if `a` is a tensor.

    Example:
        >>> ops.add(te.placeholder((4, 1)), te.placeholder((3,))).shape
        (4, 3)
    """
    return for_each_element("add", operator.add, a, b)


def subtract(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns `a - b`. The arguments are those of `add`."""
    return for_each_element("subtract", operator.sub, a, b)


def multiply(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns `a * b`. The arguments are those of `add`."""
    return for_each_element("multiply", operator.mul, a, b)


def divide(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns `a / b`. The arguments are those of `add`, but must be floats."""
    return for_each_element("divide", operator.truediv, a, b)


def maximum(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns the greater of `a` and `b` for each element. The arguments are those of `add`."""
    return for_each_element("maximum", functions.maximum, a, b)


def minimum(a: Operand | float, b: Operand | float) -> SymbolicTensor:
    """Returns the lesser of `a` and `b` for each element. The arguments are those of `add`."""
    return for_each_element("minimum", functions.minimum, a, b)


def where(condition: Operand, then: Operand | float, otherwise: Operand | float) -> SymbolicTensor:
    """Returns `then` where a condition holds, and `otherwise` elsewhere. All three are broadcast.

    Args:
        condition: A tensor of bools.
        then: A tensor or a number.
        otherwise: Likewise.

    Example:
        >>> x = te.placeholder((4,))
        >>> leaky = ops.where(x > 0, x, 0.1 * x)
    """
    return for_each_element("where", functions.where, condition, then, otherwise)


def map(function: Callable[..., Value], *tensors: Operand) -> SymbolicTensor:
    """Applies a function of `te` to each element of some tensors, which are broadcast.

    Args:
        function: A function from one element of each tensor to a value. It must not index any tensor.
        *tensors: Its operands.

    Example:
        >>> powers = ops.map(te.exp, te.placeholder((4, 3)))
    """

    def closed(*elements: Value) -> Value:
        result = function(*elements)
        if not lifted(result).sources <= {FAILURE}.union(*(lifted(element).sources for element in elements)):
            raise ModelError("its function reads a tensor of its own: use te.compute for that")
        return result

    return for_each_element("map", closed, *tensors)


def relu(x: Operand) -> SymbolicTensor:
    """Returns `max(x, 0)` for each element."""
    return apply("relu", elementwise.relu, x)


def gelu(x: Operand) -> SymbolicTensor:
    """Returns `x * (1 + erf(x / sqrt(2))) / 2` for each element."""
    return apply("gelu", lambda t: elementwise.widened(activations.gelu, t), x, floats=True)


def sigmoid(x: Operand) -> SymbolicTensor:
    """Returns `1 / (1 + exp(-x))` for each element."""
    return apply("sigmoid", lambda t: elementwise.widened(activations.sigmoid, t), x, floats=True)
