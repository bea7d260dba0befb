"""The one blob that holds a model's weights, each in the layout that its kernel reads, in order of use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.definitions import Compute, Deferred
from tilewright.ir.evaluate_computes import evaluate_compute, evaluate_rows
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.runtime import _native
from tilewright.runtime.memory import ALIGNMENT, aligned_bytes
from tilewright.runtime.side_threads import on_threads
from tilewright.schedule.schedule import Axis, Stage

CHUNK_BYTES = 16 << 20  # packed at a time, which bounds the memory that padding takes
CHUNK_ELEMENTS = 1 << 17  # of a formula, whose intermediates then stay in cache
MIN_BYTES_PER_THREAD = 8 << 20
MAX_THREADS = 4  # each holds the copies of one entry
MIN_BYTES_BETWEEN_TRIMS = 16 << 20
MAX_TRIMS = 32
SLACK_BYTES = 128  # after the last weight, since a whole vector may be read from its last element


def aligned(size: int) -> int:
    """Rounds a number of bytes up to the alignment of every buffer."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@dataclass(frozen=True)
class Packing:
    """Fills a buffer from weights: evaluates a compute, splits some of its axes, padding with zeros, and reorders."""

    buffer: Buffer
    compute: Compute
    splits: tuple[tuple[int, int], ...]  # axis and factor, applied in turn
    order: tuple[int, ...]

    @staticmethod
    def of(stage: Stage, buffer: Buffer) -> Packing:
        axes: list[Axis] = list(stage.axes)
        splits = []
        layout = stage.storage or stage.axes
        position = 0
        while position < len(axes):
            axis = axes[position]
            if axis in layout:
                position += 1
            else:
                splits.append((position, axis.factor))
                axes[position : position + 1] = axis.parts or ()
        return Packing(buffer, stage.compute, tuple(splits), order=tuple(map(axes.index, layout)))

    def fill(self, target: np.ndarray, sources: Sequence[np.ndarray]) -> None:
        """Writes the packed weights, in chunks along an unsplit axis, since formulas and padding make copies."""
        target = target.transpose(np.argsort(self.order))
        if not self.splits and not self.compute.reducer and target.size > CHUNK_ELEMENTS:
            count = max(CHUNK_ELEMENTS * len(target) // target.size, 1)
            for start in range(0, len(target), count):
                rows = range(start, min(start + count, len(target)))
                target[rows.start : rows.stop] = evaluate_rows(self.compute, sources, rows)
            return
        values = evaluate_compute(self.compute, list(sources), {})
        first_split = min((axis for axis, _ in self.splits), default=0)
        if first_split == 0:
            target[...] = self._split(values)
            return
        longest = max(range(first_split), key=lambda axis: values.shape[axis])
        length = values.shape[longest]
        chunk_length = max(CHUNK_BYTES * length // max(values.nbytes, 1), 1)
        for start in range(0, length, chunk_length):
            chunk = (slice(None),) * longest + (slice(start, start + chunk_length),)
            target[chunk] = self._split(values[chunk])

    def _split(self, array: np.ndarray) -> np.ndarray:
        for axis, factor in self.splits:
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            tiles = math.ceil(array.shape[axis] / factor)
            missing = tiles * factor - array.shape[axis]
            if missing:
                padding = np.zeros_like(array, shape=(*before, missing, *after))
                array = np.concatenate([array, padding], axis)
            array = array.reshape(*before, tiles, factor, *after)
        return array


class WeightBlob:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[int, Packing | None, Sequence[np.ndarray]]] = {}
        self._end = 0

    def place(self, sources: Sequence[np.ndarray], packing: Packing | None = None) -> int:
        """Returns the offset of an array, or of what a packing makes of some, and makes room for it if it is new."""
        key = (packing, *map(id, sources))
        if key not in self._entries:
            self._entries[key] = self._end, packing, sources
            shape, dtype = _layout(sources, packing)
            self._end += aligned(math.prod(shape) * dtype.itemsize)
        return self._entries[key][0]

    @property
    def placed(self) -> list[tuple[Sequence[np.ndarray], Packing | None]]:
        """The arguments of `place`, in an order that gives the same offsets again."""
        return [(sources, packing) for _, packing, sources in self._entries.values()]

    @property
    def size(self) -> int:
        return self._end

    def pack_weights(self, *, lets_go: bool = False) -> np.ndarray:
        """If it `lets_go` of each array as soon as that is packed, memory need not hold the weights twice."""
        blob = aligned_bytes(self._end + SLACK_BYTES, "the weights")
        trim_bytes = max(MIN_BYTES_BETWEEN_TRIMS, self._end // MAX_TRIMS)

        def pack(key: tuple[object, ...]) -> None:
            start, packing, sources = self._entries.pop(key) if lets_go else self._entries[key]
            shape, dtype = _layout(sources, packing)
            end = start + math.prod(shape) * dtype.itemsize
            target = blob[start:end].view(dtype).reshape(shape)
            if packing is None:
                target[...] = sources[0]
            else:
                packing.fill(target, sources)
            blob[end : aligned(end)] = 0
            if lets_go and start // trim_bytes != aligned(end) // trim_bytes:
                _native.trim_heap()

        on_threads(pack, list(self._entries), min(self._end // MIN_BYTES_PER_THREAD, MAX_THREADS))
        blob[self._end :] = 0
        return blob


def stored_form(tensor: Tensor) -> tuple[Sequence[np.ndarray], Packing | None] | None:
    """Returns the arguments of `WeightBlob.place` for a tensor, if it is a weight."""
    definition = tensor.node.definition
    if isinstance(definition, Deferred):
        buffer = Buffer("deferred", tensor.shape, tensor.dtype)
        return definition.arrays, Packing(buffer, definition.compute, splits=(), order=tuple(range(tensor.rank)))
    return None if tensor.array is None else ([tensor.array], None)


def _layout(sources: Sequence[np.ndarray], packing: Packing | None) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if packing is None:
        return sources[0].shape, sources[0].dtype
    return tuple(map(typical, packing.buffer.shape)), packing.buffer.dtype.numpy
