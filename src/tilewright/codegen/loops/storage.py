"""Where the elements of a stage lie in its buffer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ZERO, Expr, Size, as_size
from tilewright.ir.loops import Buffer
from tilewright.schedule.iteration import radix
from tilewright.schedule.nest import Region, largest
from tilewright.schedule.schedule import Axis, Stage
from tilewright.target import Target

MAX_STACK_BYTES = 2048  # a larger buffer goes in the thread's scratch memory


class Storage:
    """Holds one region of a stage, counted from the region's corner and laid out as its schedule says."""

    def __init__(self, stage: Stage, region: Region, local: Callable[[Buffer], Buffer], lanes: int) -> None:
        """`local` gives the memory of a stage that is computed inside another."""
        self._stage = stage
        self._region = region
        self._sizes = [
            largest(interval.extent, size) if stage.compute_level else size
            for interval, size in zip(region, stage.buffer.shape, strict=True)
        ]
        self._corner = [
            ZERO if kept == size else interval.first
            for interval, kept, size in zip(region, self._sizes, stage.buffer.shape, strict=True)
        ]
        shape = self._sizes
        if stage.storage is not None:
            extents = {
                leaf: extent
                for axis, size in zip(stage.axes, shape, strict=True)
                for leaf, extent in _extents(axis, size, stage.storage)
            }
            shape = [extents[leaf] for leaf in stage.storage]
        elif stage.dense_axis is not None:
            n = stage.axes.index(stage.dense_axis)
            shape = [*shape[: n - 1], scalar.product(shape[n - 1 : n + 1]), *shape[n + 1 :]]
        self.buffer = stage.buffer._replace(shape=tuple(shape))
        if stage.compute_level is not None:
            self.buffer = local(self.buffer)
        starts_at_corner = all(
            first is corner or size == 1
            for (first, _), corner, size in zip(region, self._corner, self._sizes, strict=True)
        )
        if starts_at_corner and _writes_whole_vectors(stage, self.buffer, lanes):
            self.buffer = self.buffer._replace(has_spare_lanes=True)

    def load(self, indices: Sequence[Expr]) -> Expr:
        inside = [
            ZERO if size == 1 else i - first for i, first, size in zip(indices, self._corner, self._sizes, strict=True)
        ]
        if self._stage.storage is not None:
            indices_by_axis = {
                leaf: leaf_index
                for axis, i in zip(self._stage.axes, inside, strict=True)
                for leaf, leaf_index in axis.digits(i, self._stage.storage)
            }
            inside = [indices_by_axis[leaf] for leaf in self._stage.storage]
        elif self._stage.dense_axis is not None:
            n = self._stage.axes.index(self._stage.dense_axis)
            row_length = radix(self._region[n].extent, self._sizes[n])  # as a fused loop has it, so that they cancel
            inside[n - 1 : n + 1] = [inside[n - 1] * row_length + inside[n]]
        return scalar.load(self.buffer, inside)


def local_buffer(buffer: Buffer, target: Target) -> Buffer:
    """Makes a buffer a task's own. Rows are padded to whole vectors, so that they are aligned and can be registers."""
    shape = list(buffer.shape)
    if shape:
        row = shape[-1]
        width = target.lanes(buffer.dtype.lane_bytes)
        if isinstance(row, int):
            next_power_of_two = 1 << (row - 1).bit_length()
            width = min(width, next_power_of_two)
        shape[-1] = as_size(scalar.ceildiv(row, width) * width)
    size = scalar.product(shape)
    is_small = isinstance(size, int) and size * buffer.dtype.bytes <= MAX_STACK_BYTES
    return buffer._replace(shape=tuple(shape), scope="stack" if is_small else "thread")


def _writes_whole_vectors(stage: Stage, buffer: Buffer, lanes: int) -> bool:
    """Whether a stage's only partial vectors are at the ends of its rows, where its buffer has room for the rest."""
    is_own_memory = stage.compute_level is not None or stage.storage is not None
    if not is_own_memory or stage.store_level is not None or buffer.dtype is not FLOAT32 or not buffer.shape:
        return False
    vector = stage.loops[-1]
    if vector.kind != "vector" or scalar.mod(buffer.shape[-1], lanes) is not ZERO:
        return False
    # The vector loop must be the innermost part of an axis, and each split on the way must be by whole vectors.
    lineage = [vector]
    while (parent := lineage[-1].parent) is not None:
        if parent.parts is None or parent.parts[1] is not lineage[-1] or parent.factor % lanes:
            return False
        lineage.append(parent)
    return lineage[-1] in stage.axes and (stage.storage or stage.axes)[-1] in lineage


def _extents(axis: Axis, size: Size, layout: Collection[Axis]) -> list[tuple[Axis, Size]]:
    """Returns the extent of each axis of the layout that `axis` was split into."""
    if axis in layout or axis.parts is None:
        return [(axis, size)]
    outer, inner = axis.parts
    return _extents(outer, as_size(scalar.ceildiv(size, axis.factor)), layout) + _extents(inner, axis.factor, layout)
