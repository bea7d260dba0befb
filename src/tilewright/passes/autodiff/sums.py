"""A gradient is the sum of a part from each use of a tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Tensor, Type

MAX_TERMS = 8  # in one node, so that no expression grows deep

Gradients = Sequence[Tensor | None]  # None for zeros
Part = tuple[Tensor, Tensor]  # a tensor, and a part of its gradient


def zeros(tensor_type: Type) -> Tensor:
    return compute(tensor_type.shape, lambda *_: scalar.const(0, tensor_type.dtype))


def is_zeros(tensor: Tensor) -> bool:
    if tensor.array is not None:
        return not tensor.array.any()
    producer = tensor.node.definition
    return isinstance(producer, Compute) and producer.body is scalar.const(0, tensor.dtype) and not producer.reducer


def added(parts: Sequence[Tensor], tensor_type: Type) -> Tensor:
    """Returns the sum of the parts, as a tree of nodes, or zeros of the given type if there are none."""
    while len(parts) > 1:
        parts = [_sum(parts[n : n + MAX_TERMS]) for n in range(0, len(parts), MAX_TERMS)]
    return parts[0] if parts else zeros(tensor_type)


def _sum(parts: Sequence[Tensor]) -> Tensor:
    return compute(parts[0].shape, lambda *i: functools.reduce(operator.add, (part[i] for part in parts)))
