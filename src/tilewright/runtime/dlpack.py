"""Other libraries' tensors as NumPy arrays over the same memory, by DLPack.

Two things are beyond `np.from_dlpack`: the types that NumPy lacks, such as bfloat16, and tensors whose values are not
what their memory holds. PyTorch negates or conjugates a view by setting a bit on it, which DLPack does not carry.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.ir.dtypes import BY_NAME
from tilewright.runtime import _native

CPU, CUDA, CUDA_HOST, MANAGED = 1, 2, 3, 13  # DLPack's types of device
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_NAME_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
# DLPack's code, bits and lanes for each type that it has.
CODES = {
    dtype.numpy: (_NAME_CODES.get(name, _KIND_CODES[dtype.kind]), 8 * dtype.bytes, 1)
    for name, dtype in BY_NAME.items()
    if dtype.kind == "bool" or (dtype.kind in _KIND_CODES and dtype.bits >= 8)
}
DTYPES = {code: dtype for dtype, code in CODES.items()}


def resolved(tensor: Any) -> Any:
    """A tensor whose memory holds its values: this one, or else a copy."""
    return tensor.clone() if _is_lazy(tensor) else tensor


def require_resolved(tensor: Any) -> None:
    """Refuses a tensor that would not read back what is written to its memory."""
    if _is_lazy(tensor):
        raise BufferError("PyTorch negates, conjugates or zeroes it as it is read: give its .clone() instead")


def readable_array(tensor: Any) -> np.ndarray:
    """The values of a tensor, over its own memory where that is on the host and holds them."""
    tensor = resolved(tensor.detach() if getattr(tensor, "requires_grad", False) else tensor)
    is_on_gpu = hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] == CUDA
    return _imported(tensor, to_host=is_on_gpu)


def writable_array(tensor: Any) -> np.ndarray:
    """An array whose writes reach the tensor. It is marked read-only if the tensor is."""
    require_resolved(tensor)
    return _imported(tensor, to_host=False)


def _is_lazy(tensor: Any) -> bool:
    if not hasattr(tensor, "is_neg"):
        return False
    return bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def _imported(tensor: Any, to_host: bool) -> np.ndarray:
    _require_memory(tensor)
    try:
        return np.from_dlpack(tensor, device="cpu") if to_host else np.from_dlpack(tensor)
    except (RuntimeError, BufferError):  # which of them refuses a type depends on the version of NumPy
        return _from_capsule(tensor, to_host)


def _require_memory(tensor: Any) -> None:
    """PyTorch exports a tensor whose storage was resized to nothing, as offloading does, with a null address."""
    if hasattr(tensor, "untyped_storage") and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise BufferError("its storage has been freed")


def _from_capsule(tensor: Any, to_host: bool) -> np.ndarray:
    try:
        capsule = tensor.__dlpack__(max_version=(1, 1), dl_device=(CPU, 0) if to_host else None)
    except TypeError:  # from a producer older than DLPack 1.0
        capsule = tensor.__dlpack__()
    device, _, address, code, shape, strides, is_writable = _native.read_capsule(capsule)
    if device not in (CPU, CUDA_HOST, MANAGED):
        raise BufferError(f"it is not in the host's memory, but on a device of DLPack's type {device}")
    if code not in DTYPES:
        raise BufferError(f"no model takes its type, whose DLPack code, bits and lanes are {code}")
    dtype = DTYPES[code]
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, not is_writable),
        "typestr": f"|V{dtype.itemsize}",
        "shape": shape,
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(_ArrayInterface(capsule, interface)).view(dtype)


class _ArrayInterface:
    """Describes a tensor to NumPy, and holds the capsule that keeps the tensor alive."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self._capsule = capsule
        self.__array_interface__ = interface
