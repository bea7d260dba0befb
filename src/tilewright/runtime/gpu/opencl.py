"""The driver for OpenCL, through pyopencl."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyopencl as cl

from tilewright.errors import ResourceError
from tilewright.runtime.executable import DeviceCode
from tilewright.runtime.gpu.device import Command, DeviceCopy, GpuDevice, Memory, Queue
from tilewright.target import Gpu

_MAX_THREADS = 1024  # a CPU offers more, which no rule is written for
# Once its optimiser has been over a loop of many barriers, PoCL (3.1 and 7.1) can run that loop wrongly.
_POCL = "Portable Computing Language"
_INT64, _INT32 = struct.Struct("q"), struct.Struct("i")


def open_device() -> OpenClDevice:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    if not platforms:
        raise ResourceError("no OpenCL driver is installed: use the GPU maker's, or PoCL to run on the CPU")
    if chosen := os.environ.get("PYOPENCL_CTX"):
        try:
            return OpenClDevice(cl.choose_devices(interactive=False)[0])
        except (cl.Error, RuntimeError, IndexError) as error:
            raise ResourceError(f"PYOPENCL_CTX is {chosen!r}, which names no OpenCL device: {error}") from None
    devices = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):
            devices += [device for device in platform.get_devices() if device.available and device.compiler_available]
    if not devices:
        raise ResourceError(f"OpenCL has no device here, on {', '.join(platform.name for platform in platforms)}")
    return OpenClDevice(max(devices, key=lambda device: bool(device.type & cl.device_type.GPU)))


class _OpenClKernel(NamedTuple):
    function: Any
    threads: int
    lock: threading.Lock  # as the function holds its arguments until it is launched


class OpenClDevice(GpuDevice):
    def __init__(self, device: Any) -> None:
        threads = min(device.max_work_group_size, device.max_work_item_sizes[0], _MAX_THREADS)
        super().__init__(
            Gpu("opencl", device.name.strip(), 0, device.max_compute_units, threads, device.local_mem_size)
        )
        self._device, self._opening = device, threading.Lock()

    @functools.cached_property
    def context(self) -> Any:
        return cl.Context([self._device])

    def load(self, code: DeviceCode) -> Sequence[_OpenClKernel]:
        if not code.kernels:
            return []
        options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if self._device.platform.name == _POCL:
            options.append("-cl-opt-disable")
        source = "\n".join([code.prelude, *(kernel.source for kernel in code.kernels)])
        with self._opening, warnings.catch_warnings():  # whose filters are the whole process's
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = cl.Program(self.context, source).build(options, cache_dir=False)
        return [
            _OpenClKernel(cl.Kernel(program, kernel.name), kernel.threads, threading.Lock()) for kernel in code.kernels
        ]

    def allocate(self, size: int) -> Memory:
        if size > (limit := self._device.max_mem_alloc_size):
            raise ResourceError(f"{self.out_of_memory(size)}, whose largest buffer has {limit:,}")
        try:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        except cl.MemoryError:
            raise self.out_of_memory(size) from None

    def _new_queue(self) -> Queue:
        try:
            with self._opening:
                return _OpenClQueue(self)
        except cl.Error as error:
            raise self.translated(error) from None

    def translated(self, error: BaseException) -> ResourceError:
        """Most drivers find out that memory is short only when a buffer is first used."""
        problem = "has too little device memory" if isinstance(error, cl.MemoryError) else "failed"
        return ResourceError(f"OpenCL on {self.gpu.name} {problem}: {error}")


class _OpenClQueue(Queue):
    def __init__(self, device: OpenClDevice) -> None:
        self._device = device
        self._queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.Error):
            raise self._device.translated(error) from None
        if error is not None:
            with contextlib.suppress(cl.Error):
                self.wait()
        self._device.idle.append(self)

    def submit(self, command: Command) -> None:
        self._enqueued(command)

    def upload(self, target: Memory, offset: int, array: np.ndarray) -> None:
        cl.enqueue_copy(self._queue, target, _bytes(array), dst_offset=offset)

    def download(self, array: np.ndarray, source: Memory, offset: int) -> None:
        cl.enqueue_copy(self._queue, _bytes(array), source, src_offset=offset)

    def wait(self) -> None:
        self._queue.finish()

    def timed(self, commands: Sequence[Command]) -> list[int]:
        events = list(map(self._enqueued, commands))
        self.wait()
        return [event.profile.end - event.profile.start for event in events]

    def _enqueued(self, command: Command) -> Any:
        if isinstance(command, DeviceCopy):
            target, at, source, start, size = command
            return cl.enqueue_copy(self._queue, target, source, byte_count=size, src_offset=start, dst_offset=at)
        (function, threads, lock), blocks, pointers, sizes, report = command
        arguments = [part for memory, offset in pointers for part in (memory, _INT64.pack(offset))]
        arguments += map(_INT64.pack, sizes)
        if report:
            arguments += report[0], _INT32.pack(report[1])
        with lock:
            for n, argument in enumerate(arguments):
                function.set_arg(n, argument)
            return cl.enqueue_nd_range_kernel(self._queue, function, (blocks * threads,), (threads,))


def _bytes(array: np.ndarray) -> np.ndarray:
    """The buffer protocol knows no bfloat16."""
    return array.reshape(-1).view(np.uint8)
