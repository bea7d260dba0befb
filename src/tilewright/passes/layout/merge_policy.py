"""Says which neighbouring axes must stay apart, though they could be walked as one."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Graph
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.target import Target

MIN_SEPARATE_ROW = 12  # from this typical length on, a dynamic row of an image fills enough register tiles by itself
MAX_ROW_SHARE = 0.3  # of L2, for a row of one stage's result, if fusion tiles are to hold whole rows


class MergePolicy(NamedTuple):
    """Which neighbouring axes are joined into one."""

    as_matrices: bool = False
    image_sizes: frozenset[Expr] = frozenset()  # the symbols in the dynamic sizes that windows slide along
    long_rows: frozenset[int] = frozenset()  # the fixed sizes that they slide along, where a row crowds the cache

    def keeps_apart(self, inner: Expr) -> bool:
        """Whether an axis stays apart from the one before it, so that fusion tiles can cut both.

        To find the pixels of a tile of joined axes takes a division by the inner size. If that size is dynamic, bound
        inference can only give the tile the whole image. If it is fixed, the tile gets whole rows.
        """
        if isinstance(inner.extent, int):
            return inner.extent in self.long_rows
        is_image_axis = not self.image_sizes.isdisjoint(symbols_in([inner.extent]))
        return is_image_axis and typical(inner.extent) >= MIN_SEPARATE_ROW


def merge_policy(graph: Graph, target: Target) -> MergePolicy:
    """Returns the policy for a CPU."""
    image_sizes: set[Expr] = set()
    long_rows: set[int] = set()
    for compute in {node.definition for node in graph.nodes if isinstance(node.definition, Compute)}:
        sliding = _sliding_axes(compute)
        image_sizes.update(symbols_in(axis.extent for axis in sliding))
        for axis in sliding[1:]:
            if isinstance(axis.extent, int) and _row_bytes(compute, sliding, axis) > MAX_ROW_SHARE * target.l2_bytes:
                long_rows.add(axis.extent)
    return MergePolicy(image_sizes=frozenset(image_sizes), long_rows=frozenset(long_rows))


def _sliding_axes(compute: Compute) -> list[Expr]:
    """Returns the axes along which an element reads a window of an operand, as in a convolution or a pool."""
    indices: dict[tuple[Expr, Buffer, int], set[Expr]] = defaultdict(set)  # by axis, operand and position
    for load in compute.loads:
        for position, i in enumerate(load.args):
            for axis in i.variables:
                indices[axis, load.value, position].add(i)
    sliding = {
        axis
        for (axis, _, _), found in indices.items()
        if len(found) > 1 or any(not i.variables.isdisjoint(compute.reduce_axes) for i in found)
    }
    return [axis for axis in compute.axes if axis in sliding]


def _row_bytes(compute: Compute, sliding: list[Expr], axis: Expr) -> int:
    """Returns the size of a compute's result for one image, and for one step of each sliding axis before `axis`."""
    images = [load.args[0] for load in compute.loads if axis in load.variables]
    outer = {*images, *sliding[: sliding.index(axis)]}
    sizes = [typical(size) for inner, size in zip(compute.axes, compute.shape, strict=True) if inner not in outer]
    return math.prod(sizes) * compute.dtype.bytes
