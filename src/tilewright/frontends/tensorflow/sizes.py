"""Does a model's arithmetic on sizes exactly.

TensorFlow does it in int32, where it may wrap around, so that nothing could prove `tf.shape(x)[0]` to be the batch.
"""

from __future__ import annotations

import functools

from tilewright.ir import scalar
from tilewright.ir.builder import literal
from tilewright.ir.dtypes import BOOL, INDEX, INT32, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor

_SIZE_TYPES = (INT32, INT64)


def exact(e: Expr) -> Expr:
    """Returns an integer as an index, or a condition as one on indices."""

    @functools.cache
    def convert(e: Expr) -> Expr:
        if e.dtype is BOOL:
            if e.op in ("lt", "le", "eq") and e.args[0].dtype in _SIZE_TYPES:
                return scalar.BINARY[e.op](*map(convert, e.args))
            return scalar.invert(convert(e.args[0])) if e.op == "not" else e
        if e.dtype in _SIZE_TYPES:
            if e.op == "cast" and e.args[0].dtype in (INDEX, INT32):
                return convert(e.args[0])
            if e.op in scalar.BINARY:
                return scalar.BINARY[e.op](*map(convert, e.args))
            if e.op == "select":
                return scalar.where(*map(convert, e.args))
            if e.op in ("neg", "abs"):
                return (scalar.neg if e.op == "neg" else scalar.absolute)(convert(e.args[0]))
        return scalar.cast(e, INDEX)

    return convert(e)


def with_exact_sizes(x: Tensor) -> Tensor:
    """Returns a tensor that follows from sizes alone with its formulas simplified, and any other as it is."""
    if x.contents is None or x.dtype not in (*_SIZE_TYPES, BOOL):
        return x
    contents = tuple(scalar.cast(exact(e), x.dtype) for e in x.contents)
    shape = [size for size in x.shape if isinstance(size, int)]
    return x if contents == x.contents else literal(contents, shape, x.dtype)
