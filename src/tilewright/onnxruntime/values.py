"""`OrtValue`, which here holds a NumPy array."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tilewright.onnxruntime.errors import InvalidArgument, refused
from tilewright.onnxruntime.metadata import element_name
from tilewright.runtime.dlpack import readable_array


class OrtValue:
    """A tensor, which shares its memory with the array that it is made from. An output may also be a list or None."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"an OrtValue is made from a NumPy array, not from {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """Reads the bits of an array as another type of the same width."""
        dtype = numpy_type(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"an array of {data.dtype} cannot be read as {dtype}, which has another width")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(readable_array(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise InvalidArgument(f"the OrtValue holds {type(self._value).__name__}, and not a tensor")
        array: np.ndarray = self._value
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (own.dtype, own.size) != (new.dtype, new.size):
            raise InvalidArgument(
                f"the OrtValue has {own.size} of {own.dtype}, and the update {new.size} of {new.dtype}"
            )
        own[...] = new.reshape(own.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({element_name(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def is_sparse_tensor(self) -> bool:
        return False


def unwrapped(feed: Any) -> Any:
    return feed._value if isinstance(feed, OrtValue) else feed


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise refused(f"memory on the device {device_type!r}")


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or the number of one of ONNX's."""
    try:
        if isinstance(element_type, int):
            return onnx.helper.tensor_dtype_to_np_dtype(element_type)
        dtype: np.dtype[Any] = np.dtype(element_type)
    except (KeyError, TypeError):
        raise InvalidArgument(f"{element_type!r} is not an element type") from None
    return dtype


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """Returns a view of the caller's memory, which the caller must keep alive."""
    dtype, count = numpy_type(element_type), math.prod(shape)
    if dtype.kind in "OSU" or dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4")):
        raise refused(f"binding {dtype} by address")  # NumPy lays these out in another way than ONNX Runtime
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"a buffer cannot have the shape {list(shape)}")
    if count == 0:
        return np.empty(shape, dtype)
    if not address:
        raise InvalidArgument(f"the address of a buffer of shape {list(shape)} is null")
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
