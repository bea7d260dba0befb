"""Tensor expressions: define tensors by a formula for each element, and arrange their loops with a schedule."""

from tilewright.symbolic.values import Expr, Tensor
from tilewright.te.functions import (
    abs,
    cast,
    ceil,
    cos,
    equal,
    erf,
    exp,
    floor,
    isnan,
    log,
    maximum,
    minimum,
    power,
    round,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from tilewright.te.reductions import max, min, prod, reduce_axis, sum
from tilewright.te.schedule import Schedule
from tilewright.te.templates import template
from tilewright.te.tensors import compute, graph, placeholder

__all__ = [
    "Expr",
    "Schedule",
    "Tensor",
    "abs",
    "cast",
    "ceil",
    "compute",
    "cos",
    "equal",
    "erf",
    "exp",
    "floor",
    "graph",
    "isnan",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "power",
    "prod",
    "reduce_axis",
    "round",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "template",
    "where",
]
