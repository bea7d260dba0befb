"""A model's state on a GPU. Only its sizes are on the host."""

from __future__ import annotations

import numpy as np

from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.device import GpuDevice, Memory
from tilewright.runtime.state import StateStore
from tilewright.runtime.state_table import IS_SET, NEXT_SHAPE, SHAPE

MIN_BYTES = 16  # so that an empty tensor has an address too


class GpuStateStore(StateStore):
    def __init__(self, executable: Executable, device: GpuDevice) -> None:
        super().__init__(executable)
        self.memories: list[Memory] = [None] * len(executable.states)
        self._device = device

    def take_new_shapes(self) -> None:
        self.table[:, SHAPE:NEXT_SHAPE] = self.table[:, NEXT_SHAPE:]
        self.table[:, IS_SET] = 1

    def _download(self, number: int, array: np.ndarray) -> None:
        with self._device.queue() as queue:
            queue.download(array, self.memories[number], 0)
            queue.wait()

    def _upload(self, number: int, array: np.ndarray) -> None:
        with self._device.queue() as queue:
            memory = self._device.allocate(max(array.nbytes, MIN_BYTES))
            if array.size:
                queue.upload(memory, 0, array)
            queue.wait()
        self.memories[number] = memory
