"""Element types."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilewright.ir.integers import round_up

Kind = Literal["bool", "int", "uint", "float", "index", "string", "tuple"]
WORD_BYTES = 4  # in memory, each field of a tuple takes whole words


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Those under eight bits take a byte each, as in NumPy."""

    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]
    limit: int | None = None  # of the magnitude, if that is less than the bits allow
    fields: tuple[DType, ...] = ()  # of a tuple

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def lane_bytes(self) -> int:
        """The width of a vector's lane. Each field of a tuple has vectors of its own."""
        return max(dtype.bytes for dtype in self.fields or (self,))

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "index")

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "index")

    @property
    def working(self) -> DType:
        """The type that arithmetic is done in: low-precision types only store values."""
        if self.is_float:
            return FLOAT32 if self.bits < 32 else self
        if self.is_integer and self.bits < 8:
            return INT8 if self.is_signed else UINT8
        return self

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return -np.inf
        return -(self.limit or 1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        return self.limit or (1 << self.bits - self.is_signed) - 1


BY_NAME: dict[str, DType] = {}


def _define(scalar: Any, kind: Kind, bits: int) -> DType:
    numpy = np.dtype(scalar)
    BY_NAME[numpy.name] = DType(numpy.name, kind, bits, numpy)
    return BY_NAME[numpy.name]


BOOL = _define(np.bool_, "bool", 1)
INT2 = _define(ml_dtypes.int2, "int", 2)
INT4 = _define(ml_dtypes.int4, "int", 4)
INT8 = _define(np.int8, "int", 8)
INT16 = _define(np.int16, "int", 16)
INT32 = _define(np.int32, "int", 32)
INT64 = _define(np.int64, "int", 64)
UINT2 = _define(ml_dtypes.uint2, "uint", 2)
UINT4 = _define(ml_dtypes.uint4, "uint", 4)
UINT8 = _define(np.uint8, "uint", 8)
UINT16 = _define(np.uint16, "uint", 16)
UINT32 = _define(np.uint32, "uint", 32)
UINT64 = _define(np.uint64, "uint", 64)
FLOAT4_E2M1 = _define(ml_dtypes.float4_e2m1fn, "float", 4)
FLOAT6_E2M3 = _define(ml_dtypes.float6_e2m3fn, "float", 6)
FLOAT6_E3M2 = _define(ml_dtypes.float6_e3m2fn, "float", 6)
FLOAT8_E4M3FN = _define(ml_dtypes.float8_e4m3fn, "float", 8)
FLOAT8_E4M3FNUZ = _define(ml_dtypes.float8_e4m3fnuz, "float", 8)
FLOAT8_E5M2 = _define(ml_dtypes.float8_e5m2, "float", 8)
FLOAT8_E5M2FNUZ = _define(ml_dtypes.float8_e5m2fnuz, "float", 8)
FLOAT8_E8M0 = _define(ml_dtypes.float8_e8m0fnu, "float", 8)
BFLOAT16 = _define(ml_dtypes.bfloat16, "float", 16)
FLOAT16 = _define(np.float16, "float", 16)
FLOAT32 = _define(np.float32, "float", 32)
FLOAT64 = _define(np.float64, "float", 64)
HALVES = (FLOAT16, BFLOAT16)

# Sizes and indices: 64 bits wide, and simplified as if they never overflowed.
INDEX = DType("index", "index", 64, np.dtype(np.int64))
# Weights so small that two of their products with bytes add up within 16 bits. Only the compiler makes these.
SMALL_INT8 = DType("int7", "int", 8, np.dtype(np.int8), limit=64)
# Generated code sees a string as its number in a table, so it can move and compare strings but not look inside.
STRING = BY_NAME["string"] = DType("string", "string", 64, np.dtype(np.int64))


@functools.cache
def tuple_of(*fields: DType) -> DType:
    """Returns the type of several values that are computed together, such as a maximum and its position."""
    *offsets, size = itertools.accumulate((round_up(field.bytes, WORD_BYTES) for field in fields), initial=0)
    names = [f"f{n}" for n in range(len(fields))]
    formats = [field.numpy for field in fields]
    numpy = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    return DType(f"({', '.join(field.name for field in fields)})", "tuple", 8 * size, numpy, fields=fields)


def dtype_named(name: str) -> DType:
    """Returns the type of this name, even one that users never see."""
    if name.startswith("("):
        return tuple_of(*map(dtype_named, name.strip("()").split(", ")))
    return {INDEX.name: INDEX, SMALL_INT8.name: SMALL_INT8}.get(name) or BY_NAME[name]


def dtype_of(array: np.ndarray) -> DType:
    return BY_NAME[array.dtype.name]
