"""Tensor expressions: define tensors by a formula for each element, and arrange their loops with a schedule."""

from tilewright.api.symbolic.values import SymbolicExpr as Expr
from tilewright.api.symbolic.values import SymbolicTensor as Tensor
from tilewright.api.te.functions import (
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
from tilewright.api.te.reductions import max, min, prod, reduce_axis, sum
from tilewright.api.te.schedule import GraphSchedule as Schedule
from tilewright.api.te.templates import template
from tilewright.api.te.tensors import compute, graph, placeholder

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
