"""Reads the small tensors that hold an operator's sizes, axes and other settings."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_RANK, require
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Input, Tensor, reachable
from tilewright.ir.indexing import unflatten
from tilewright.ir.interpret import constant_value
from tilewright.ir.program import SIZES_GUESSED, NeedsFeeds
from tilewright.operators.tracing import traced
from tilewright.operators.views import reshape

MAX_LISTED = 1 << 16  # elements of an operand that lists sizes or the like
MAX_FOR_AXES = 2 * MAX_RANK  # of one that has a number or two for each axis


def elements(tensor: Tensor) -> list[Expr]:
    """An expression for each element of a short tensor: a constant, a formula of sizes, or else a load."""
    require_short(tensor, MAX_LISTED)
    if tensor.contents is not None:
        return list(tensor.contents)
    if (array := constant_value(tensor)) is not None:
        return [scalar.const(x, tensor.dtype) for x in array.flat]
    if not isinstance(tensor.size, int):
        return [scalar.const(x, tensor.dtype) for x in known_value(tensor).flat]
    return [tensor[unflatten(n, tensor.shape)] for n in range(tensor.size)]


def known_value(tensor: Tensor) -> np.ndarray:
    """The value of a tensor that decides a rank or the like. If inputs decide it, the model is specialised on them."""
    require_short(tensor, MAX_FOR_AXES)
    if (array := constant_value(tensor)) is not None:
        return array
    nodes = reachable([tensor.node], lambda node: [t.node for t in node.inputs])
    raise NeedsFeeds(values=[node.definition.name for node in nodes if isinstance(node.definition, Input)])


def require_short(tensor: Tensor, most: int) -> None:
    if isinstance(tensor.size, int) and tensor.size > most:
        raise UnsupportedError(f"a list of sizes, axes or the like has {tensor.size} elements, and the limit is {most}")


def single(tensor: Tensor, what: str) -> Expr:
    """The one element of a tensor, whatever its rank."""
    require(scalar.eq(tensor.size, 1), what + " must be a single value, but has {} elements", tensor.size)
    return traced(elements(reshape(tensor, ()))[0])


def unit_axes(x: Tensor, guess_rank: Callable[[Expr], None]) -> list[int]:
    """The axes that a squeeze removes if it names none. A dynamic size is guessed not to be 1, as each run checks."""
    for axis, size in enumerate(x.shape):
        if isinstance(size, Expr):
            guess_rank(size)
            cause = f"no axes are named, so a size of 1 on axis {axis} changes the rank of the result"
            require(scalar.ne(size, 1), f"{cause}, {SIZES_GUESSED}")
    return [axis for axis, size in enumerate(x.shape) if size == 1]
