"""Concatenation and stacking."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import abbreviated, compute, require
from tilewright.ir.expr import Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import normalize_axis, replaced
from tilewright.operators.views import unsqueeze

MAX_PARTS = 16  # of one compute


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts, one after another along an axis.

    A part of length zero may have any sizes on its other axes, as the empty cache that a decoder starts with often has.
    """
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
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape = [starts[-1] if other == axis else _common_size(parts, axis, other) for other in range(parts[0].rank)]

    def element(i: Sequence[Expr], low: int, high: int) -> Expr:
        if high - low == 1:
            return parts[low][replaced(i, axis, i[axis] - starts[low])]
        middle = (low + high) // 2
        return scalar.where(i[axis] < starts[middle], element(i, low, middle), element(i, middle, high))

    return compute([abbreviated(size) for size in shape], lambda *i: element(i, 0, len(parts)))


def _common_size(parts: Sequence[Tensor], axis: int, other: int) -> Size:
    """The size along `other` of the parts that are not empty along `axis`. They must all have it."""
    lengths = [index(part.shape[axis]) for part in parts]
    sizes = [index(part.shape[other]) for part in parts]
    if certain := [size for size, length in zip(sizes, lengths, strict=True) if length.lo > 0]:
        common = min(certain, key=lambda size: (not size.is_const, size.depth))
    elif sizes[-1].is_const:
        common = sizes[-1]  # kernels gain much from a known size, and it is the earlier parts that start out empty
    else:
        common = sizes[0]  # which stands if every part is empty
        for size, length in zip(sizes[1:], lengths[1:], strict=True):
            common = scalar.where(length > 0, size, common)
    message = f"the sizes of the parts along axis {other} must agree, but are {{}} and {{}}"
    for size, length in zip(sizes, lengths, strict=True):
        require(scalar.eq(length, 0) | scalar.eq(common, size), message, common, size)
    return as_size(common)
