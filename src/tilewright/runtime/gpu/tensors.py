"""Tensors in a CUDA device's memory, on their way in and out by DLPack.

A run's stream is ordered with CUDA's legacy default stream. So a producer is asked to make that one wait for its work,
and memory that a consumer has used only on that one may be written again at once. A run returns when it is done, so a
consumer has nothing to wait for.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime import _native
from tilewright.runtime.dlpack import CODES, CPU, CUDA, DTYPES, MANAGED
from tilewright.runtime.gpu.device import GpuDevice, Memory

ORDINAL = 0  # of the device, among those that CUDA_VISIBLE_DEVICES leaves
_DEFAULT_STREAM = 1


class Borrowed(NamedTuple):
    """A caller's tensor. The driver takes it for memory of its own, as it has an address."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements, unless it is dense
    nbytes: int
    is_writable: bool
    owner: object


def borrowed(tensor: Any) -> Borrowed | None:
    """None for anything that is not on a CUDA device."""
    api, owner = getattr(type(tensor), "__dlpack_c_exchange_api__", None), tensor
    if (found := _native.read_exchanged(api, tensor)) is None:
        if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] not in (CUDA, MANAGED):
            return None
        owner = _capsule(tensor.detach() if getattr(tensor, "requires_grad", False) else tensor)
        found = _native.read_capsule(owner)
    kind, ordinal, address, code, shape, strides, is_writable = found
    if kind != CUDA and kind != MANAGED:
        return None
    if ordinal != ORDINAL:
        raise BufferError(f"it is on GPU {ordinal}, and models run on GPU {ORDINAL}: set CUDA_VISIBLE_DEVICES")
    if (dtype := DTYPES.get(code)) is None:
        raise BufferError(f"no model takes its type, whose DLPack code, bits and lanes are {code}")
    if (size := math.prod(shape) * dtype.itemsize) and not address:
        raise BufferError("it has no memory")
    return Borrowed(address, dtype, shape, strides, size, is_writable, owner)


def _capsule(tensor: Any) -> object:
    try:
        return tensor.__dlpack__(stream=_DEFAULT_STREAM, max_version=(1, 1))
    except TypeError:  # from a producer older than DLPack 1.0
        return tensor.__dlpack__(stream=_DEFAULT_STREAM)


def gathered(tensor: Borrowed, device: GpuDevice) -> np.ndarray:
    """A dense copy, on the host, of a tensor with other strides."""
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides or ()]
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + tensor.dtype.itemsize, np.uint8)
    with device.queue() as queue:
        queue.download(span, tensor, -before)
        queue.wait()
    return np.ndarray(tensor.shape, tensor.dtype, span, before, strides).copy()


class DeviceArray:
    """A dense array in the GPU's memory. `torch.from_dlpack` and its like share it, and `np.asarray` copies it."""

    __slots__ = ("_device", "_memory", "_spares", "address", "dtype", "nbytes", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: GpuDevice, spares: deque[Memory]) -> None:
        """It takes its memory from `spares` if that has some to fit, and leaves it there when it goes."""
        self._spares: deque[Memory] | None = None
        self.shape, self.dtype = shape, dtype
        size = self.nbytes = math.prod(shape) * dtype.itemsize
        try:
            memory = spares.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= memory.size <= 4 * size + 4096:
            memory = device.allocate(size or 1)
        self.address: int = memory.address
        self._device, self._memory, self._spares = device, memory, spares

    def __del__(self) -> None:
        if self._spares is not None:
            self._spares.append(self._memory)

    def __repr__(self) -> str:
        return f"<tilewright array on cuda:{ORDINAL}: {self.dtype}{list(self.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not share the memory, so it is a NumPy array."""
        return np.asarray, (self.__array__(),)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on a GPU cannot be viewed on the host without a copy")
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            with self._device.queue() as queue:
                queue.download(array, self, 0)
                queue.wait()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, ORDINAL

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and dl_device[0] == CPU and copy is not False:
            return self.__array__().__dlpack__(max_version=max_version)
        if copy or (dl_device is not None and tuple(dl_device) != (CUDA, ORDINAL)):
            raise BufferError(f"{self!r} can be shared on its own device, or copied to the CPU")
        if self.dtype not in CODES:
            raise BufferError(f"DLPack has no type that is stored as {self.dtype} is")
        if stream not in (None, _DEFAULT_STREAM):
            self._spares = None  # that stream may lag behind the next run, and freeing the memory waits for it
        is_versioned = max_version is not None and max_version[0] >= 1
        return _native.make_capsule(self, ORDINAL, self.address, CODES[self.dtype], self.shape, is_versioned)
