"""Einstein summation, as a chain of contractions of two operands each."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import broadcast_indices, broadcast_shapes, same_size

Label = str | int  # a letter, or an axis of the ellipsis counted from its end
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def read(self, at: Mapping[Label, Expr]) -> Expr:
        return self.tensor[
            [
                broadcast_indices([size], [at[label]])[0] if isinstance(label, int) or size == 1 else at[label]
                for label, size in zip(self.labels, self.tensor.shape, strict=True)
            ]
        ]


def einsum(equation: str, tensors: Sequence[Tensor]) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ModelError(f"the equation {equation!r} has {len(terms)} operands, but there are {len(tensors)}")
    operands = [_Operand(cast(x, x.dtype.working), _labels(t, x.rank)) for t, x in zip(terms, tensors, strict=True)]
    sizes = _sizes(operands)
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    spread = sum(isinstance(label, int) for label in sizes) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + spread)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(sizes):
        raise ModelError(f"each index of the result of {equation!r} must appear once there, and in some operand")
    uses = Counter([*wanted, *(label for operand in operands for label in set(operand.labels))])

    def survivors(*group: _Operand) -> list[Label]:
        inside = Counter(label for operand in group for label in dict.fromkeys(operand.labels))
        return [label for label, count in inside.items() if uses[label] > count]

    def merged(*group: _Operand) -> _Operand:
        kept = survivors(*group)
        uses.subtract(label for operand in group for label in set(operand.labels))
        uses.update(kept)
        return _Operand(_contract(group, kept, sizes), kept)

    # Summing first what one operand alone has keeps it out of the products.
    operands = [x if survivors(x) == x.labels else merged(x) for x in operands]
    while len(operands) > 2:
        first, *others = operands
        second = min(others, key=lambda x: math.prod(typical(sizes[label]) for label in survivors(first, x)))
        others.remove(second)
        operands = [merged(first, second), *others]
    return cast(_contract(operands, wanted, sizes), tensors[0].dtype)


def _labels(term: str, rank: int) -> list[Label]:
    if (match := _TERM.fullmatch(term)) is None:
        raise ModelError(f"the term {term!r} must be letters, with at most one ellipsis")
    before, ellipsis, after = match.groups()
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise ModelError(f"the term {term!r} does not fit an operand of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _sizes(operands: Sequence[_Operand]) -> dict[Label, Size]:
    """The axes of an ellipsis broadcast. A letter does too, but only from a size that is known to be one."""
    sizes: dict[Label, Size] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            known = sizes.get(label, 1)
            if isinstance(label, int) or 1 in (known, size):
                (sizes[label],) = broadcast_shapes([known], [size])
            else:
                sizes[label] = same_size(known, size, f"the sizes of the index {label!r}")
    return sizes


def _contract(operands: Sequence[_Operand], kept: Sequence[Label], sizes: Mapping[Label, Size]) -> Tensor:
    summed = {label: reduce_axis(sizes[label]) for operand in operands for label in operand.labels if label not in kept}

    def element(*i: Expr) -> Expr:
        at = summed | dict(zip(kept, i, strict=True))
        return total(functools.reduce(scalar.mul, [operand.read(at) for operand in operands]), list(summed.values()))

    return compute([sizes[label] for label in kept], element)
