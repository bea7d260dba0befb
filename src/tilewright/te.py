"""Tensor expressions: define tensors by a formula for each element, and arrange their loops with a schedule."""

from tilewright.api.symbolic.tensors import SymbolicTensor as Tensor
from tilewright.api.symbolic.values import SymbolicExpr as Expr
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
from tilewright.api.te.reductions import comm_reducer, max, min, prod, reduce_axis, sum
from tilewright.api.te.scans import scan
from tilewright.api.te.schedule import GraphSchedule as Schedule
from tilewright.api.te.templates import template
from tilewright.api.te.tensors import compute, constant, graph, placeholder

__all__ = [
    "Expr",
    "Schedule",
    "Tensor",
    "abs",
    "cast",
    "ceil",
    "comm_reducer",
    "compute",
    "constant",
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
    "scan",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "template",
    "where",
]
