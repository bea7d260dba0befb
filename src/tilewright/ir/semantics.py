"""What each operation on values means, in NumPy. Constant folding and the reference interpreter share it.

Integers wrap. Integer division by zero gives zero (operators guard it with `fail`), and so does a shift past the
width. `min` and `max` keep NaN. A float becomes an integer by truncating and saturating, with NaN as zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir.dtypes import DType

Array = Any  # a NumPy array or scalar


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


MATH: dict[str, Callable[..., Array]] = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": _erf,
    "sqrt": np.sqrt,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}
OPERATIONS: dict[str, Callable[..., Array]] = MATH | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


def convert(x: Array, source: DType, target: DType) -> Array:
    x = np.asarray(x).astype(source.working.numpy, copy=False)
    if target.kind == "bool":
        return x != 0
    working = target.working
    if source.is_float and target.is_integer:
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        too_high = wide >= float(working.highest)
        x = np.where(too_high, 0.0, np.maximum(wide, float(working.lowest))).astype(working.numpy)
        x = np.where(too_high, working.numpy.type(working.highest), x)
    return x.astype(working.numpy, copy=False).astype(target.numpy, copy=False)


def apply(op: str, dtype: DType, operand_type: DType, operands: list[Array]) -> Array:
    with np.errstate(all="ignore"):
        if op == "cast":
            return convert(operands[0], operand_type, dtype)
        if op == "bitcast":
            return np.asarray(operands[0]).view(dtype.numpy)
        return OPERATIONS[op](*operands)
