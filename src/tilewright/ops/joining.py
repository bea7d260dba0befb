"""Concatenation and stacking."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.sizes import normalize_axis, replaced, same_size
from tilewright.ops.views import unsqueeze

MAX_PARTS = 16  # of one compute


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(part.rank, part.dtype) for part in parts}) != 1:
        raise ModelError(f"the parts must agree in type and rank, but are {[part.type for part in parts]}")
    axis = normalize_axis(axis, parts[0].rank)
    while len(parts) > 1:
        parts = [_joined(parts[n : n + MAX_PARTS], axis) for n in range(0, len(parts), MAX_PARTS)]
    return parts[0]


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts along a new axis."""
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    for part, other in itertools.product(parts[1:], range(len(shape))):
        if other != axis:
            shape[other] = same_size(shape[other], part.shape[other], f"the sizes of the parts along axis {other}")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def element(i: Sequence[Expr], low: int, high: int) -> Expr:
        if high - low == 1:
            return parts[low][replaced(i, axis, i[axis] - starts[low])]
        middle = (low + high) // 2
        return scalar.where(i[axis] < starts[middle], element(i, low, middle), element(i, middle, high))

    shape[axis] = starts[-1]
    return (
        parts[0]
        if parts[0].shape == tuple(shape) and len(parts) == 1
        else compute(shape, lambda *i: element(i, 0, len(parts)))
    )
