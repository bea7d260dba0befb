"""Reads a flatbuffer into a `Model`, and checks that every position in it is in range."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tflite

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tflite.model import (
    ABSENT,
    Model,
    Operator,
    Quantization,
    Signature,
    SparseLevel,
    Sparsity,
    Subgraph,
    TensorInfo,
)
from tilewright.frontends.tflite.tables import changed_fields, children, names_of, newer_slots, union_member, vector

SCHEMA_VERSION = 3
_NOT_STORED_APART = 1  # an offset of this or less is a placeholder


def read_model(content: bytes) -> Model:
    """The model's arrays are views of `content`."""
    try:
        return _Reader(content).model()
    except (struct.error, ValueError, TypeError, IndexError, OverflowError, AttributeError) as error:
        # The bindings check nothing, so a wrong offset surfaces as any of these.
        raise ModelError(f"the TFLite model is cut short or damaged ({error})") from None


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._root = tflite.Model.GetRootAs(content)
        self._kinds = [_kind(code) for code in children(self._root, "OperatorCodes")]
        self._buffers = [self._buffer(buffer) for buffer in children(self._root, "Buffers")]

    def model(self) -> Model:
        if self._root.Version() != SCHEMA_VERSION:
            raise UnsupportedError(f"the schema's version is {self._root.Version()}, and must be {SCHEMA_VERSION}")
        subgraphs = tuple(self._subgraph(subgraph) for subgraph in children(self._root, "Subgraphs"))
        if not subgraphs:
            raise ValueError("it has no subgraph")
        for subgraph in subgraphs:
            _positions("subgraph", [n for operator in subgraph.operators for n in operator.subgraphs], subgraphs)
        entries = children(self._root, "SignatureDefs")
        return Model(subgraphs, {_text(entry.SignatureKey()): _signature(entry, subgraphs) for entry in entries})

    def _buffer(self, buffer: Any) -> np.ndarray | None:
        if buffer.Offset() > _NOT_STORED_APART:  # after the flatbuffer, which cannot exceed 2 GB
            return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _subgraph(self, subgraph: Any) -> Subgraph:
        tensors: dict[str, TensorInfo] = {}
        for position, tensor in enumerate(children(subgraph, "Tensors")):
            name = _text(tensor.Name())
            while not name or name in tensors:
                name = f"{name}#{position}"
            tensors[name] = self._tensor(tensor, name)
        listed = tuple(tensors.values())
        return Subgraph(
            listed,
            _positions("tensor", vector(subgraph, "Inputs"), listed),
            _positions("tensor", vector(subgraph, "Outputs"), listed),
            tuple(self._operator(operator, listed) for operator in children(subgraph, "Operators")),
        )

    def _tensor(self, tensor: Any, name: str) -> TensorInfo:
        shape = tuple(vector(tensor, "Shape"))
        open_shape = tuple(None if size < 0 else size for size in vector(tensor, "ShapeSignature") or shape)
        return TensorInfo(
            name,
            names_of(tflite.TensorType).get(tensor.Type(), f"number {tensor.Type()}").lower(),
            shape,
            open_shape if open_shape or tensor.HasRank() else None,
            self._buffers[tensor.Buffer()] if tensor.Buffer() else None,
            _quantization(tensor.Quantization()),
            _sparsity(tensor.Sparsity()),
            tensor.IsVariable(),
            _unsupported_feature(tensor),
        )

    def _operator(self, operator: Any, tensors: Sequence[TensorInfo]) -> Operator:
        inputs, outputs, intermediates = (
            tuple(vector(operator, field)) for field in ("Inputs", "Outputs", "Intermediates")
        )
        _positions("tensor", [*(n for n in inputs if n != ABSENT), *outputs, *intermediates], tensors)
        options = _options(tflite.BuiltinOptions, operator.BuiltinOptionsType(), operator.BuiltinOptions())
        options |= _options(tflite.BuiltinOptions2, operator.BuiltinOptions2Type(), operator.BuiltinOptions2())
        custom = bytes(vector(operator, "CustomOptions"))
        if (offset := operator.LargeCustomOptionsOffset()) > _NOT_STORED_APART:
            custom = np.frombuffer(self._content, np.uint8, operator.LargeCustomOptionsSize(), offset).tobytes()
        return Operator(self._kinds[operator.OpcodeIndex()], inputs, outputs, intermediates, options, custom)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _positions(what: str, positions: Iterable[int], items: Sequence[object]) -> tuple[int, ...]:
    positions = tuple(positions)
    for position in positions:
        if not 0 <= position < len(items):
            raise IndexError(f"it names {what} {position} of {len(items)}")
    return positions


def _kind(code: Any) -> str:
    number = code.BuiltinCode()
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode())
    return names_of(tflite.BuiltinOperator).get(number, f"built-in number {number}")


def _options(union: type, code: int, member: Any) -> dict[str, Any]:
    if not code or member is None:
        return {}
    table = union_member(union, code, member)
    return {f"table {code} of {union.__name__}": "set"} if table is None else changed_fields(table)


def _signature(entry: Any, subgraphs: Sequence[Subgraph]) -> Signature:
    inputs, outputs = (
        {_text(named.Name()): named.TensorIndex() for named in children(entry, side)} for side in ("Inputs", "Outputs")
    )
    _positions("tensor", [*inputs.values(), *outputs.values()], subgraphs[entry.SubgraphIndex()].tensors)
    return Signature(entry.SubgraphIndex(), inputs, outputs)


def _quantization(parameters: Any) -> Quantization | None:
    if parameters is None or not parameters.ScaleLength():
        return None
    scales = parameters.ScaleAsNumpy()
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise ValueError("a scale is negative or not finite")
    zero_points = np.broadcast_to(vector(parameters, "ZeroPoint") or 0, scales.shape)
    return Quantization(scales, zero_points, parameters.QuantizedDimension())


def _sparsity(parameters: Any) -> Sparsity | None:
    if parameters is None:
        return None
    levels = tuple(_sparse_level(level) for level in children(parameters, "DimMetadata"))
    return Sparsity(tuple(vector(parameters, "TraversalOrder")), tuple(vector(parameters, "BlockMap")), levels)


def _sparse_level(level: Any) -> SparseLevel:
    if level.Format() == tflite.DimensionType.DENSE:
        return SparseLevel(level.DenseSize())
    segments = union_member(tflite.SparseIndexVector, level.ArraySegmentsType(), level.ArraySegments())
    indices = union_member(tflite.SparseIndexVector, level.ArrayIndicesType(), level.ArrayIndices())
    return SparseLevel(level.DenseSize(), *(np.array(vector(part, "Values"), np.int64) for part in (segments, indices)))


def _unsupported_feature(tensor: Any) -> str | None:
    if newer_slots(tensor):
        return "a field of a newer schema, such as a buffer in another file"
    if tensor.Quantization() is not None and tensor.Quantization().DetailsType():
        return "blockwise or custom quantisation"
    return None
