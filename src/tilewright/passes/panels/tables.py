"""Remembers which stored tensors have been put in panels, so that every reader takes the one copy."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import partial
from typing import NamedTuple

from tilewright.ir import builder, scalar
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, HALVES, INT4, UINT4
from tilewright.ir.expr import FAILURE, Expr, loads
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.interpret import constant_value
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.passes.panels.storage import BLOCK, NibblePanels, Panels

NIBBLES = (INT4, UINT4)
MAX_DEPTH = 8  # of the computes between a table and its lookup


class _Table(NamedTuple):
    panels: Panels | NibblePanels
    is_transposed: bool  # whether the tensor's second axis is that of the columns


class Tables:
    def __init__(self, constants: Collection[Tensor]) -> None:
        self._constants = constants
        self._tables: dict[Hashable, _Table] = {}

    def panels(self, element: Expr, column: Expr, k: Expr, width: int) -> Panels | NibblePanels | None:
        """Stores a matrix whose `element` is a formula of two axes and of stored tensors, unless that is done."""
        load = source_of(element)
        is_whole = load.op == "load" and load.value.shape == tuple(i.extent for i in load.args if i.op == "var")
        is_shared = is_whole and load.args in ((column, k), (k, column))
        is_transposed = is_shared and load.args[0] is k
        known = self._tables.get(key_of(load.value)) if is_shared else None
        if known is not None and known.is_transposed == is_transposed:
            return known.panels
        panels = _stored(load, column, k, width)
        if panels is not None and is_shared:
            self._tables[key_of(load.value)] = _Table(panels, is_transposed)
        return panels

    def looked_up(self, load: Expr, width: int) -> Expr | None:
        """Returns a load of a constant tensor as a formula that reads panels, if it comes from any."""
        uses_panels = False

        def read(tensor: Tensor, indices: list[Expr], depth: int) -> Expr:
            nonlocal uses_panels
            if tensor not in self._constants:
                return scalar.load(tensor, indices)
            if _is_packable(tensor) and key_of(tensor) not in self._tables:
                row, k = (builder.reduce_axis(size) for size in tensor.shape)
                self.panels(tensor[row, k], row, k, width)
            if (table := self._tables.get(key_of(tensor))) is not None:
                uses_panels = True
                return table.panels.at(*(reversed(indices) if table.is_transposed else indices))
            if depth < MAX_DEPTH and _is_elementwise(tensor):
                return Rewriter(read=partial(read, depth=depth + 1))(builder.opened(tensor.node, indices))
            return scalar.load(tensor, indices)

        formula = read(load.value, list(load.args), depth=0)
        return formula if uses_panels else None


def source_of(element: Expr) -> Expr:
    """Follows an element back through views, and through casts that only widen a float."""
    while True:
        if _widens(element):
            element = element.args[0]
        elif element.op == "load" and _is_elementwise(element.value):
            earlier = builder.opened(element.value.node, element.args)
            if earlier.op != "load" and not (_widens(earlier) and earlier.args[0].op == "load"):
                return element
            element = earlier
        else:
            return element


def key_of(tensor: Tensor) -> Hashable:
    return tensor if tensor.array is None else id(tensor.array)


def _is_packable(tensor: Tensor) -> bool:
    sizes = [size for size in tensor.shape if isinstance(size, int) and size > 1]
    return tensor.dtype in NIBBLES and len(sizes) == tensor.rank == 2 and sizes[1] % BLOCK == 0


def _widens(e: Expr) -> bool:
    return e.op == "cast" and e.dtype is FLOAT32 and e.args[0].dtype in HALVES


def _is_elementwise(tensor: Tensor) -> bool:
    compute = tensor.node.definition
    if not isinstance(compute, Compute) or compute.reducer or FAILURE in compute.body.sources:
        return False
    return not any(i.sources for load in compute.loads for i in load.args)


def _stored(element: Expr, column: Expr, k: Expr, width: int) -> Panels | NibblePanels | None:
    """Returns None if the values cannot be worked out at compile time."""
    columns, steps = typical(column.extent), typical(k.extent) if k.op == "var" else 1

    def at(j: Expr, i: Expr) -> Expr:
        return renaming((column, k), (j, i))(element)

    if element.dtype not in NIBBLES:
        matrix = constant_value(builder.compute((columns, steps), at))
        return None if matrix is None else Panels(matrix, width)
    element = _expanded(element, MAX_DEPTH)
    if any(load.value.array is None for load in loads(element)):
        return None
    return NibblePanels(at, (columns, steps), element.dtype, width)


def _expanded(e: Expr, depth: int) -> Expr:
    """Substitutes the elementwise computes that an expression reads, to some depth."""

    def read(tensor: Tensor, at: list[Expr]) -> Expr:
        is_opened = depth > 0 and _is_elementwise(tensor)
        return _expanded(builder.opened(tensor.node, at), depth - 1) if is_opened else scalar.load(tensor, at)

    return Rewriter(read=read)(e)
