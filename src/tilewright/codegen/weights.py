"""The one blob that holds a model's weights, each in the layout that its kernel reads, in order of use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.definitions import Compute
from tilewright.ir.evaluate import evaluate_compute
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.runtime.memory import ALIGNMENT, aligned_bytes
from tilewright.schedule.schedule import Axis, Stage

SLICE_BYTES = 16 << 20
SLACK = 128  # a vector may be read from the last element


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
        while (at := next((n for n, axis in enumerate(axes) if axis not in layout), None)) is not None:
            splits.append((at, axes[at].factor))
            axes[at : at + 1] = axes[at].parts or ()
        return Packing(buffer, stage.compute, tuple(splits), tuple(map(axes.index, layout)))

    def fill(self, target: np.ndarray, sources: Sequence[np.ndarray]) -> None:
        """Works in slices along an axis that is not split, since padding copies what it pads."""
        values = evaluate_compute(self.compute, list(sources), {})
        target = target.transpose(np.argsort(self.order))
        whole = min([at for at, _ in self.splits], default=0)  # the axes before this one are not split
        along = max(range(whole), key=values.shape.__getitem__, default=None)
        if along is None:
            target[...] = self._split(values)
            return
        step = max(SLICE_BYTES * values.shape[along] // max(values.nbytes, 1), 1)
        for first in range(0, values.shape[along], step):
            part = (slice(None),) * along + (slice(first, first + step),)
            target[part] = self._split(values[part])

    def _split(self, array: np.ndarray) -> np.ndarray:
        for at, factor in self.splits:
            tiles = math.ceil(array.shape[at] / factor)
            if missing := tiles * factor - array.shape[at]:
                padding = np.zeros_like(array, shape=(*array.shape[:at], missing, *array.shape[at + 1 :]))
                array = np.concatenate([array, padding], at)
            array = array.reshape(*array.shape[:at], tiles, factor, *array.shape[at + 1 :])
        return array


class WeightBlob:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[int, Packing | None, Sequence[np.ndarray]]] = {}
        self._end = 0

    def place(self, sources: Sequence[np.ndarray], packing: Packing | None = None) -> int:
        """The offset of an array, or of what a packing makes of some."""
        key = (packing, *map(id, sources))
        if key not in self._entries:
            self._entries[key] = self._end, packing, sources
            shape, dtype = _layout(sources, packing)
            self._end += math.ceil(math.prod(shape) * dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return self._entries[key][0]

    @property
    def placed(self) -> list[tuple[Sequence[np.ndarray], Packing | None]]:
        """The arguments of `place`, in an order that gives the same offsets again."""
        return [(sources, packing) for _, packing, sources in self._entries.values()]

    def pack_weights(self) -> np.ndarray:
        blob, end = aligned_bytes(self._end + SLACK, "the weights"), 0
        for start, packing, sources in self._entries.values():
            shape, dtype = _layout(sources, packing)
            blob[end:start], end = 0, start + math.prod(shape) * dtype.itemsize
            target = blob[start:end].view(dtype).reshape(shape)
            if packing is None:
                target[...] = sources[0]
            else:
                packing.fill(target, sources)
        blob[end:] = 0
        return blob


def _layout(sources: Sequence[np.ndarray], packing: Packing | None) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if packing is None:
        return sources[0].shape, sources[0].dtype
    return tuple(map(typical, packing.buffer.shape)), packing.buffer.dtype.numpy
