"""A TFLite model as plain data. As in the file, operators name their tensors by position in the subgraph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.ir.dtypes import BY_NAME, FLOAT32, DType, tuple_of

ABSENT = -1  # the position of an optional tensor that is left out
COMPLEX = tuple_of(FLOAT32, FLOAT32)  # a real and an imaginary part, which views then move as one element
MAX_QUANTIZED_BITS = 16  # wider integers may have a scale too, but only as biases


@dataclass(frozen=True, eq=False)
class Quantization:
    """An integer stands for (value - zero point) * scale. There is one pair, or one for each index along an axis."""

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int


@dataclass(frozen=True, eq=False)
class SparseLevel:
    """One axis of a sparse tensor's traversal. A compressed one lists its indices, as a CSR matrix lists columns."""

    size: int
    segments: np.ndarray | None = None
    indices: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    order: tuple[int, ...]  # the axis at each level; those past the tensor's rank run within a block
    blocked_axes: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


@dataclass(frozen=True, eq=False)
class TensorInfo:
    name: str  # distinct within its subgraph
    type_name: str  # the schema's, in lower case
    shape: tuple[int, ...]
    open_shape: tuple[int | None, ...] | None  # None for a dynamic size, or for an unknown rank
    data: np.ndarray | None = None  # the bytes of a stored tensor
    quantization: Quantization | None = None
    sparsity: Sparsity | None = None
    is_variable: bool = False
    unsupported: str | None = None  # what stops it from being used, which matters only if it is

    @property
    def dtype(self) -> DType:
        if self.type_name == "complex64":
            return COMPLEX
        if self.type_name not in BY_NAME:
            raise UnsupportedError(f"the tensor {self.name!r} has the type {self.type_name}, which is not supported")
        return BY_NAME[self.type_name]

    @property
    def is_quantized(self) -> bool:
        has_scale = self.quantization is not None and bool(self.quantization.scales.any())
        return has_scale and self.dtype.is_integer and self.dtype.bits <= MAX_QUANTIZED_BITS

    @property
    def scale(self) -> np.float32:
        """A float32, so that arithmetic on it rounds as TFLite's does."""
        return np.float32(self._whole_quantization().scales[0])

    @property
    def zero_point(self) -> int:
        return int(self._whole_quantization().zero_points[0])

    def _whole_quantization(self) -> Quantization:
        if self.quantization is None or not self.quantization.scales.any():
            raise ModelError(f"the tensor {self.name!r} must be quantised, but has no scale")
        if self.quantization.scales.size > 1:
            raise UnsupportedError(f"the tensor {self.name!r} must have a single scale, not one for each channel")
        return self.quantization


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # a built-in's name in the schema, or a custom operator's own
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]  # which hold only the scales of an integer LSTM
    options: Mapping[str, Any]  # those that differ from their defaults, by their names in the schema
    custom_options: bytes

    @property
    def subgraphs(self) -> list[int]:
        """The positions of the subgraphs that it runs."""
        return [value for name, value in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[TensorInfo, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[Operator, ...]  # in the order in which they run

    def label(self, operator: Operator) -> str:
        """An operator has no name, so it goes by that of its first result, or else of its first operand."""
        named = [position for position in (*operator.outputs, *operator.inputs) if position != ABSENT]
        return self.tensors[named[0]].name if named else operator.kind


@dataclass(frozen=True, eq=False)
class Signature:
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, Signature]
