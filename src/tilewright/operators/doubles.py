"""Keeps double precision out of the kernels of float32 models, since many GPUs lack it.

Scales and the like are worked out in float64, which is free where they fold to constants.
"""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64, DType
from tilewright.ir.expr import Expr
from tilewright.ir.rewrite import rebuild


def computed_in(e: Expr, dtype: DType) -> Expr:
    """Returns `e` as a float of `dtype`, with what float64 arithmetic it leaves for run time done in that type."""
    if e.dtype is not FLOAT64 or dtype is FLOAT64 or e.op in ("const", "load", "bitcast", "fail"):
        return scalar.cast(e, dtype)
    if e.op == "cast":
        return scalar.cast(e.args[0], dtype)
    return rebuild(e, [computed_in(arg, dtype) if arg.dtype is FLOAT64 else arg for arg in e.args])
