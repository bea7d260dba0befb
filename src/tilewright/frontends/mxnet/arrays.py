"""Reads a .params file: a list of arrays, each in one of four versions of the format, and then their names."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir import dtypes
from tilewright.ir.builder import MAX_ELEMENTS, MAX_RANK

ELEMENT_TYPES = dict(
    enumerate(
        dtypes.BY_NAME[name]
        for name in (
            *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
            *("int16", "uint16", "uint32", "uint64", "bfloat16"),
        )
    )
)
MAX_SPARSE_ELEMENTS = 1 << 28  # the file's length puts no bound on a sparse array's dense form

_LIST = struct.pack("<Q", 0x112)
# V1 widened sizes to 64 bits, V2 added sparse arrays, and V3 scalars. The oldest arrays have no such mark.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)  # each is also the number of arrays of indices that follow the values


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """By the names that the symbol uses, which lack the `arg:` or `aux:` that a checkpoint adds."""
    try:
        with path.open("rb") as file:
            return _ArrayReader(file).named_arrays()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{path} {error}") from None


class _ArrayReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._length = file, os.fstat(file.fileno()).st_size
        self._part = "its header"

    def named_arrays(self) -> dict[str, np.ndarray]:
        start = self._file.read(len(_LIST))
        if start.startswith(b"PK"):
            raise UnsupportedError(
                "is a zip archive, as MXNet 2 saves: only the parameters of MXNet 0.x and 1.x are read"
            )
        if not _LIST.startswith(start):
            raise ModelError(f"is not a file of MXNet parameters: it starts with {start!r}")
        self._number("Q")  # reserved
        count, arrays = self._number("Q"), []
        for number in range(count):
            self._part = f"array {number + 1} of {count}"
            arrays.append(self._array())
        self._part = "the list of names"
        named = self._number("Q")
        if count and not named:
            raise ModelError("holds a list of arrays with no names: save them as a dict")
        if named != count:
            raise self._damaged(f"has {named} entries for {count} arrays")
        names = [self._values([self._number("Q")], np.uint8).tobytes().decode(errors="replace") for _ in arrays]
        return {
            name[4:] if name.startswith(("arg:", "aux:")) else name: array
            for name, array in zip(names, arrays, strict=True)
            if array is not None
        }

    def _array(self) -> np.ndarray | None:
        """None for one that was saved before it had a shape."""
        version = self._number("I")
        storage = self._number("i") if version in (_V2, _V3) else _DENSE
        if storage not in (-1, _DENSE, _ROW_SPARSE, _CSR):
            raise self._damaged(f"has the unknown storage type {storage}")
        stored_shape = self._shape() if storage > _DENSE else None
        shape = self._shape() if version in (_V1, _V2, _V3) else self._sizes(version, "I")
        if shape is None or (not shape and version != _V3):
            return None
        self._number("Q")  # the device that it was on
        dtype = self._element_type()
        if storage <= _DENSE:
            return self._values(shape, dtype)
        layouts = [(self._element_type(), self._shape()) for _ in range(storage)]
        values = self._values(stored_shape or [0], dtype)
        return self._densified(shape, values, [self._values(sizes or [0], kind) for kind, sizes in layouts])

    def _densified(self, shape: list[int], values: np.ndarray, indices: list[np.ndarray]) -> np.ndarray:
        if math.prod(shape) > MAX_SPARSE_ELEMENTS:
            raise UnsupportedError(f"holds a sparse array of shape {shape}, which is too large to make dense")
        dense = np.zeros(shape, values.dtype)
        if not values.size:
            return dense
        if any(part.ndim != 1 or part.dtype.kind != "i" for part in indices):
            raise self._damaged("has indices that are not lists of integers")
        if len(indices) == _CSR:
            starts = indices[0]
            if len(starts) != shape[0] + 1 or starts[0] or starts[-1] != values.size or any(starts[1:] < starts[:-1]):
                raise self._damaged("has rows that do not add up to its values")
            indices = [np.repeat(np.arange(shape[0]), np.diff(starts)), indices[1]]
        if len(indices) > len(shape) or any(
            values.shape != (len(part), *shape[len(indices) :]) or part.min() < 0 or part.max() >= size
            for part, size in zip(indices, shape, strict=False)
        ):
            raise self._damaged(f"has indices that do not fit its shape, {shape}")
        dense[tuple(indices)] = values
        return dense

    def _shape(self) -> list[int] | None:
        rank = self._number("i")
        return None if rank == -1 else self._sizes(rank, "q")

    def _sizes(self, rank: int, code: str) -> list[int]:
        if not 0 <= rank <= MAX_RANK:
            raise self._damaged(f"has a rank of {rank}")
        sizes = [self._number(code) for _ in range(rank)]
        if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) > MAX_ELEMENTS:
            raise self._damaged(f"has the shape {sizes}")
        return sizes

    def _element_type(self) -> np.dtype[Any]:
        if (code := self._number("i")) not in ELEMENT_TYPES:
            raise self._damaged(f"has the unknown element type {code}")
        return ELEMENT_TYPES[code].numpy

    def _number(self, code: str) -> int:
        return int(self._values([], np.dtype(code)))

    def _values(self, shape: list[int], dtype: np.typing.DTypeLike) -> np.ndarray:
        """Allocates nothing that the rest of the file cannot fill."""
        needed, left = math.prod(shape) * np.dtype(dtype).itemsize, self._length - self._file.tell()
        if needed > left or len(data := self._file.read(needed)) < needed:
            raise ModelError(
                f"is cut short or damaged: {self._part} needs {needed:,} more bytes, but {left:,} are left"
            )
        return np.frombuffer(data, dtype).reshape(shape)

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"is damaged: {self._part} {fault}")
