"""Reading and writing at positions that a tensor gives. A negative one counts from the end."""

from __future__ import annotations

import operator
from typing import Literal

from tilewright.api.ops.arguments import choice_of
from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply
from tilewright.ir import graph
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.operators import (
    gathering,
    scattering,
    views,
)

Reduce = Literal["sum", "prod", "min", "max"] | None
_REDUCERS: dict[str | None, Reducer | None] = {None: None, "sum": SUM, "prod": PRODUCT, "min": MINIMUM, "max": MAXIMUM}


def take(x: Operand, indices: Operand, axis: int = 0) -> SymbolicTensor:
    """Returns whole slices of a tensor, as `numpy.take` does. This is how to look up embeddings.

    Args:
        x: A tensor.
        indices: Integers. One that is out of range raises an `InputError` when the model runs.
        axis: The axis of `x` that they index, and whose place their own axes take.

    Example:
        >>> ops.take(te.placeholder((100, 8)), te.placeholder((2, 5), "int64")).shape
        (2, 5, 8)
    """
    return apply("take", lambda t, i: gathering.gather(t, i, operator.index(axis)), x, free=[indices])


def gather(x: Operand, axis: int, indices: Operand) -> SymbolicTensor:
    """Returns an element for each index, as `torch.gather` does: `x[i, indices[i, j]]`, if `axis` is 1.

    Args:
        x: A tensor.
        axis: The axis that the indices are for.
        indices: Integers, in a tensor of the same rank that is no larger along the other axes.

    Example:
        >>> ops.gather(te.placeholder((4, 10)), 1, te.placeholder((4, 2), "int64")).shape
        (4, 2)
    """
    return apply("gather", lambda t, i: gathering.gather_elements(t, i, operator.index(axis)), x, free=[indices])


def scatter(x: Operand, axis: int, indices: Operand, updates: Operand, *, reduce: Reduce = None) -> SymbolicTensor:
    """Returns `x` with updates at the places that `gather` would read. They are applied in order.

    Args:
        x: A tensor.
        axis: The axis that the indices are for.
        indices: Integers, as for `gather`.
        updates: A tensor of their shape.
        reduce: How an update combines with what is there: "sum", "prod", "min" or "max". By default it replaces it.

    Example:
        >>> bins = te.placeholder(("n",), "int64")
        >>> counts = ops.scatter(np.zeros(10, np.int64), 0, bins, bins * 0 + 1, reduce="sum")
    """

    def build(t: graph.Tensor, values: graph.Tensor, i: graph.Tensor) -> graph.Tensor:
        return scattering.scatter_elements(t, i, values, operator.index(axis), choice_of(reduce, _REDUCERS, "reduce"))

    return apply("scatter", build, x, updates, free=[indices])


def scatter_rows(x: Operand, indices: Operand, updates: Operand, *, reduce: Reduce = None) -> SymbolicTensor:
    """Returns `x` with updates to the slices that `take(x, indices)` would read. The rest is as for `scatter`."""

    def build(t: graph.Tensor, values: graph.Tensor, i: graph.Tensor) -> graph.Tensor:
        return scattering.scatter_nd(t, views.unsqueeze(i, [-1]), values, choice_of(reduce, _REDUCERS, "reduce"))

    return apply("scatter_rows", build, x, updates, free=[indices])
