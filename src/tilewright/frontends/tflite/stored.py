"""Decodes the bytes of a stored tensor: plain, packed four bits to an element, strings, or sparse."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.tflite.model import Sparsity, TensorInfo
from tilewright.ir.dtypes import BOOL, INT4, STRING, DType


def is_stored(info: TensorInfo) -> bool:
    """A tensor with no elements needs no buffer."""
    return info.data is not None or (0 in info.shape and None not in (info.open_shape or ()))


def stored_array(info: TensorInfo) -> np.ndarray:
    """Returns the dense values. Strings are objects."""
    data = np.empty(0, np.uint8) if info.data is None else info.data
    try:
        if info.sparsity is not None:
            return _densified(data, info.dtype, info.shape, info.sparsity)
        return _elements(data, info.dtype, math.prod(info.shape)).reshape(info.shape)
    except (ValueError, IndexError) as error:
        raise ModelError(f"the data of the tensor {info.name!r} is damaged: {error}") from None


def _elements(data: np.ndarray, dtype: DType, count: int) -> np.ndarray:
    if dtype is STRING:
        return _strings(data, count)
    if dtype is INT4:
        signed = data.view(np.int8)
        return np.stack([(signed << 4) >> 4, signed >> 4], -1).reshape(-1)[:count].astype(dtype.numpy)
    if dtype is BOOL:
        return data[:count].astype(bool)
    return np.require(np.frombuffer(data, dtype.numpy, count), requirements="A")


def _strings(data: np.ndarray, count: int) -> np.ndarray:
    """The buffer starts with their number, the offset of each, and the offset of the end."""
    offsets: list[int] = np.frombuffer(data, np.int32, count + 2)[1:].tolist() if count else []
    return np.array([data[start:end].tobytes() for start, end in itertools.pairwise(offsets)], object)


def _densified(data: np.ndarray, dtype: DType, shape: tuple[int, ...], sparsity: Sparsity) -> np.ndarray:
    """Walks the levels from the outermost, keeping the indices of every entry that is stored at the current one."""
    entry_count, indices = 1, list[np.ndarray]()
    for level in sparsity.levels:
        if level.segments is None or level.indices is None:
            if entry_count * level.size > math.prod(shape):
                raise ValueError("it has more entries than elements")
            lengths = np.full(entry_count, level.size)
            own = np.tile(np.arange(level.size), entry_count)
        else:
            lengths = np.diff(level.segments[: entry_count + 1])
            own = level.indices[: lengths.sum()]
            if len(lengths) != entry_count or len(own) != lengths.sum() or (own < 0).any():
                raise ValueError("its segments do not fit its indices")
        indices = [*(np.repeat(outer, lengths) for outer in indices), own]
        entry_count = len(own)

    by_axis = dict(zip(sparsity.order, indices, strict=True))
    for within, axis in enumerate(sparsity.blocked_axes, len(shape)):
        block_size = sparsity.levels[sparsity.order.index(within)].size
        by_axis[axis] = by_axis[axis] * block_size + by_axis[within]
    dense = np.zeros(shape, dtype.numpy)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = _elements(data, dtype, entry_count)
    return dense
