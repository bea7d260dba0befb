"""PyTorch's element types, and its tensors as arrays over the same memory."""

from __future__ import annotations

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright.errors import InputError, UnsupportedError
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.runtime.dlpack import readable_array

DTYPES = {
    getattr(torch, name): dtype
    for name, dtype in BY_NAME.items()
    if hasattr(torch, name) and dtype.bits in (1, 8, 16, 32, 64)
}
# NumPy's side of DLPack knows neither bfloat16 nor the 8-bit floats, so results cross as integers.
_CARRIERS = {
    theirs: torch.int8 if ours.bits == 8 else torch.int16
    for theirs, ours in DTYPES.items()
    if ours.is_float and ours.numpy.type not in (np.float16, np.float32, np.float64)
}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"elements of type {dtype}")
    return DTYPES[dtype]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        return readable_array(tensor)
    except BufferError as error:
        raise InputError(f"a tensor of shape {list(tensor.shape)} cannot be read: {error}") from None


def as_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    if dtype in _CARRIERS:
        return torch.from_dlpack(array.view(DTYPES[_CARRIERS[dtype]].numpy)).view(dtype)
    return torch.from_dlpack(array)


def snapshot(tensor: torch.Tensor) -> np.ndarray:
    """A dense copy, which later writes to the tensor leave alone."""
    element_type(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise UnsupportedError("a tensor on the meta device" if tensor.is_meta else f"the layout {tensor.layout}")
    with unset_fake_temporarily():
        return as_array(tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True))
