"""What the runtime needs of a driver. Memory, kernels and recordings are freed when nothing refers to them."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from tilewright.errors import ResourceError
from tilewright.runtime.executable import DeviceCode
from tilewright.target import Gpu

Memory: TypeAlias = Any  # each driver has its own kind, with a `size` in bytes


class DeviceLaunch(NamedTuple):
    kernel: Any
    blocks: int
    pointers: Sequence[tuple[Memory, int]]  # each with an offset in bytes
    sizes: Sequence[int]
    report: tuple[Memory, int] | None  # where a kernel that may fail says so, and its site


class DeviceCopy(NamedTuple):
    target: Memory
    target_offset: int
    source: Memory
    source_offset: int
    size: int


Command: TypeAlias = DeviceLaunch | DeviceCopy


class GpuDevice(abc.ABC):
    """One for each process. It can describe itself at once, and does its other work inside `with device.queue()`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.idle: list[Queue] = []
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Through a fork, which no driver survives."""
        return os.getpid() != self._process

    def queue(self) -> Queue:
        if self.is_inherited:
            raise ResourceError("a forked process cannot use the GPU that its parent opened: start it with 'spawn'")
        try:
            return self.idle.pop()
        except IndexError:
            return self._new_queue()

    def why_not_runnable(self, code: DeviceCode) -> str | None:
        threads = max((kernel.threads for kernel in code.kernels), default=0)
        shared_bytes = max((kernel.shared_bytes for kernel in code.kernels), default=0)
        for needed, limit, unit in (
            (threads, self.gpu.max_threads, "threads"),
            (shared_bytes, self.gpu.shared_bytes, "bytes of shared memory"),
        ):
            if needed > limit:
                return f"it needs {needed:,} {unit} in a block, and {self.gpu.name} has {limit:,}"
        return None

    def out_of_memory(self, size: int) -> ResourceError:
        return ResourceError(f"cannot allocate {size:,} bytes of device memory on {self.gpu.name}")

    @abc.abstractmethod
    def load(self, code: DeviceCode) -> Sequence[Any]:
        """Its kernels, for launches to name."""

    @abc.abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abc.abstractmethod
    def _new_queue(self) -> Queue: ...


class Queue(abc.ABC):
    """Does things in order, for one thread at a time. Whoever enters it waits before leaving, unless that fails."""

    @abc.abstractmethod
    def __enter__(self) -> Self: ...

    @abc.abstractmethod
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Lets what is under way finish if there is an error, and returns to the device's idle queues."""

    @abc.abstractmethod
    def submit(self, command: Command) -> None: ...

    @abc.abstractmethod
    def upload(self, target: Memory, offset: int, array: np.ndarray) -> None:
        """The array is dense and not empty, and may change as soon as this returns."""

    @abc.abstractmethod
    def download(self, array: np.ndarray, source: Memory, offset: int) -> None:
        """The array is dense and not empty, and is filled by the next `wait`."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    @abc.abstractmethod
    def timed(self, commands: Sequence[Command]) -> list[int]:
        """Does them, and returns the nanoseconds of each."""

    def recorded(self, commands: Sequence[Command]) -> Callable[[Any], None]:
        """A function that submits them all to any queue of this device."""

        def replay(queue: Queue) -> None:
            for command in commands:
                queue.submit(command)

        return replay

    def evict(self) -> None:  # noqa: B027
        """Empties the device's cache, where that is possible."""
