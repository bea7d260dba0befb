"""The one blob that holds a model's weights, each in the layout that its kernel reads, in order of use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.definitions import Compute
from tilewright.ir.evaluate import evaluate_compute
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.runtime.memory import aligned_bytes
from tilewright.schedule.schedule import Axis, Stage

ALIGNMENT = 64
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
        while stage.storage and (at := next((n for n, axis in enumerate(axes) if axis.parts), None)) is not None:
            splits.append((at, axes[at].factor))
            axes[at : at + 1] = axes[at].parts or ()
        return Packing(buffer, stage.compute, tuple(splits), tuple(map(axes.index, stage.storage or axes)))

    def apply(self, sources: Sequence[np.ndarray]) -> np.ndarray:
        array = evaluate_compute(self.compute, list(sources), {})
        for at, factor in self.splits:
            tiles = math.ceil(array.shape[at] / factor)
            if missing := tiles * factor - array.shape[at]:
                padding = np.zeros_like(array, shape=(*array.shape[:at], missing, *array.shape[at + 1 :]))
                array = np.concatenate([array, padding], at)
            array = array.reshape(*array.shape[:at], tiles, factor, *array.shape[at + 1 :])
        return array.transpose(self.order)


class Weights:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[int, Packing | None, Sequence[np.ndarray]]] = {}
        self._end = 0

    def place(self, sources: Sequence[np.ndarray], packing: Packing | None = None) -> int:
        """The offset of an array, or of what a packing makes of some."""
        key = (packing, *map(id, sources))
        if key not in self._entries:
            self._entries[key] = self._end, packing, sources
            size = sources[0].nbytes if packing is None else typical(packing.buffer.size) * packing.buffer.dtype.bytes
            self._end += math.ceil(size / ALIGNMENT) * ALIGNMENT
        return self._entries[key][0]

    def blob(self) -> np.ndarray:
        blob, end = aligned_bytes(self._end + SLACK, "the weights"), 0
        for start, packing, sources in self._entries.values():
            array = sources[0] if packing is None else packing.apply(sources)
            blob[end:start], end = 0, start + array.nbytes
            blob[start:end].view(array.dtype).reshape(array.shape)[...] = array
        blob[end:] = 0
        return blob
