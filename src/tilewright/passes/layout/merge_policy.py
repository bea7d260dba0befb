"""Says which neighbouring axes must stay apart, though they could be walked as one."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.contraction import Contraction
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Graph
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer

MIN_SEPARATE_ROW = 12  # from this typical length on, a dynamic row of an image fills enough register tiles by itself


class MergePolicy(NamedTuple):
    """Which neighbouring axes are joined into one."""

    as_matrices: bool
    image_sizes: frozenset[Expr]  # the symbols in the dynamic sizes that windows slide along
    max_row_bytes: float  # that one row of an image may take in a product, for a fusion tile to hold whole rows

    def keeps_apart(self, inner: Expr) -> bool:
        """Whether an axis stays apart from the one before it, so that fusion tiles can cut both.

        To find the pixels of a tile of joined axes takes a division by the inner size. If that size is dynamic, bound
        inference can only give the tile the whole image.
        """
        is_image_axis = not self.image_sizes.isdisjoint(symbols_in([inner.extent]))
        return is_image_axis and typical(inner.extent) >= MIN_SEPARATE_ROW

    def has_long_rows(self, compute: Compute, contraction: Contraction, inner: Expr) -> bool:
        """Whether a batch of products with weights, such as Winograd's, overflows the cache with one row of an image.

        Its axes then stay apart too, as a tile of joined axes holds whole rows.
        """
        if not contraction.batch or not contraction.has_weights or inner is not contraction.rows[-1]:
            return False
        pixels = typical(scalar.product(axis.extent for axis in (*contraction.batch, inner)))
        inputs = typical(scalar.product(compute.reduce_shape))
        outputs = typical(scalar.product(axis.extent for axis in contraction.columns))
        return pixels * (inputs + outputs) * compute.dtype.bytes > self.max_row_bytes


def image_sizes_of(graph: Graph) -> frozenset[Expr]:
    computes = {node.definition for node in graph.nodes if isinstance(node.definition, Compute)}
    return frozenset(symbols_in(axis.extent for compute in computes for axis in _sliding_axes(compute)))


def _sliding_axes(compute: Compute) -> list[Expr]:
    """Returns the dynamic axes along which an element reads a window of an operand, as in a convolution or a pool."""
    dynamic = [axis for axis in compute.axes if not axis.is_const and not isinstance(axis.extent, int)]
    indices: dict[tuple[Expr, Buffer, int], set[Expr]] = defaultdict(set)  # by axis, operand and position
    for load in compute.loads if dynamic else ():
        for position, i in enumerate(load.args):
            for axis in i.variables.intersection(dynamic):
                indices[axis, load.value, position].add(i)
    return [
        axis
        for (axis, _, _), found in indices.items()
        if len(found) > 1 or any(not i.variables.isdisjoint(compute.reduce_axes) for i in found)
    ]
