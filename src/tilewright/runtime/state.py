"""The tensors that a model keeps between calls, in the memory that its code works on."""

from __future__ import annotations

import weakref

import numpy as np

from tilewright.errors import ResourceError
from tilewright.runtime import _native
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import bytes_at
from tilewright.runtime.state_table import DATA, ENTRY_WORDS, IS_SET, SHAPE


class StateStore:
    """Arrays go in and come out with their axes in the declared order. `table` has a row for each state."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.table = np.zeros((len(executable.states), ENTRY_WORDS), np.int64)
        self.address: int = self.table.ctypes.data
        self.commits = True  # if not, a call leaves it as it was
        weakref.finalize(self, _free, self.table).atexit = False  # a daemon thread may still be in a call

    def is_set(self, number: int) -> bool:
        return bool(self.table[number, IS_SET])

    def unset(self) -> None:
        self.table[:, IS_SET] = 0

    def read(self, number: int) -> np.ndarray:
        """Returns a copy. Until the first call, a size that it will settle is zero."""
        port = self.executable.states[number]
        dtype, rank = port.dtype.numpy, len(port.shape)
        if not self.is_set(number):
            array = np.zeros([size if isinstance(size, int) else 0 for size in port.shape], dtype)
            if port.initial_offset is not None:
                _as_bytes(array)[...] = self.executable.weights[port.initial_offset :][: array.nbytes]
            return array
        array = np.empty(self.table[number, SHAPE : SHAPE + rank], dtype)
        if array.size:
            self._download(number, array)
        return np.ascontiguousarray(np.moveaxis(array, 0, port.moved_axis)) if port.moved_axis else array

    def write(self, number: int, array: np.ndarray) -> None:
        """The array is dense, and of the state's type and rank."""
        if axis := self.executable.states[number].moved_axis:
            array = np.ascontiguousarray(np.moveaxis(array, axis, 0))
        self._upload(number, array)
        self.table[number, SHAPE : SHAPE + array.ndim] = array.shape
        self.table[number, IS_SET] = 1

    def _download(self, number: int, array: np.ndarray) -> None:
        _as_bytes(array)[...] = bytes_at(int(self.table[number, DATA]), array.nbytes)

    def _upload(self, number: int, array: np.ndarray) -> None:
        if not _native.reserve_block(self.table[number].ctypes.data, array.nbytes):
            raise ResourceError(f"cannot allocate {array.nbytes:,} bytes for a state")
        if array.size:
            bytes_at(int(self.table[number, DATA]), array.nbytes)[...] = _as_bytes(array)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _free(table: np.ndarray) -> None:
    for row in table:
        _native.free_block(row.ctypes.data)
