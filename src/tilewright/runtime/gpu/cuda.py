"""The driver for CUDA, through NVIDIA's bindings. It works in the primary context, as PyTorch and its like do."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from cuda.bindings import driver as cu

from tilewright.errors import ResourceError
from tilewright.runtime.executable import DeviceCode, DeviceKernel
from tilewright.runtime.gpu import nvrtc
from tilewright.runtime.gpu.cubins import runs_cubin
from tilewright.runtime.gpu.device import Command, DeviceCopy, GpuDevice, Memory, Queue
from tilewright.runtime.gpu.tensors import ORDINAL
from tilewright.runtime.memory import ALIGNMENT, bytes_at
from tilewright.target import Gpu

_PINNED_BYTES = 8 << 20  # of each queue; the driver stages what does not fit
_MAX_ARGUMENTS = 4096
_TIMED_TOGETHER = 128  # few enough for the driver to queue without waiting for the first
# Holds a stream until the host sets a flag, so that the kernels behind it run with no gaps. It gives up after 20 ms,
# since a launch may have to wait for the device to be idle.
_STALL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry stall(.param .u64 flag) {
    .reg .pred %p;
    .reg .u32 %value;
    .reg .u64 %flag, %end, %now;
    ld.param.u64 %flag, [flag];
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 20000000;
again:
    ld.volatile.global.u32 %value, [%flag];
    mov.u64 %now, %globaltimer;
    setp.eq.u32 %p, %value, 0;
    setp.lt.and.u64 %p, %now, %end, %p;
    @%p bra again;
    ret;
}
\0"""


def open_device() -> CudaDevice:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError):
        raise ResourceError("no NVIDIA driver is installed: its CUDA library does not load") from None
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE or (not status and not _checked(cu.cuDeviceGetCount())):
        raise ResourceError("the NVIDIA driver finds no CUDA device")
    if status:
        raise ResourceError(f"the NVIDIA driver does not start: {status.name}")
    return CudaDevice(_checked(cu.cuDeviceGet(ORDINAL)))


def _checked(returned: tuple[Any, ...]) -> Any:
    if status := returned[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise ResourceError("CUDA has too little device memory")
        raise ResourceError(f"CUDA failed with {status.name}")
    return returned[-1]


class _CudaMemory:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


class _CudaKernel:
    def __init__(self, function: Any, kind: DeviceKernel, may_overlap: bool) -> None:
        self.function, self.threads, self.dynamic_bytes = function, kind.threads, kind.dynamic_bytes
        self.may_overlap = may_overlap  # with the end of the kernel before it, for which it waits itself


class CudaDevice(GpuDevice):
    def __init__(self, handle: Any) -> None:
        self._handle, self._opening, self._context = handle, threading.Lock(), None
        self._version = _checked(cu.cuDriverGetVersion()) // 1000
        name = _checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(errors="replace")
        capability = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        shared_bytes = max(self._attribute(f"MAX_SHARED_MEMORY_PER_BLOCK{suffix}") for suffix in ("", "_OPTIN"))
        counts = self._attribute("MULTIPROCESSOR_COUNT"), self._attribute("MAX_THREADS_PER_BLOCK")
        super().__init__(Gpu("cuda", name, capability, *counts, shared_bytes))

    def why_not_runnable(self, code: DeviceCode) -> str | None:
        gpu = self.gpu
        if gpu.capability < code.capability:
            return f"it is compiled for {code.architecture}, and {gpu.name} is {gpu.architecture}"
        if reason := super().why_not_runnable(code):
            return reason
        return None if self._has_binaries(code) else nvrtc.why_not_compilable(gpu.capability, self._version)

    def load(self, code: DeviceCode) -> Sequence[_CudaKernel]:
        if self._has_binaries(code):
            try:
                return self._loaded(code, code.binaries)
            except ResourceError:
                if self._version >= nvrtc.VERSIONS[0]:  # or else they may be too new for the driver
                    raise
        return self._loaded(code, nvrtc.compiled(code, self.gpu.capability, self._version))

    def allocate(self, size: int) -> Memory:
        status, pointer = cu.cuMemAlloc(size)
        if status in (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, cu.CUresult.CUDA_ERROR_INVALID_VALUE):
            raise self.out_of_memory(size)
        memory = _CudaMemory(int(_checked((status, pointer))), size)
        self.tie(memory, cu.cuMemFree, pointer)
        return memory

    def tie(self, owner: object, release: Callable[[Any], object], handle: Any) -> None:
        """Releases something of the driver's when its owner goes, on whichever thread that happens."""
        weakref.finalize(owner, self._release, release, handle).atexit = False

    @functools.cached_property
    def stall(self) -> Any:
        return _checked(cu.cuModuleGetFunction(_checked(cu.cuModuleLoadData(_STALL)), b"stall"))

    @functools.cached_property
    def ballast(self) -> Memory:
        """Enough to push all else out of L2."""
        return self.allocate(2 * self._attribute("L2_CACHE_SIZE"))

    def _release(self, release: Callable[[Any], object], handle: Any) -> None:
        if not self.is_inherited and not cu.cuCtxPushCurrent(self._context)[0]:
            release(handle)
            cu.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute(attribute, self._handle)))

    def _has_binaries(self, code: DeviceCode) -> bool:
        if not code.kernels:
            return True
        return len(code.binaries) == len(code.kernels) and runs_cubin(self.gpu.capability, code.capability)

    def _loaded(self, code: DeviceCode, binaries: Sequence[bytes]) -> list[_CudaKernel]:
        may_overlap = dataclasses.replace(self.gpu, capability=code.capability).overlaps_launches
        kernels = []
        for kind, binary in zip(code.kernels, binaries, strict=True):
            module = _checked(cu.cuModuleLoadData(binary))
            kernels.append(_CudaKernel(_checked(cu.cuModuleGetFunction(module, kind.name.encode())), kind, may_overlap))
            self.tie(kernels[-1], cu.cuModuleUnload, module)
            if kind.dynamic_bytes:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(cu.cuFuncSetAttribute(kernels[-1].function, limit, kind.dynamic_bytes))
        return kernels

    def _new_queue(self) -> Queue:
        with self._opening:
            if self._context is None:
                self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._handle))
        _checked(cu.cuCtxPushCurrent(self._context))
        try:
            return _CudaQueue(self, self._context)
        finally:
            cu.cuCtxPopCurrent()


class _CudaStream:
    def __init__(self, flags: Any) -> None:
        self.handle = _checked(cu.cuStreamCreate(int(flags)))
        self.follows_kernel = False
        # The driver takes a pointer to each argument. An int32 is the first half of its slot.
        self._arguments: Any = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        self._pointers = ctypes.addressof(self._arguments) + 8 * np.arange(_MAX_ARGUMENTS, dtype=np.uint64)
        self._parameters = self._pointers.ctypes.data
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = self._config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs = self.handle, [overlap]

    def submit(self, command: Command) -> None:
        if isinstance(command, DeviceCopy):
            target, at, source, start, size = command
            _checked(cu.cuMemcpyDtoDAsync(target.address + at, source.address + start, size, self.handle))
            self.follows_kernel = False
            return
        kernel, blocks, pointers, sizes, report = command
        arguments = [memory.address + offset for memory, offset in pointers]
        arguments += sizes
        if report:
            arguments += report[0].address, report[1]
        overlaps = kernel.may_overlap and self.follows_kernel
        self.launch(kernel.function, blocks, kernel.threads, arguments, kernel.dynamic_bytes, overlaps)
        self.follows_kernel = True

    def launch(
        self, function: Any, blocks: int, threads: int, arguments: list[int], shared: int = 0, overlaps: bool = False
    ) -> None:
        config, self._arguments[: len(arguments)] = self._config, arguments
        config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared
        config.numAttrs = int(overlaps)
        _checked(cu.cuLaunchKernelEx(config, function, self._parameters, 0))


class _CudaQueue(Queue):
    def __init__(self, device: CudaDevice, context: Any) -> None:
        self._device, self._context = device, context
        self._stream = _CudaStream(cu.CUstream_flags.CU_STREAM_DEFAULT)  # ordered with the legacy default stream
        self._handle = self._stream.handle
        self._pinned_address = int(_checked(cu.cuMemHostAlloc(_PINNED_BYTES, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._pinned = bytes_at(self._pinned_address, _PINNED_BYTES)
        self._used = 0  # of the pinned bytes, since the last wait
        self._arriving: list[tuple[np.ndarray, np.ndarray]] = []  # each array, and its pinned copy

    def __enter__(self) -> Self:
        _checked(cu.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            cu.cuStreamSynchronize(self._handle)
            self._arriving, self._used = [], 0
        cu.cuCtxPopCurrent()
        self._device.idle.append(self)

    def submit(self, command: Command) -> None:
        self._stream.submit(command)

    def upload(self, target: Memory, offset: int, array: np.ndarray) -> None:
        address, staged = self._staged(array)
        if staged is not None:
            staged[...] = array
        _checked(cu.cuMemcpyHtoDAsync(target.address + offset, address, array.nbytes, self._handle))
        if staged is None:
            self.wait()  # as the caller's own memory may be pinned, and then is read only later

    def download(self, array: np.ndarray, source: Memory, offset: int) -> None:
        address, staged = self._staged(array)
        _checked(cu.cuMemcpyDtoHAsync(address, source.address + offset, array.nbytes, self._handle))
        if staged is not None:
            self._arriving.append((array, staged))

    def wait(self) -> None:
        _checked(cu.cuStreamSynchronize(self._handle))
        self._used, self._stream.follows_kernel = 0, False
        if self._arriving:
            for array, staged in self._arriving:
                array[...] = staged
            self._arriving.clear()

    def timed(self, commands: Sequence[Command]) -> list[int]:
        nanoseconds: list[int] = []
        for first in range(0, len(commands), _TIMED_TOGETHER):
            part = commands[first : first + _TIMED_TOGETHER]
            events = self._events[: len(part) + 1]
            self.wait()
            flag = self._pinned[:4]
            flag[:] = 0
            self._stream.launch(self._device.stall, 1, 1, [self._pinned_address])
            _checked(cu.cuEventRecord(events[0], self._handle))
            for command, event in zip(part, events[1:], strict=True):
                self._stream.follows_kernel = False
                self._stream.submit(command)
                _checked(cu.cuEventRecord(event, self._handle))
            flag[:] = 1
            self.wait()
            nanoseconds += (round(1e6 * _checked(cu.cuEventElapsedTime(*ends))) for ends in itertools.pairwise(events))
        return nanoseconds

    def recorded(self, commands: Sequence[Command]) -> Callable[[Any], None]:
        """As a graph. Another thread spoils a capture by waiting for the whole device, and then they go singly."""
        executable = self._captured(commands) if commands else None
        if executable is None:
            return super().recorded(commands)

        def replay(queue: _CudaQueue, _needed: object = commands) -> None:
            _checked(cu.cuGraphLaunch(executable, queue._handle))

        self._device.tie(replay, cu.cuGraphExecDestroy, executable)
        return replay

    def evict(self) -> None:
        ballast = self._device.ballast
        _checked(cu.cuMemsetD32Async(ballast.address, 0, ballast.size // 4, self._handle))

    @functools.cached_property
    def _events(self) -> list[Any]:
        return [_checked(cu.cuEventCreate(0)) for _ in range(_TIMED_TOGETHER + 1)]

    @functools.cached_property
    def _recorder(self) -> _CudaStream:
        """While a stream that is ordered with the default one captures, no thread may use the default one."""
        return _CudaStream(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def _captured(self, commands: Sequence[Command]) -> Any:
        stream = self._recorder
        stream.follows_kernel = False
        _checked(cu.cuStreamBeginCapture(stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        is_whole = False
        try:
            with contextlib.suppress(ResourceError):
                for command in commands:
                    stream.submit(command)
                is_whole = True
        finally:
            failure, graph = cu.cuStreamEndCapture(stream.handle)
        if failure:
            return None
        try:
            return _checked(cu.cuGraphInstantiate(graph, 0)) if is_whole else None
        finally:
            cu.cuGraphDestroy(graph)

    def _staged(self, array: np.ndarray) -> tuple[int, np.ndarray | None]:
        """The address to transfer an array through: that of a pinned twin, if there is room for one."""
        self._stream.follows_kernel = False
        start, end = self._used, self._used + array.nbytes
        if end > _PINNED_BYTES:
            return array.ctypes.data, None
        self._used = end + -end % ALIGNMENT
        return self._pinned_address + start, np.ndarray(array.shape, array.dtype, self._pinned, start)
