"""A gradient is the sum of a part from each use of a tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Tensor, Type

MAX_TERMS = 8  # of one sum

Gradients = Sequence[Tensor | None]  # None for zeros
Part = tuple[Tensor, Tensor]  # a tensor, and a part of its gradient


def zeros(kind: Type) -> Tensor:
    return compute(kind.shape, lambda *_: scalar.const(0, kind.dtype))


def is_zeros(tensor: Tensor) -> bool:
    if tensor.array is not None:
        return not tensor.array.any()
    made = tensor.node.definition
    return isinstance(made, Compute) and made.body is scalar.const(0, tensor.dtype) and not made.reducer


def added(parts: Sequence[Tensor], kind: Type) -> Tensor:
    while len(parts) > 1:
        parts = [_sum(parts[n : n + MAX_TERMS]) for n in range(0, len(parts), MAX_TERMS)]
    return parts[0] if parts else zeros(kind)


def _sum(parts: Sequence[Tensor]) -> Tensor:
    return compute(parts[0].shape, lambda *i: functools.reduce(operator.add, (part[i] for part in parts)))
